"""Communication memory that is allocated once and reused from step to step."""

import bisect
import mmap
import os
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.transport import streams

ALIGNMENT = 256
_OWN_MAPPING_BYTES = 2**20
_HAS_HUGE_PAGES = os.path.exists("/sys/kernel/mm/transparent_hugepage")


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def allocate(nbytes: int, device: torch.device, *, pinned: bool = False) -> Tensor:
    # Memory made during an evaluation under inference mode must stay writable afterwards.
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned)


def allocate_lasting(nbytes: int, device: torch.device, *, pinned: bool = False) -> Tensor:
    """Large CPU buffers get a mapping of their own. In malloc's heap they would pin the freed gradients around them."""
    if device.type != "cpu" or pinned or nbytes < _OWN_MAPPING_BYTES or sys.platform != "linux":
        return allocate(nbytes, device, pinned=pinned)
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if _HAS_HUGE_PAGES:
        mapping.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8)


def carve(block: Tensor, offset: int, count: int, dtype: torch.dtype) -> Tensor:
    return block[offset : offset + count * dtype.itemsize].view(dtype)


class _Captured:
    """Blocks that a CUDA graph uses. It knows only their addresses, so they must stay when larger ones replace them."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}

    def note(self, block: Tensor, device: torch.device) -> Tensor:
        if streams.is_capturing(device):
            self._blocks[id(block)] = block
        return block


class Scratch:
    """One block that grows to the largest request. Its contents last until the next request."""

    def __init__(
        self, device: torch.device, allocator: Callable[[int, torch.device], Tensor] = allocate_lasting
    ) -> None:
        self._device = device
        self._allocator = allocator
        self._block: Tensor | None = None
        self._captured = _Captured()

    def take(self, *requests: tuple[int, torch.dtype]) -> list[Tensor]:
        """One flat tensor for each (element count, dtype)."""
        sizes = [aligned(count * dtype.itemsize) for count, dtype in requests]
        if self._block is None or self._block.numel() < sum(sizes):
            self._block = None
            self._block = self._allocator(sum(sizes), self._device)
        self._captured.note(self._block, self._device)
        taken, offset = [], 0
        for (count, dtype), size in zip(requests, sizes, strict=True):
            taken.append(carve(self._block, offset, count, dtype))
            offset += size
        return taken

    def clear(self) -> None:
        self._block, self._captured = None, _Captured()


class Pool:
    """Blocks for gathered weights. It never holds more blocks than were once in use together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[tuple[int, int, Tensor]] = []
        self._captured = _Captured()

    def take(self, nbytes: int) -> Tensor:
        return self._captured.note(self._find(nbytes), self._device)

    def _find(self, nbytes: int) -> Tensor:
        for index, (size, _, _) in enumerate(self._free):
            if size >= nbytes:
                return self._free.pop(index)[-1]
        if self._free:
            self._free.pop()
        return allocate_lasting(nbytes, self._device)

    def give_back(self, block: Tensor) -> None:
        # In one order whatever the history, so that every step uses the same addresses.
        bisect.insort(self._free, (block.numel(), block.data_ptr(), block))
