"""Between a DTensor's shard and the whole tensor. A parameter called `like` may be a DTensor or its spec."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from shardwise import _torch
from shardwise._torch.dtensors import with_geometry
from shardwise._torch.introspection import is_traced
from shardwise.buffer.layout import chunk_range
from shardwise.coordinator.registry import coordinator_of
from shardwise.engine.tensors.optimizer_rules import is_stepping

# Backends lack these dtypes. A gather only copies, so another of the same size will do.
_SENT_AS = {
    torch.int16: torch.float16,
    torch.uint16: torch.float16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}


def plain(tensor: DTensor) -> DTensor:
    """The same shard as an ordinary DTensor, outside autograd."""
    return _torch.make_dtensor(tensor._local_tensor, tensor._spec)


def is_replicated(like: Any) -> bool:
    return all(each.is_replicate() for each in like.placements)


def is_partial(like: Any) -> bool:
    return any(each.is_partial() for each in like.placements)


def are_alike(one: Any, other: Any) -> bool:
    return bool((one.shape, one.placements, one.device_mesh) == (other.shape, other.placements, other.device_mesh))


def cuts(like: Any) -> dict[int, int]:
    """Each mesh axis that splits the tensor, with its dimension. A strided shard splits what later axes have split."""
    axes = [(axis, each) for axis, each in enumerate(like.placements) if hasattr(each, "dim")]
    return {axis: each.dim for axis, each in sorted(axes, key=lambda pair: getattr(pair[1], "split_factor", 0))}


def is_even(like: Any) -> bool:
    """Whether all ranks' shards have one shape."""
    dims, sizes = cuts(like), like.device_mesh.shape
    return not any(like.shape[dim] % math.prod(sizes[a] for a in dims if dims[a] == dim) for dim in dims.values())


def whole(tensor: DTensor, *, meets: bool = True) -> Tensor:
    """Collective, unless the tensor is replicated: then the result is its own memory."""
    local, mesh = tensor._local_tensor, tensor.device_mesh
    if is_replicated(tensor):
        return local
    if local.is_meta:
        return local.new_empty(tensor.shape)
    if meets and mesh.size() == dist.get_world_size() and not (is_stepping.get() or is_traced()):
        # A rank that comes here alone gets an error at once, and does not hang in the collective.
        what = f"computing with all shards of a parameter or gradient, as p.grad.norm().item() does: {tensor.shape}"
        coordinator_of(range(mesh.size())).meet(what)
    # An offloaded shard lies on the host, where the mesh's backend may not reach it.
    sent = _torch.make_dtensor(local.to(mesh.device_type), tensor._spec)
    if local.dtype in _SENT_AS and not is_partial(tensor):
        sent = distributed(sent._local_tensor.view(_SENT_AS[local.dtype]), tensor, tensor.placements, tensor.shape)
    return sent.full_tensor().to(local.device).contiguous().view(local.dtype)


def own_part(full: Tensor, like: Any) -> Tensor:
    """The view of `full` that this rank would hold if `full` were laid out as `like` is."""
    part, mesh = full.expand(like.shape), like.device_mesh
    for axis, dim in cuts(like).items():
        span = chunk_range(part.shape[dim], mesh.size(axis), mesh.get_local_rank(axis))
        part = part.narrow(dim, span.start, len(span))
    return part


def cut(value: Any, like: Any) -> Any:
    """This rank's part of an operand, for an elementwise operator on shards that are laid out like `like`."""
    has_layout = hasattr(like, "placements")
    if isinstance(value, DTensor):
        if has_layout and are_alike(value, like):
            return value._local_tensor
        value = whole(value)
    is_split = isinstance(value, Tensor) and value.dim() and has_layout and cuts(like)
    return own_part(value, like).contiguous() if is_split else value


def distributed(local: Tensor, like: Any, placements: Sequence[Any], shape: Sequence[int]) -> DTensor:
    """A contiguous tensor on the mesh of `like`."""
    return _torch.make_dtensor(local.contiguous(), _torch.make_spec(like.device_mesh, placements, shape, local.dtype))


def mean_over_ranks(own: Tensor, like: Any) -> DTensor:
    """Of a whole tensor that may differ by rank. The sum is made when the result is used."""
    mesh = like.device_mesh
    return distributed(own.to_dense() / mesh.size(), like, [Partial()] * mesh.ndim, own.shape)


def laid_out_like(local: Tensor, like: DTensor) -> DTensor:
    """It shares the spec of `like` if it can, as identical specs compare fastest."""
    if local.dtype == like.dtype and like.is_contiguous():
        return _torch.make_dtensor(local.contiguous(), like._spec)
    return distributed(local, like, like.placements, like.shape)


def replicated(full: Tensor, like: Any) -> DTensor:
    return with_geometry(full, full, like.device_mesh, [Replicate()] * like.device_mesh.ndim)


def rebind(tensor: DTensor, other: DTensor) -> DTensor:
    """`tensor.data = other`, for DTensors."""
    with _torch.no_torch_function():
        _torch.repoint(tensor, other)
    tensor._local_tensor, tensor._spec = _torch.get_local(other), other._spec
    return tensor
