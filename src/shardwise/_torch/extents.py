"""Which bytes of a storage a tensor lies in."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class Extent(NamedTuple):
    """In bytes. It does not keep the memory alive, and can still be compared after that is gone."""

    storage: StorageWeakRef
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def spans(self, other: "Extent") -> bool:
        """Whether the other starts between this one's first and last byte."""
        return self.storage == other.storage and self.start <= other.start < self.stop

    def overlaps(self, other: "Extent") -> bool:
        """Columns of one matrix, for example, lie between each other and share no byte."""
        if not self.spans(other):
            return other.spans(self) and other.overlaps(self)
        if self.start == other.start:
            return True
        marks = torch.zeros(max(self.stop, other.stop) - self.start, dtype=torch.bool, device="cpu")
        marks.as_strided(self.shape, self.strides).fill_(True)
        return bool(marks.as_strided(other.shape, other.strides, other.start - self.start).any())


def extent_of(tensor: Tensor) -> Extent | None:
    """None for a tensor with no elements, and for one whose values are not simply in a storage."""
    if (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.is_nested
        or not tensor.numel()
    ):
        return None
    size = tensor.itemsize
    shape, strides = (*tensor.shape, size), (*(each * size for each in tensor.stride()), 1)
    return Extent(StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset()) * size, shape, strides)
