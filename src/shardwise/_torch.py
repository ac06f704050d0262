"""Every private or version-dependent torch name that shardwise uses, so that an upgrade touches one file."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def init_fake_process_group(world_size: int) -> None:
    """Start a default group in which this process is rank 0 of `world_size`, and collectives move nothing."""
    import torch.testing._internal.distributed.fake_pg  # Registers the backend.

    torch.distributed.init_process_group("fake", store=torch.distributed.HashStore(), rank=0, world_size=world_size)


def shard_extent(tensor: "torch.distributed.tensor.DTensor", coordinate: list[int]) -> tuple[tuple[int, ...], ...]:
    """The shape and the offset of the shard that the rank at `coordinate` of the tensor's mesh holds."""
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

    mesh_shape = tensor.device_mesh.shape
    return _compute_local_shape_and_global_offset(tensor.shape, mesh_shape, coordinate, tensor.placements)


def dcp_storage_info(file: str, offset: int, length: int) -> object:
    """The record by which torch.distributed.checkpoint finds one chunk."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def shapes_only() -> "torch._subclasses.FakeTensorMode":
    """A context in which tensors have no data, yet kernels are chosen as on their device (unlike on `meta`)."""
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # It logs what it also raises.
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


class OperatorWatcher(TorchDispatchMode):
    """While entered, calls `before(operator, tensors, written)` ahead of every ATen operator.

    `tensors` are its tensor arguments, and `written` those among them that it changes.
    """

    def __init__(self, before: Callable[[str, list[torch.Tensor], list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            found = [item for item in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(item)]
            tensors += found
            if argument.alias_info and argument.alias_info.is_write:
                written += found
        self._before(func.overloadpacket.__name__, tensors, written)
        return func(*args, **kwargs)
