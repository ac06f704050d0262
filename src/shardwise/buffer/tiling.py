"""Copy between whole tensors and tiles, for tensors that are sharded along a later dimension."""

import math

from torch import Tensor

from shardwise.buffer.layout import Layout


def shard_of(layout: Layout, index: int, rank: int, whole: Tensor) -> Tensor:
    if not whole.dim():
        return whole
    span = layout.shard_range(index, rank)
    return whole.narrow(layout.dims[index], span.start, len(span))


def assemble(layout: Layout, index: int, rows: Tensor, whole: Tensor) -> None:
    for piece, shard in _pairs(layout, index, rows, whole):
        shard.copy_(piece)


def as_source(layout: Layout, index: int, whole: Tensor) -> Tensor:
    """`whole` as a transport takes it: contiguous, with the ranks' pieces along the first dimension."""
    if index not in layout.assembled:
        return whole.contiguous() if whole.dim() else whole.view(1)
    rows = whole.new_zeros(layout.ranks, layout.pieces[index])
    for piece, shard in _pairs(layout, index, rows, whole):
        piece.copy_(shard)
    return rows


def _pairs(layout: Layout, index: int, rows: Tensor, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The same elements in the tile and in the tensor: in one pair if the pieces are equal, else one per rank."""
    shape, dim = layout.shapes[index], layout.dims[index]
    if shape[dim] % layout.ranks == 0:
        pieces = rows.view(layout.ranks, *layout.shard_shape(index, 0))
        return [(pieces, whole.unflatten(dim, (layout.ranks, shape[dim] // layout.ranks)).movedim(dim, 0))]
    shards = [shard_of(layout, index, rank, whole) for rank in range(layout.ranks)]
    return [(row[: math.prod(shard.shape)].view(shard.shape), shard) for row, shard in zip(rows, shards, strict=True)]
