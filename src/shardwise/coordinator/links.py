"""First contact between a set of ranks: who shares a host, and private connections made through the store.

`new_group` needs every rank of the job, which a pipeline stage cannot promise. Everything here needs only its members.
"""

import collections
import functools
import json
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shardwise import _torch
from shardwise._torch import PrefixStore, Store
from shardwise.coordinator.processes import Process
from shardwise.coordinator.watch import Watch
from shardwise.transport.board import Board
from shardwise.transport.lanes import ThreadLane
from shardwise.transport.segment import Address, Segment


class Links:
    def __init__(self, ranks: Sequence[int], rank: int, store: Store, watch: Watch) -> None:
        self.ranks = ranks
        self._rank = rank
        self._store = store
        self._watch = watch
        self._made: collections.Counter[str] = collections.Counter()
        # Left now and without waiting, so that the others notice if this process dies before they first meet.
        store.set(f"process/{rank}", json.dumps(Process.current()))

    @functools.cached_property
    def hosts(self) -> dict[int, int]:
        """For each rank, the first rank of its host. Ranks share a host if they can map each other's memory."""
        self._collect("process", self._note_process)
        try:
            probe = Segment.create(1)
        except OSError:
            probe = None
        try:
            offers = self.share("probe", probe and probe.address)
            mappable = [rank for rank, offer in offers.items() if offer and _can_map(Address(*offer))]
            views = self.share("mappable", mappable)
        finally:
            if probe is not None:
                probe.close()
        return {
            rank: view[0] if rank in view and all(views[other] == view for other in view) else rank
            for rank, view in views.items()
        }

    def has_unshared_neighbour(self) -> bool:
        """True, the first time only, if this rank should say that its host's ranks could not share memory."""
        apart = [rank for rank in self._watch.neighbours if self.hosts[rank] != self.hosts[self._rank]]
        self._made["notice"] += 1
        return bool(apart) and self._rank < min(self._watch.neighbours) and self._made["notice"] == 1

    @functools.cached_property
    def lane(self) -> ThreadLane:
        """The one thread for all gloo traffic, so that every rank sends it in the same order."""
        return ThreadLane(self._watch.wait, self._watch.explain)

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        return self.new_group(self.ranks)

    def new_group(self, members: Sequence[int]) -> dist.ProcessGroup:
        """A gloo group of our own. On the user's, a thread's messages would interleave with theirs."""
        store, made = self._fresh_store("gloo", members), []
        self.lane.run(lambda: made.append(_torch.gloo_group(store, members.index(self._rank), len(members)))).wait()
        return made[0]

    def new_board(self, members: Sequence[int]) -> Board:
        return Board(members, members.index(self._rank), self._fresh_store("board", members), self._watch.wait)

    def close(self) -> None:
        if "lane" in vars(self):
            self.lane.close()

    def _fresh_store(self, kind: str, members: Sequence[int]) -> Store:
        name = f"{kind}/{hash(tuple(members))}"
        self._made[name] += 1
        return PrefixStore(f"{name}/{self._made[name]}", self._store)

    def _note_process(self, rank: int, fields: Any) -> None:
        process, own = Process(*fields), Process.current()
        if rank != self._rank and own.space and process.space == own.space:
            self._watch.neighbours[rank] = process

    def share(self, topic: str, value: Any) -> dict[int, Any]:
        """Every rank's value, through the store. A topic can be used once."""
        self._store.set(f"{topic}/{self._rank}", json.dumps(value))
        values: dict[int, Any] = {}
        self._collect(topic, values.__setitem__)
        return {rank: values[rank] for rank in self.ranks}

    def _collect(self, topic: str, take: Any) -> None:
        """Call `take(rank, value)` as each rank's value appears. The store's own wait could not notice a death."""
        missing = list(self.ranks)

        def poll(seconds: float) -> bool:
            until = time.monotonic() + seconds
            while not self._store.check([f"{topic}/{rank}" for rank in missing]):
                if time.monotonic() > until:
                    fetch([rank for rank in missing if self._store.check([f"{topic}/{rank}"])])
                    return not missing
                time.sleep(0.002)
            fetch(list(missing))
            return True

        def fetch(ranks: list[int]) -> None:
            values = self._store.multi_get([f"{topic}/{rank}" for rank in ranks]) if ranks else []
            for rank, value in zip(ranks, values, strict=True):
                take(rank, json.loads(value))
                missing.remove(rank)

        try:
            self._watch.wait(poll, lambda: missing)
        except dist.DistError as error:
            raise self._watch.explain(error) from error


def _can_map(address: Address) -> bool:
    try:
        Segment.open(address).close()
    except OSError:
        return False
    return True
