"""Compare a sharded model's tensors with those of its unsharded twin."""

import math

import torch
from torch.distributed.tensor import DTensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the full tensor. For a DTensor this is a collective."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def magnitude(tensor: torch.Tensor, order: float = math.inf) -> float:
    """Return the norm of the finite elements: by default the largest of them, or 0 if there is none."""
    return float(torch.linalg.vector_norm(_wide(tensor).abs().nan_to_num(0, 0, 0), order)) if tensor.numel() else 0.0


def distance(ours: torch.Tensor, theirs: torch.Tensor, order: float = math.inf) -> float:
    """Return the norm of the difference: infinite if the shapes differ or either holds a NaN."""
    if ours.shape != theirs.shape:
        return math.inf
    ours, theirs = _wide(ours).to(theirs.device), _wide(theirs)
    gap = (ours - theirs).masked_fill(ours == theirs, 0)  # Equal infinities are no difference.
    return magnitude(gap, order) if gap.isfinite().all() else math.inf


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()
