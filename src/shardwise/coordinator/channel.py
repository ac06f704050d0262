"""Channels carry meetings: every rank hands in a note and gets all the notes.

The answer is run-length coded in rank order. When ranks agree it has one entry, however many they are.
"""

import itertools
import json
from collections.abc import Iterable
from typing import Protocol

import torch.distributed as dist

from shardwise.transport.board import Board
from shardwise.transport.lanes import Lane
from shardwise.transport.messages import receive, send

Runs = list[tuple[str, int]]


class Channel(Protocol):
    def exchange(self, note: str) -> Runs: ...


class SoloChannel:
    """For one rank, or for ranks that a fake process group only pretends to have."""

    def __init__(self, size: int) -> None:
        self._size = size

    def exchange(self, note: str) -> Runs:
        return [(note, self._size)]


class BoardChannel:
    def __init__(self, board: Board) -> None:
        self._board = board

    def exchange(self, note: str) -> Runs:
        return _merged((each.decode(), 1) for each in self._board.exchange(note.encode()))


class TreeChannel:
    """Notes merge on their way up a binomial tree, and the result comes back down: two messages per rank."""

    def __init__(self, group: dist.ProcessGroup, lane: Lane) -> None:
        self._group = group
        self._lane = lane
        self._parent, self._children = tree_links(group.rank(), group.size())

    def exchange(self, note: str) -> Runs:
        runs = [(note, 1)]
        self._lane.run(lambda: self._merge_with_others(runs)).wait()
        return runs

    def _merge_with_others(self, runs: Runs) -> None:
        for child in self._children:
            runs[:] = _merged([*runs, *json.loads(receive(self._group, child))])
        if self._parent is not None:
            send(self._group, self._parent, json.dumps(runs).encode())
            runs[:] = _merged(json.loads(receive(self._group, self._parent)))
        for child in reversed(self._children):
            send(self._group, child, json.dumps(runs).encode())


def tree_links(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children. Each subtree is a stretch of consecutive ranks, so runs stay in order."""
    reach = rank & -rank if rank else size
    children = [rank + 2**level for level in range(size.bit_length()) if 2**level < min(reach, size - rank)]
    return (rank - reach if rank else None), children


def _merged(runs: Iterable[tuple[str, int]]) -> Runs:
    return [(note, sum(run[1] for run in same)) for note, same in itertools.groupby(runs, key=lambda run: run[0])]
