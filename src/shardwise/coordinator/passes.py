"""A pass is one forward or backward, in which ranks may need different transfers and still run the same ones.

| Moment | What every rank does |
|---|---|
| open | Meets, and takes the plan if all propose the same one. |
| needs a transfer that the plan has ahead | Runs the plan up to it, serving what it does not need itself. |
| needs another, or is done | Runs the rest of the plan, and meets. What any rank asks for there is added to the plan. |
| nobody asks | The pass ends. What any rank needed is the next such pass's plan. |
| raises | Runs the rest of the plan, and tells the meeting. The others raise there, so all end in the same place. |
"""

import collections
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from shardwise.coordinator.meetings import Coordinator, Values
from shardwise.coordinator.plan import GATHERS, REDUCES, Facts, Kind, Step, Transfer
from shardwise.coordinator.reports import list_positions
from shardwise.errors import DivergenceError, RankFailedError, ShardwiseError

# How long a rank holds back its own exception while it serves the others. After that it serves in the background.
_GRACE_SECONDS = 5.0


class Worker(Protocol):
    """Carries out the transfers."""

    def facts(self, transfer: Transfer) -> Facts | None: ...

    def name(self, transfer: Transfer) -> str: ...

    def start(self, batch: Sequence[Transfer]) -> None: ...

    def skipped(self, transfer: Transfer) -> None:
        """This rank has gone past the transfer without needing it."""

    def drain(self) -> None:
        """Wait for everything that was started."""


