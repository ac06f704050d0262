"""One coordinator for each set of ranks, for as long as the default process group lives."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from shardwise import _torch
from shardwise._torch import HashStore, PrefixStore, Store
from shardwise.coordinator.limits import time_limit
from shardwise.coordinator.meetings import Coordinator

_job: "weakref.ref[dist.ProcessGroup] | None" = None
_coordinators: dict[tuple[int, ...], Coordinator] = {}


def coordinator_of(ranks: Iterable[int]) -> Coordinator:
    """Never waits for another rank."""
    global _job
    time_limit()  # A wrong setting is refused now, and not in the middle of a wait.
    job = dist.group.WORLD
    assert job is not None
    if _job is None or _job() is not job:
        for stale in _coordinators.values():
            stale.close()
        _coordinators.clear()
        _job = weakref.ref(job)
    members = tuple(sorted(ranks))
    if members not in _coordinators:
        rank, pretended = dist.get_rank(), dist.get_backend() == "fake"
        store = HashStore() if pretended else job_store(f"ranks/{hash(members)}")
        # A launcher's store outlives the process group, and holds the keys of earlier ones.
        store = PrefixStore(str(store.add(f"generation/{rank}", 1)), store)
        _coordinators[members] = Coordinator(members, rank, store, pretended=pretended)
    return _coordinators[members]


def job_store(prefix: str) -> Store:
    """A private corner of the job's store, on a connection of its own."""
    return PrefixStore(f"shardwise/{prefix}", _torch.default_store())


def meet(what: str, value: Any = None) -> list[Any]:
    """Meet all ranks of the job and return each one's JSON value. All raise unless all are doing `what`."""
    if not dist.is_initialized():
        return [value]
    coordinator = coordinator_of(range(dist.get_world_size()))
    return list(coordinator.by_rank(coordinator.meet(what, value)).values())
