"""Compare a sharded model's tensors with those of its unsharded twin."""

import math

import torch
from torch.distributed.tensor import DTensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the full tensor. For a DTensor this is a collective."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def largest(tensor: torch.Tensor) -> float:
    """Return the largest finite magnitude, or 0 if there is none."""
    return float(_wide(tensor).abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Return the largest difference of an element: infinite if the shapes differ or either holds a NaN."""
    if ours.shape != theirs.shape:
        return math.inf
    if not ours.numel():
        return 0.0
    ours, theirs = _wide(ours).to(theirs.device), _wide(theirs)
    gap = (ours - theirs).abs().masked_fill(ours == theirs, 0)  # Equal infinities are no difference.
    return float(gap.nan_to_num(math.inf, math.inf).max())


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()
