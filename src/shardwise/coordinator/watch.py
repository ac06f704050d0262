"""Ends every wait: when a peer dies, when a peer reports a fault, or at the time limit, with each rank's position.

A thread copies this rank's position to the store while the rank stays in one place inside shardwise, and looks
there for a peer's fault. At other times it leaves the store alone: the rank that serves it may have finished.
The waiting thread never touches the store, which can block for minutes when a link is cut.
"""

import atexit
import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn, TypeVar

from shardwise._torch import Store
from shardwise.coordinator.limits import time_limit
from shardwise.coordinator.processes import Process
from shardwise.coordinator.reports import list_positions, name_ranks
from shardwise.errors import RankFailedError, ShardwiseError, WaitTimeoutError

Result = TypeVar("Result")

_POLL_SECONDS = 0.1
_BEAT_SECONDS = 0.25
_FRESH_SECONDS = 1.0
_STORE_SECONDS = 2.0
_LAST_WORD_SECONDS = 2.0


class Watch:
    def __init__(self, ranks: Sequence[int], rank: int, store: Store) -> None:
        self.activity: str | None = None
        self.place = ""
        self.last_meeting = "the start"
        self.neighbours: dict[int, Process] = {}
        self.fault: ShardwiseError | None = None
        self._ranks = ranks
        self._rank = rank
        self._store = store
        self._waits = 0
        self._store_is_gone = False
        self._reported: ShardwiseError | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="shardwise-watch", daemon=True)
        if len(ranks) > 1:
            self._thread.start()
            atexit.register(self.close)

    def position(self) -> str:
        return f"{self.activity}, at {self.place}" if self.place else str(self.activity)

    def wait(self, poll: Callable[[float], bool], missing: Callable[[], Iterable[int]] = tuple, /) -> None:
        """Return once `poll(seconds)` is true."""
        started = time.monotonic()
        self._waits += 1
        try:
            while not poll(_POLL_SECONDS):
                if self.fault is not None:
                    self.raise_fault()
                if (fault := self._known_fault()) is not None:
                    # A peer may have done its part and ended normally, while another is still at work.
                    if poll(_LAST_WORD_SECONDS):
                        return
                    self._fail(fault)
                if time.monotonic() - started > time_limit():
                    self._fail(self._diagnose_stall(list(missing())))
        finally:
            self._waits -= 1

    def raise_fault(self) -> NoReturn:
        assert self.fault is not None
        raise type(self.fault)(*self.fault.args)

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Around an exchange. If it is cut short, the ranks no longer agree on what the next message is."""
        try:
            yield
        except BaseException as error:
            if self.fault is None:
                cause = f"rank {self._rank} raised {error!r} in the middle of a transfer, in {self.position()}."
                self._record(RankFailedError(f"{cause}\nThe job cannot go on. Restart it from a checkpoint."))
            raise

    def explain(self, error: Exception) -> Exception:
        """The error to raise for a transfer that failed by itself, as one does when a connection closes."""
        if isinstance(error, ShardwiseError):
            return error
        if self.fault is None:
            # The connection closes a moment before the process is seen to have ended.
            time.sleep(2 * _BEAT_SECONDS)
            absent = self._ask_store(self._silent_ranks) or []
            suspects = f" No sign of life from {name_ranks(absent)}." if absent else ""
            self._record(
                self._known_fault()
                or RankFailedError(
                    f"a transfer of rank {self._rank} failed in {self.position()}: {error}\n"
                    f"Usually another rank has exited or a link is down.{suspects} Read the other ranks' logs."
                )
            )
        assert self.fault is not None
        return type(self.fault)(*self.fault.args)

    def _known_fault(self) -> ShardwiseError | None:
        if self._reported is not None:
            return self._reported
        ended = [rank for rank, process in self.neighbours.items() if process.has_ended()]
        if not ended:
            return None
        # A rank that gave up on a third one has exited too, and has left the first cause in the store.
        return self._ask_store(self._read_fault) or RankFailedError(
            f"{name_ranks(ended)} exited or was killed while rank {self._rank} waited in {self.position()}.\n"
            "Its own log has the cause. If the log is silent, look for the kernel's out-of-memory killer; if it "
            "ended normally, it ran fewer steps than the others."
        )

    def _diagnose_stall(self, missing: list[int]) -> ShardwiseError:
        records = self._ask_store(self._fresh_records)
        unknown = "unknown, the store does not answer" if records is None else self._outside()
        positions = {rank: (records or {}).get(rank, unknown) for rank in self._ranks}
        positions[self._rank] = f"waiting in {self.position()}"
        missing = missing or [rank for rank, position in positions.items() if not position.startswith("waiting")]
        return WaitTimeoutError(
            f"rank {self._rank} reached the time limit of {time_limit():g} s waiting for "
            f"{name_ranks(missing) if missing else 'the other ranks'}.\n{list_positions(positions.items())}"
            "A rank that is not waiting is slow, stuck, or in a collective of your own that the others did not call. "
            "If it is only slow, raise SHARDWISE_TIMEOUT."
        )

    def _outside(self) -> str:
        return f"outside shardwise, frozen or unreachable; last seen in {self.last_meeting}"

    def _fail(self, fault: ShardwiseError) -> NoReturn:
        self._record(fault)
        self.raise_fault()

    def _record(self, fault: ShardwiseError) -> None:
        self.fault = fault
        if fault is not self._reported:
            note = json.dumps([isinstance(fault, WaitTimeoutError), str(fault)])
            self._ask_store(lambda: self._store.compare_set("fault", "", note))

    def _read_fault(self) -> ShardwiseError | None:
        if not self._store.check(["fault"]):
            return None
        timed_out, message = json.loads(self._store.get("fault"))
        return (WaitTimeoutError if timed_out else RankFailedError)(message)

    def _fresh_records(self) -> dict[int, str]:
        """Positions that are still being renewed. Hosts' clocks differ, so it looks twice and compares."""
        keys = {rank: f"position/{rank}" for rank in self._ranks}
        before = {rank: self._store.get(key) for rank, key in keys.items() if self._store.check([key])}
        time.sleep(_FRESH_SECONDS)
        after = {rank: self._store.get(key) for rank, key in keys.items() if self._store.check([key])}
        return {rank: json.loads(record)[1] for rank, record in after.items() if record != before.get(rank)}

    def _silent_ranks(self) -> list[int]:
        alive = self._fresh_records()
        return [rank for rank in self._ranks if rank != self._rank and rank not in alive]

    def _ask_store(self, question: Callable[[], Result]) -> Result | None:
        """None if the store is gone or does not answer in time, which the caller's message then says."""
        answers: list[Result] = []

        def ask() -> None:
            try:
                answers.append(question())
            except RuntimeError:
                self._store_is_gone = True

        if self._store_is_gone:
            return None
        thread = threading.Thread(target=ask, name="shardwise-diagnosis", daemon=True)
        thread.start()
        thread.join(_STORE_SECONDS + _FRESH_SECONDS)
        return answers[0] if answers else None

    def _beat(self) -> None:
        beats, before = 0, None
        while not self._stop.wait(_BEAT_SECONDS) and self.fault is None:
            now = self.activity and self.position()
            if now and now == before:
                beats += 1
                position = f"{'waiting' if self._waits else 'running'} in {now}"
                try:
                    self._store.set(f"position/{self._rank}", json.dumps([beats, position]))
                    if self._waits and self._reported is None:
                        self._reported = self._read_fault()
                except RuntimeError:
                    # The store's host is gone. Transfers will tell, and the diagnosis says that the store is silent.
                    self._store_is_gone = True
                    return
            before = now

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1)
