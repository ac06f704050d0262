"""The coordinator of one set of ranks, and the meetings that it holds."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from shardwise._torch import Store
from shardwise.coordinator.channel import BoardChannel, Channel, SoloChannel, TreeChannel
from shardwise.coordinator.links import Links
from shardwise.coordinator.plan import Plans
from shardwise.coordinator.reports import list_positions
from shardwise.coordinator.watch import Watch
from shardwise.errors import DivergenceError, RankFailedError

Values = list[tuple[Any, int]]

_SAME_CALLS = (
    "Every rank must run the same forwards and backwards, and make the same shardwise calls, in the same order. "
    "To work on one rank alone, enter shardwise.gathered(model) on all ranks first."
)


class Coordinator:
    """Serves all models and mesh axes on `ranks`, since several models can interleave in one backward."""

    def __init__(self, ranks: Sequence[int], rank: int, store: Store, *, pretended: bool = False) -> None:
        self.ranks = ranks
        self.rank = rank
        self.pretended = pretended
        self.watch = Watch([rank] if pretended else ranks, rank, store)
        self.links = Links(ranks, rank, store, self.watch)
        self.plans = Plans()
        self.optimizer_steps = 0
        self.worker: Any = None
        self.winding_up: threading.Thread | None = None
        self._channel: Channel | None = None

    def meet(self, what: str, value: Any = None, *, failure: str | None = None) -> Values:
        """Hand in `value` and get (value, number of ranks) runs in rank order, if all ranks are doing `what`."""
        self.settle()
        with self.doing(what):
            note = json.dumps([what, self.optimizer_steps, failure, value])
            runs = [(json.loads(each), count) for each, count in self._exchange(note)]
            steps, self.optimizer_steps = self.optimizer_steps, 0
            if failure is None and any(note[:3] != [what, steps, None] for note, _ in runs):
                raise self._disagreement(self.by_rank(runs))
            self.watch.last_meeting = self.watch.activity or what
        return [(note[3], count) for note, count in runs]

    def by_rank(self, values: Values) -> dict[int, Any]:
        return dict(zip(self.ranks, (value for value, count in values for _ in range(count)), strict=True))

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        outer = self.watch.activity
        self.watch.activity = outer or activity
        try:
            yield
        finally:
            self.watch.activity = outer

    def settle(self) -> None:
        """Wait until a pass that this rank abandoned has been seen to its end."""
        thread = self.winding_up
        if thread is not None and thread is not threading.current_thread():
            thread.join()
            self.winding_up = None

    def close(self) -> None:
        self.watch.close()
        self.links.close()

    def _exchange(self, note: str) -> list[tuple[str, int]]:
        if self.watch.fault is not None:
            self.watch.raise_fault()
        with self.watch.uninterrupted():
            self._channel = self._channel or self._connect()
            return self._channel.exchange(note)

    def _connect(self) -> Channel:
        if self.pretended or len(self.ranks) == 1:
            return SoloChannel(len(self.ranks))
        # Who forces `peer` on one host wants to see what a cluster would do, meetings included.
        if len(set(self.links.hosts.values())) == 1 and not any(self.links.share("peer", _peer_forced()).values()):
            return BoardChannel(self.links.new_board(self.ranks))
        return TreeChannel(self.links.group, self.links.lane)

    def _disagreement(self, notes: dict[int, Any]) -> Exception:
        for rank, (_, _, failure, _) in notes.items():
            if failure is not None:
                return RankFailedError(f"rank {rank} {failure}\nThe pass was given up on every rank.")
        if len({note[0] for note in notes.values()}) > 1:
            positions = list_positions((rank, note[0]) for rank, note in notes.items())
            return DivergenceError(f"ranks are in different passes.\n{positions}{_SAME_CALLS}")
        positions = list_positions(
            (rank, f"{steps} optimizer step(s) since {self.watch.last_meeting}, now in {what}")
            for rank, (what, steps, _, _) in notes.items()
        )
        return DivergenceError(
            f"ranks have taken different numbers of optimizer steps.\n{positions}"
            "Each rank updates its own shard, so all must step or all must skip. Decide on a value that is the same "
            "everywhere, such as the result of shardwise.clip_grad_norm_."
        )


def _peer_forced() -> bool:
    return os.environ.get("SHARDWISE_TRANSPORT", "").lower() == "peer"