class Pass:
    def __init__(self, coordinator: Coordinator, worker: Worker, what: str) -> None:
        self.coordinator = coordinator
        self.what = what
        self.is_open = False
        self.is_abandoned = False
        self._worker = worker
        self.key: Hashable = None
        self._steps: list[Step] = []
        self._cursor = 0
        self._due: collections.deque[Sequence[Transfer]] = collections.deque()
        self._needed = 0
        self._started_late: set[Transfer] = set()
        self._ended_by: ShardwiseError | None = None

    def meet(self, value: Any = None, *, about: str = "") -> Values:
        """A meeting within the pass. If it raises, it does so on every rank, and the pass is over."""
        if self._ended_by is not None:
            raise self._ended_by
        try:
            return self.coordinator.meet(self.what + about, value)
        except ShardwiseError as error:
            self._ended_by = error
            raise

    def end_with(self, error: ShardwiseError) -> ShardwiseError:
        """For an error that every rank has just concluded from the same meeting."""
        self._ended_by = error
        return error

    def open(self, key: Hashable, value: Any) -> Values:
        """Passes with the same `key` share a plan. Returns the ranks' values."""
        self.key = key
        digest, steps = self.coordinator.plans.recall(key, self._worker.facts)
        notes = self.confer([digest, value], about="")
        self._steps = steps if all(note[0] == digest for note, _ in notes) else []
        self.is_open = True
        return [(note[1], count) for note, count in notes]

    def confer(self, value: Any, *, about: str = ", under way") -> Values:
        """A meeting that ranks can do without if they are known to agree."""
        return self.meet(value, about=about)

    def need(self, transfer: Transfer) -> None:
        """On return the transfer has started, or it is a reduce that will start with the rest of its batch."""
        if self._ended_by is not None:
            raise self._ended_by
        if transfer in self._started_late:
            return
        while (index := self._find(transfer)) is None:
            self._run_until(len(self._steps))
            self._ask(transfer, None)
        self._run_until(index)
        self._needed |= 1 << index
        self._started_late.update([transfer] if transfer.kind in REDUCES else [])
        self._run_next()

    def close(self, report: Callable[[], Any]) -> list[Any]:
        """Serve the others until all are done. Returns the distinct results of the ranks' `report`."""
        while True:
            self._run_until(len(self._steps))
            self._worker.drain()
            if notes := self._ask(None, [hex(self._needed), report()]):
                break
        self._remember(functools.reduce(operator.or_, (int(needed, 16) for needed, _ in notes)))
        return [each for _, each in notes]

    def abandon(self, failure: str, then: Callable[[], None]) -> None:
        """Take the other ranks out of the pass too, and call `then` once no transfer is running."""
        self.is_abandoned = True
        if self._ended_by is not None or self.coordinator.watch.fault is not None:
            return then()

        def wind_up() -> None:
            try:
                with self.coordinator.doing(f"{self.what}, after an exception"), self.coordinator.watch.uninterrupted():
                    self._start_due()
                    self._serve_rest(failure)
            except Exception:
                # The caller is raising the first cause. The watch keeps this one, for the peers and the next call.
                assert self.coordinator.watch.fault is not None
            finally:
                then()

        # The others may be stuck in a collective of the user's that only this rank's exit can end.
        self.coordinator.settle()
        thread = self.coordinator.winding_up = threading.Thread(target=wind_up, name="shardwise-wind-up", daemon=True)
        thread.start()
        thread.join(_GRACE_SECONDS)

    def _serve_rest(self, failure: str) -> None:
        try:
            self._run_until(len(self._steps))
        except ShardwiseError:
            # Another rank's failure, told at a meeting within the plan, has ended the pass for all.
            if self._ended_by is None:
                raise
        self._worker.drain()
        if self._ended_by is None:
            self.fail_at_meeting(failure)

    def fail_at_meeting(self, failure: str) -> None:
        """Tell the meeting that the others are coming to now."""
        self.coordinator.meet(self.what, failure=failure)
        self._ended_by = RankFailedError(f"rank {self.coordinator.rank} {failure}")

    def _find(self, transfer: Transfer) -> int | None:
        steps = self._steps
        return next((index for index in range(self._cursor, len(steps)) if steps[index].transfer == transfer), None)

    def _run_until(self, index: int) -> None:
        while self._cursor < index:
            self._worker.skipped(self._run_next())

    def _run_next(self) -> Transfer:
        step = self._steps[self._cursor]
        self._cursor += 1
        self._due += step.batches
        self._start_due()
        return step.transfer

    def _start_due(self) -> None:
        while self._due:
            batch = self._due.popleft()
            self._started_late.difference_update(batch)
            try:
                self._worker.start(batch)
            except BaseException:
                # It may have run out of memory before anything was sent. The others are still owed the transfer.
                if batch[0].kind in GATHERS + REDUCES:
                    self._due.appendleft(batch)
                raise

    def _ask(self, wanted: Transfer | None, report: Any) -> list[Any]:
        """Extend the plan by what the ranks want. If none wants anything, return their reports."""
        facts = wanted and self._worker.facts(wanted)
        notes = self.meet([wanted, facts.signature if facts else report], about=", under way")
        asked = sorted({Transfer(Kind(note[0][0]), note[0][1]) for note, _ in notes if note[0]})
        if not asked:
            return [note[1] for note, _ in notes]
        if len(notes) > 1:
            self._check_servable(asked)
        self._steps += map(Step.alone, asked)
        return []

    def _check_servable(self, asked: list[Transfer]) -> None:
        own = [
            [facts.signature if (facts := self._worker.facts(each)) else None, self._worker.name(each)]
            for each in asked
        ]
        notes = self.coordinator.by_rank(self.meet(own, about=", under way"))
        for index in range(len(asked)):
            if len({note[index][0] for note in notes.values()}) > 1:
                positions = list_positions((rank, note[index][1]) for rank, note in notes.items())
                raise self.end_with(
                    DivergenceError(
                        f"in {self.what}, a rank needs a unit that is not the same on every rank.\n{positions}"
                        "Build, shard, freeze and delete models alike on all ranks."
                    )
                )

    def _remember(self, needed: int) -> None:
        order = [step.transfer for index, step in enumerate(self._steps) if needed >> index & 1]
        self.coordinator.plans.remember(self.key, order)


class StaticPass(Pass):
    """The user has promised that all ranks need the same, so each goes by its own needs and none meets."""

    def confer(self, value: Any, *, about: str = "") -> Values:
        return [(value, len(self.coordinator.ranks))]

    def _find(self, transfer: Transfer) -> int:
        if self._cursor == len(self._steps) or self._steps[self._cursor].transfer != transfer:
            self._drop_rest()
            self._steps.append(Step.alone(transfer))
        return self._cursor

    def close(self, report: Callable[[], Any]) -> list[Any]:
        self._drop_rest()
        self._worker.drain()
        self._remember(self._needed)
        return [report()]

    def abandon(self, failure: str, then: Callable[[], None]) -> None:
        try:
            if self.coordinator.watch.fault is None:
                self._worker.drain()
        finally:
            then()

    def _drop_rest(self) -> None:
        del self._steps[self._cursor :]
        for transfer in sorted(self._started_late):
            self._worker.start([transfer])
        self._started_late.clear()
