"""Meetings for a thread that saves in the background, while the main thread holds meetings of its own."""

import json
import time
from typing import Any

from torch.distributed import DistError

from shardwise.checkpoint.together import this_rank
from shardwise.coordinator import job_store, meet, time_limit
from shardwise.coordinator.processes import Process
from shardwise.errors import RankFailedError, WaitTimeoutError

_LONGEST_PAUSE = 0.1


class StoreMeetings:
    """All ranks make one together, in their main threads. Each rank brings None to a meeting, or what went wrong."""

    def __init__(self, save_id: str, what: str) -> None:
        processes = [Process(*fields) for fields in meet(what, list(Process.current()))]
        self._rank, self._size, self._limit = this_rank(), len(processes), time_limit()
        space = processes[self._rank].space
        self._neighbours = {rank: each for rank, each in enumerate(processes) if space and each.space == space}
        self._store = job_store(f"save/{save_id}")
        self._count = 0

    def __call__(self, what: str, failure: Any) -> list[Any]:
        self._count += 1
        arrived, left = f"{self._count}/arrived", f"{self._count}/left"
        try:
            self._sign(arrived, failure)
            self._wait_for_all(arrived, what)
            reports = self._signatures(arrived)
            self._sign(left, None)
            if self._rank == 0:  # It may host the store, and exit as soon as this returns.
                self._wait_for_all(left, what)
                for key in (arrived, left, f"{arrived}/count", f"{left}/count"):
                    self._store.delete_key(key)
        except DistError as error:
            raise RankFailedError(f"{what}: the job's store is gone, so its rank has exited: {error}") from error
        return [reports[rank] for rank in range(self._size)]

    def _sign(self, key: str, note: Any) -> None:
        self._store.append(key, json.dumps([self._rank, note]) + "\n")  # type: ignore[attr-defined]
        self._store.add(f"{key}/count", 1)

    def _signatures(self, key: str) -> dict[int, Any]:
        return dict(json.loads(line) for line in self._store.get(key).splitlines())

    def _wait_for_all(self, key: str, what: str) -> None:
        # A blocking wait would hold the connection, which the main thread shares.
        deadline, pause = time.monotonic() + self._limit, 0.001
        while self._store.add(f"{key}/count", 0) < self._size:
            ended = {rank for rank, process in self._neighbours.items() if process.has_ended()}
            if ended:
                # A rank may exit once it has signed, and may be killed between signing and being counted.
                signed = self._signatures(key).keys()
                if len(signed) == self._size:
                    return
                if lost := ended - signed:
                    raise RankFailedError(f"{what}: rank {min(lost)} exited or was killed before the save was done.")
            if time.monotonic() > deadline:
                late = sorted(set(range(self._size)) - self._signatures(key).keys())
                raise WaitTimeoutError(
                    f"{what}: ranks {late[:8]} did not finish writing in {self._limit:g} s. "
                    "If the disk is just slow, raise SHARDWISE_TIMEOUT."
                )
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
