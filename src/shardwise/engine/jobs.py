"""The jobs that lanes run: one batch of gathers, or one batch of reduces. They touch nothing but their arguments."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.buffer.flat import Wholes
from shardwise.engine.gradients import Delivery
from shardwise.engine.routes import Route
from shardwise.engine.weights import GatheredWeights
from shardwise.transport.base import Reduction, Tile, Transport, add_up

Hook = Callable[[Tensor], None]


class Fill(NamedTuple):
    weights: GatheredWeights
    target: Wholes
    # Within the smaller group that has kept the weights.
    again: bool


def gather(route: Route, fills: Sequence[Fill]) -> None:
    tiles: dict[Transport, list[Tile]] = {}
    small: dict[torch.dtype, list[tuple[GatheredWeights, Wholes]]] = {}
    for weights, target, again in fills:
        if weights.is_small and not again:
            small.setdefault(weights.compute_dtype, []).append((weights, target))
        else:
            transport, own = weights.before_gather(target, again=again)
            tiles.setdefault(transport, []).extend(own)
    for transport, batch in tiles.items():
        transport.gather(batch)
    for dtype, kin in small.items():
        _gather_packed(route, kin, dtype)
    for weights, target, again in fills:
        weights.after_gather(target, again=again)


def _gather_packed(route: Route, targets: Sequence[tuple[GatheredWeights, Wholes]], dtype: torch.dtype) -> None:
    """Shards at rest lie back to back, as in a pack. So they get there by one copy for each unit, not each tensor."""
    transport, lengths = route.shard, [weights.rest.flat.shape[0] for weights, _ in targets]
    (flat,) = route.gather_scratch.take((transport.size * sum(lengths), dtype))
    pack = Tile.of(flat, transport.size, transport.rank)
    _torch.copy_all(pack.mine.split_with_sizes(lengths), [weights.rest.flat for weights, _ in targets])
    transport.gather([pack])
    widths = [piece for weights, _ in targets for piece in weights.layout.pieces]
    _torch.split_columns(pack.rows, widths, [tile.rows for _, target in targets for tile in target.tiles])


def reduce(route: Route, deliveries: Sequence[tuple[Delivery, Hook | None]], *, offload: bool) -> None:
    """Scatter straight into the destination where nothing else has to happen on the way, else through scratch."""
    direct = [not offload and _can_go_direct(delivery, hook) for delivery, hook in deliveries]
    requests = [
        (each.out.numel(), each.dtype) for (each, _), is_direct in zip(deliveries, direct, strict=True) if not is_direct
    ]
    spare = iter(route.scratch.take(*requests) if requests else ())
    sums = [each.out if is_direct else next(spare) for (each, _), is_direct in zip(deliveries, direct, strict=True)]
    reductions: dict[Transport, list[Reduction]] = {}
    for (each, _), total in zip(deliveries, sums, strict=True):
        accumulate = each.accumulate and total is each.out
        reduction = Reduction(each.sources, each.packing, total, each.dtype, each.scale, accumulate)
        reductions.setdefault(each.scatter, []).append(reduction)
    for transport, batch in reductions.items():
        transport.reduce(batch)
    for (delivery, hook), total in zip(deliveries, sums, strict=True):
        if total is not delivery.out or delivery.replicas or delivery.deferred is not None or hook is not None:
            _finish(delivery, hook, total)


def _can_go_direct(delivery: Delivery, hook: Hook | None) -> bool:
    # The sum is to be made in the reduce dtype, and rounded once.
    if delivery.out.dtype != delivery.dtype and delivery.out.dtype.itemsize <= delivery.dtype.itemsize:
        return False
    only_scatters = not delivery.replicas and hook is None
    return only_scatters or (not delivery.accumulate and delivery.out.dtype == delivery.dtype)


def _finish(delivery: Delivery, hook: Hook | None, total: Tensor) -> None:
    delivery.scatter.flush()
    if delivery.deferred is not None:
        total.add_(delivery.deferred)
    for transport in delivery.replicas if total.numel() else ():
        transport.all_reduce(total)
    if hook is not None:
        hook(total[: delivery.packing.length])
    if total.device != delivery.out.device:
        delivery.out.copy_(total.to(delivery.out.dtype), non_blocking=True)
    elif total is not delivery.out:
        add_up(delivery.out, [total], 1.0, delivery.accumulate)


def label(verb: str, names: Callable[[], str]) -> contextlib.AbstractContextManager[Any]:
    if _torch.profiler_is_on():
        return torch.profiler.record_function(f"shardwise::{verb} {names()}")
    return contextlib.nullcontext()
