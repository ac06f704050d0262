"""The memory under a buffer, in its two forms: one rank's pieces, or whole tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.buffer import tiling
from shardwise.buffer.layout import Layout
from shardwise.transport.base import Tile
from shardwise.transport.memory import Pool, allocate_lasting


def zeros(length: int, dtype: torch.dtype, device: torch.device, *, pinned: bool = False) -> Tensor:
    """Memory that lasts: it cannot be released."""
    return allocate_lasting(length * dtype.itemsize, device, pinned=pinned).zero_().view(dtype)


class Flat:
    """A flat tensor whose memory can be released and reallocated under the views that exist."""

    def __init__(self, flat: Tensor) -> None:
        self.flat = flat
        self._storage = flat.untyped_storage()
        self._nbytes = self._storage.nbytes()
        self.is_released = False
        # A block of the pool, and the storage that its memory is swapped with.
        self._loan: tuple[Tensor, torch.UntypedStorage] | None = None

    def release(self, pool: Pool | None = None) -> None:
        if self._loan is not None and pool is not None:
            block, lender = self._loan
            _torch.swap_memory(self._storage, lender)
            pool.give_back(block)
            self._loan = None
        else:
            self._storage.resize_(0)
        self.is_released = True

    def reallocate(self, pool: Pool | None = None) -> None:
        """The contents are undefined afterwards."""
        if not self.is_released:
            return
        if pool is not None and _torch.CAN_SWAP_MEMORY:
            block = pool.take(self._nbytes)
            self._loan = block, block.untyped_storage()[: self._nbytes]
            _torch.swap_memory(self._storage, self._loan[1])
        else:
            self._storage.resize_(self._nbytes)
        self.is_released = False


class Shards(Flat):
    """One rank's piece of each tensor: back to back, or at `offsets`."""

    def __init__(self, layout: Layout, rank: int, flat: Tensor, offsets: Sequence[int] | None = None) -> None:
        super().__init__(flat)
        self.layout = layout
        self.rank = rank
        self._offsets = layout.shard_offsets if offsets is None else offsets
        self.pieces = [flat[at : at + piece] for at, piece in zip(self._offsets, layout.pieces, strict=True)]

    def tensor(self, index: int) -> Tensor:
        shape = self.layout.shard_shape(index, self.rank)
        return self.pieces[index][: math.prod(shape)].view(shape)

    def standalone(self, index: int) -> Tensor:
        """The shard with an exact-size storage and a version counter of its own, over the same memory.

        A plain view would be saved, pickled and copied with the whole buffer, and safetensors refuses it.
        """
        shape = self.layout.shard_shape(index, self.rank)
        start = (self.flat.storage_offset() + self._offsets[index]) * self.flat.element_size()
        if not math.prod(shape):
            return self.flat.new_empty(shape)
        storage = self._storage[start : start + math.prod(shape) * self.flat.element_size()]
        return _torch.tensor_over(storage, self.flat, 0, shape)


class Wholes(Flat):
    """Every tensor whole."""

    def __init__(self, layout: Layout, rank: int, flat: Tensor) -> None:
        super().__init__(flat)
        self.layout = layout
        self.rank = rank
        self.tiles = [
            Tile.of(flat[at : at + layout.ranks * piece], layout.ranks, rank)
            for at, piece in zip(layout.tile_offsets, layout.pieces, strict=True)
        ]
        self.own_rows = [tile.mine for tile in self.tiles]

    def tensor(self, index: int) -> Tensor:
        """Not a view: it has a version counter of its own, which transfers into the buffer leave alone."""
        offset = int(self.flat.storage_offset()) + self.layout.tensor_offsets[index]
        return _torch.tensor_over(self._storage, self.flat, offset, self.layout.shapes[index])

    def own_shards(self) -> Shards:
        """This rank's pieces where they lie, without a copy."""
        layout = self.layout
        offsets = [at + self.rank * piece for at, piece in zip(layout.tile_offsets, layout.pieces, strict=True)]
        return Shards(layout, self.rank, self.flat, offsets)

    def place(self, shards: Shards) -> None:
        """Put this rank's pieces into their rows, casting them, ready for a gather."""
        _torch.copy_all(self.own_rows, shards.pieces)

    def assemble(self) -> None:
        """Complete a gather."""
        for index in self.layout.assembled:
            tiling.assemble(self.layout, index, self.tiles[index].rows, self.tensor(index))
