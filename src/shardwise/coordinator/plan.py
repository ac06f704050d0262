"""A plan is the order of transfers that the last such pass needed, with the moment at which each one starts.

It is a pure function of what all ranks know, so all start the same transfers in the same order.
"""

import collections
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Transfers of small units are merged until they reach this size or count.
MERGE_BYTES = 2 * 2**20
MERGE_COUNT = 8
_PLANS_KEPT = 64


class Kind(enum.IntEnum):
    GATHER = 0
    REGATHER = 1  # within the smaller group of an integer `reshard_after_forward`
    REDUCE = 2
    REDUCE_SHARDS = 3  # leaves the sum over replicas for later
    SETTLE = 4  # agree that a unit's gradients are final before the pass ends
    JOIN = 5  # bring in a model that lies outside the one that opened the pass


GATHERS = (Kind.GATHER, Kind.REGATHER)
REDUCES = (Kind.REDUCE, Kind.REDUCE_SHARDS)


class Transfer(NamedTuple):
    kind: Kind
    unit: int


class Facts(NamedTuple):
    """What planning needs to know of a unit. The ranks' signatures are equal if they can exchange its data."""

    signature: int
    merge_bytes: int
    # Only transfers that go the same way can be merged.
    way: int = 0
    prefetch: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    """On reaching `transfer`, a rank starts each of `batches`: the transfer itself, unless that went earlier."""

    transfer: Transfer
    batches: tuple[tuple[Transfer, ...], ...]

    @classmethod
    def alone(cls, transfer: Transfer) -> "Step":
        return cls(transfer, ((transfer,),))


def schedule(order: Sequence[Transfer], facts: Sequence[Facts]) -> list[Step]:
    """Start each batch of gathers one batch ahead of its use, and each batch of reduces with its last member."""
    starts: list[list[list[int]]] = [[] for _ in order]
    previous: list[int] = []
    for batch in _batches(order, facts, GATHERS):
        start = batch[0]
        if previous and _may_start_at(previous[0], batch, order):
            start = previous[0]
        for earlier in range(start):
            wanted = order[earlier].kind in GATHERS and facts[earlier].prefetch
            if wanted and any(order[index].unit in wanted for index in batch) and _may_start_at(earlier, batch, order):
                start = earlier
                break
        starts[start].append(batch)
        previous = batch
    for batch in _batches(order, facts, REDUCES):
        starts[batch[-1]].append(batch)
    for index, transfer in enumerate(order):
        if transfer.kind not in GATHERS + REDUCES:
            starts[index].append([index])
    return [
        Step(transfer, tuple(tuple(order[index] for index in batch) for batch in batches))
        for transfer, batches in zip(order, starts, strict=True)
    ]


def _batches(order: Sequence[Transfer], facts: Sequence[Facts], kinds: tuple[Kind, ...]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index, transfer in enumerate(order):
        if transfer.kind not in kinds and transfer.kind in GATHERS + REDUCES:
            continue
        if batch and (
            transfer.kind != order[batch[0]].kind
            or facts[index].way != facts[batch[0]].way
            or len(batch) == MERGE_COUNT
            or sum(facts[member].merge_bytes for member in [*batch, index]) > MERGE_BYTES
            or any(order[member].unit == transfer.unit for member in batch)
        ):
            yield batch
            batch = []
        if transfer.kind in kinds:
            batch.append(index)
    if batch:
        yield batch


def _may_start_at(start: int, batch: list[int], order: Sequence[Transfer]) -> bool:
    """A unit's buffer cannot be filled early while an earlier use of it, or the joining of its model, is to come."""
    units = {order[index].unit for index in batch}
    between = [order[index] for index in range(start, batch[-1]) if index not in batch]
    return not any(each.kind == Kind.JOIN or (each.kind in GATHERS and each.unit in units) for each in between)


class Plans:
    """The orders of recent passes, by what kind of pass each was."""

    def __init__(self) -> None:
        self._orders: collections.OrderedDict[Hashable, tuple[Transfer, ...]] = collections.OrderedDict()
        self._steps: dict[Hashable, tuple[int, list[Step]]] = {}

    def recall(self, key: Hashable, facts_of: Callable[[Transfer], Facts | None]) -> tuple[int, list[Step]]:
        """The plan and its digest. It is empty if one of its units no longer exists."""
        order = self._orders.get(key, ())
        facts = tuple(known for transfer in order if (known := facts_of(transfer)) is not None)
        if not order or len(facts) < len(order):
            return 0, []
        digest = hash((order, facts))
        if key not in self._steps or self._steps[key][0] != digest:
            self._steps[key] = digest, schedule(order, facts)
        return digest, list(self._steps[key][1])

    def remember(self, key: Hashable, order: Sequence[Transfer]) -> None:
        self._orders[key] = tuple(order)
        self._orders.move_to_end(key)
        if len(self._orders) > _PLANS_KEPT:
            oldest, _ = self._orders.popitem(last=False)
            self._steps.pop(oldest, None)
