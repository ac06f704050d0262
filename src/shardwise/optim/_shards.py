"""Which part of a tensor a rank holds."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of `tensor`. Under `no_grad` it costs no DTensor dispatch."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def split_axes(tensor: DTensor) -> tuple[int, ...]:
    """The mesh axes along which ranks hold different elements."""
    return tuple(
        axis
        for axis, placement in enumerate(tensor.placements)
        if not (placement.is_replicate() or placement.is_partial()) and tensor.device_mesh.size(axis) > 1
    )


def reduced(gradient: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """`gradient` placed as its parameter is. Tensor parallelism can leave it as a sum that is yet to be taken."""
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        return gradient.redistribute(placements=parameter.placements)
    return gradient


def block_at(tensor: DTensor, coordinate: Sequence[int]) -> tuple[slice, ...]:
    """The block of the whole tensor that the rank at `coordinate` of its mesh holds."""
    bounds = [range(size) for size in tensor.shape]
    # A strided shard splits what tensor parallelism, on a later axis, has split already.
    for axis in sorted(split_axes(tensor), key=lambda axis: hasattr(tensor.placements[axis], "split_factor")):
        dim: int = tensor.placements[axis].dim  # type: ignore[attr-defined]
        chunk = -(-len(bounds[dim]) // tensor.device_mesh.size(axis))
        bounds[dim] = bounds[dim][chunk * coordinate[axis] : chunk * (coordinate[axis] + 1)]
    return tuple(slice(bound.start, bound.stop) for bound in bounds)
