"""Every private or version-dependent torch name that shardwise uses, so that an upgrade touches one file."""

import torch


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)
