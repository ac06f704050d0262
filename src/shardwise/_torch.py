"""Every private or version-dependent torch name that shardwise uses, so that an upgrade touches one file."""

import torch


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
