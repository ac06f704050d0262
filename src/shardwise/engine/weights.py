"""The weights of one dtype in a bundle: where they rest, and how they become whole.

| Kind | For | At the start of a pass | A gather |
|---|---|---|---|
| `ResidentWeights` | replicas; shards in memory that the group shares | casts this rank's pieces | is not needed |
| `GatheredWeights` | all others | nothing | fills a buffer from the pool |
"""

import bisect
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.buffer.flat import Shards, Wholes, zeros
from shardwise.buffer.layout import Layout
from shardwise.coordinator.plan import MERGE_BYTES
from shardwise.engine.routes import Route
from shardwise.engine.settings import Settings
from shardwise.engine.slot import Slot
from shardwise.transport.base import Tile, Transport
from shardwise.transport.memory import ALIGNMENT, Pool, allocate
from shardwise.transport.packing import SMALL_PIECE_BYTES
from shardwise.transport.segment import forget_writes
from shardwise.transport.solo import SoloTransport

SOLO = SoloTransport()

# By the address of the storage, which every view of a gathered weight shares.
_by_storage: "weakref.WeakValueDictionary[int, Weights]" = weakref.WeakValueDictionary()


def is_view_of_weights(tensor: Tensor) -> bool:
    if type(tensor) is DTensor:
        tensor = tensor._local_tensor
    return _torch.has_storage(tensor) and _torch.storage_address(tensor) in _by_storage


class Weights:
    rest: Shards
    full: Wholes

    def __init__(self, slots: Sequence[Slot], transport: Transport, settings: Settings) -> None:
        self.slots = slots
        self.transport = transport
        self.dtype = slots[0].sharded.dtype
        self.compute_dtype = slots[0].compute_dtype(settings)
        self.device = settings.device
        self.layout = layout_of(
            slots, transport.size, ALIGNMENT // min(self.dtype.itemsize, self.compute_dtype.itemsize)
        )
        self.nbytes = self.layout.shard_length * transport.size * self.compute_dtype.itemsize

    def install(self) -> list[Tensor]:
        """Move the shards in, and return the tensors that will hold the whole weights."""
        for index, slot in enumerate(self.slots):
            slot.rest_in(self.rest.standalone(index))
        _by_storage[_torch.storage_address(self.full.flat)] = self
        return [self.full.tensor(index) for index in range(len(self.slots))]

    def private_bytes(self, pinned: bool) -> int:
        return 0 if self.full.is_released else self.nbytes

    def copy_of_wholes(self) -> tuple[Wholes, Callable[[], None]]:
        """A private buffer in the dtype at rest, and the job that fills it."""
        wholes = Wholes(self.layout, self.transport.rank, zeros(self.layout.full_length, self.dtype, self.device))

        def fill() -> None:
            wholes.place(self.rest)
            self.transport.gather(wholes.tiles)
            wholes.assemble()

        return wholes, fill


class ResidentWeights(Weights):
    def __init__(self, slots: Sequence[Slot], transport: Transport, settings: Settings, route: Route) -> None:
        super().__init__(slots, transport, settings)
        layout, rank, dtype = self.layout, transport.rank, self.compute_dtype
        self.is_shared = transport.size > 1
        if self.is_shared:
            assert route.share is not None
            # The module gets the copy-on-write mapping, so that it cannot corrupt its peers.
            writable, readable = (each.view(dtype) for each in route.share(max(layout.full_length, 1) * dtype.itemsize))
        else:
            writable = readable = zeros(layout.full_length, dtype, self.device)
        self.full = Wholes(layout, rank, readable)
        self._own = Wholes(layout, rank, writable).own_shards()
        self.rest = (
            self._own
            if dtype == self.dtype
            else Shards(layout, rank, zeros(layout.shard_length, self.dtype, self.device))
        )

    def refresh(self) -> None:
        if self.rest is not self._own:
            _torch.copy_all(self._own.pieces, self.rest.pieces)

    def private_bytes(self, pinned: bool) -> int:
        return self.nbytes if (pinned if self.is_shared else self.rest is not self._own) else 0

    def undo_edits(self) -> None:
        if self.is_shared:
            forget_writes(self.full.flat)

    def make_private(self, private: bool) -> None:
        """Outside a pass the peers may write at any time, so weights that stay whole there must be a copy."""
        for index, slot in enumerate(self.slots if self.is_shared else ()):
            whole = self.full.tensor(index)
            target = slot.gathered._local_tensor if isinstance(slot.gathered, DTensor) else slot.gathered
            _torch.repoint(target, whole.clone() if private else whole)


class GatheredWeights(Weights):
    def __init__(
        self, slots: Sequence[Slot], transport: Transport, settings: Settings, route: Route, pool: Pool
    ) -> None:
        super().__init__(slots, transport, settings)
        self._pool = pool
        pinned = settings.pin_memory and self.device.type != "cpu"
        flat = zeros(self.layout.shard_length, self.dtype, settings.rest_device, pinned=pinned)
        self.rest = Shards(self.layout, transport.rank, flat)
        size = settings.regather_size if transport.size > 1 else None
        self.narrow = route.among(size) if size else transport
        self._length = -(-max(self.layout.full_length, 1) // self.narrow.size) * self.narrow.size
        largest = max(self.layout.pieces) * self.compute_dtype.itemsize
        self.is_small = transport.size > 1 and 0 < largest <= SMALL_PIECE_BYTES and self.nbytes <= MERGE_BYTES
        self.full = self.new_wholes()
        # An empty tensor starts where the next one does, and must come first.
        order = sorted(range(len(slots)), key=lambda at: (self.layout.tensor_offsets[at], self.layout.pieces[at]))
        self._starts, self._in_order = [self.layout.tensor_offsets[at] for at in order], [slots[at] for at in order]
        self.address = _torch.storage_address(self.full.flat)
        # For autograd's views. Those of `full.flat` would look edited after every gather.
        self.readable = _torch.tensor_over(self.full.flat.untyped_storage(), self.full.flat, 0, [self._length])
        self._kept = zeros(self._length // size, self.compute_dtype, self.device) if size else None
        # Whether `_kept` was filled since the last forward began. All ranks run all gathers, so they agree on it.
        self.has_kept = False

    def new_wholes(self) -> Wholes:
        flat = allocate(self._length * self.compute_dtype.itemsize, self.device).view(self.compute_dtype)
        return Wholes(self.layout, self.transport.rank, flat)

    def slot_at(self, offset: int) -> Slot:
        """The one whose whole tensor has that element of the buffer."""
        return self._in_order[bisect.bisect_right(self._starts, offset) - 1]

    def start_counting(self) -> None:
        """Call once the gathered twins exist: any reference beyond today's is someone else's."""
        self._twins = [slot.gathered for slot in self.slots if slot.gathered is not None]
        self._own_references = _torch.storage_use_count(self.address), _torch.references(self._twins)[0]
        self.release()

    def may_be_saved(self) -> bool:
        """Whether anything in C++ refers to the memory: a view, or a graph that has saved a weight."""
        return not self.full.is_released and self._is_shared(_torch.shares(self._twins))

    def _is_shared(self, shares: list[int]) -> bool:
        if _torch.storage_use_count(self.address) > self._own_references[0]:
            return True
        # While a graph lives, its accumulator refers to a trainable parameter without ever reading it.
        return any(count > 1 + twin.requires_grad for count, twin in zip(shares, self._twins, strict=True))

    def _is_referred_to(self) -> bool:
        in_python, in_cpp = _torch.references(self._twins)
        return in_python > self._own_references[1] or self._is_shared(in_cpp)

    def release(self) -> bool:
        """Give the memory back, unless anything could still read it: a saved tensor, a view, a stashed reference."""
        if not self.full.is_released and not self._is_referred_to():
            self.full.release(self._pool)
        return self.full.is_released

    def reallocate(self) -> Wholes:
        self.full.reallocate(self._pool)
        return self.full

    def note_gather(self) -> None:
        self.has_kept = self._kept is not None

    def before_gather(self, target: Wholes, *, again: bool) -> tuple[Transport, Sequence[Tile]]:
        """Put this rank's part into `target`, and say what to gather. `again` takes what was kept."""
        if again and self._kept is not None:
            tile = Tile.of(target.flat, self.narrow.size, self.narrow.rank)
            tile.mine.copy_(self._kept)
            return self.narrow, [tile]
        target.place(self.rest)
        return self.transport, target.tiles

    def after_gather(self, target: Wholes, *, again: bool) -> None:
        if again:
            return
        target.assemble()
        # Also on a rank that only serves the gather: it will have to serve the smaller one too.
        if self._kept is not None:
            self._kept.copy_(target.flat.view(self.narrow.size, -1)[self.narrow.rank])


def make_weights(slots: Sequence[Slot], settings: Settings, route: Route, pool: Pool) -> list[Weights]:
    kinds: dict[tuple[torch.dtype, torch.dtype, bool], list[Slot]] = {}
    for slot in slots:
        kinds.setdefault((slot.sharded.dtype, slot.compute_dtype(settings), slot.dim is not None), []).append(slot)
    weights: list[Weights] = []
    for (_, _, is_sharded), kin in kinds.items():
        transport = route.shard if is_sharded else SOLO
        # A tensor cut along a later dimension has no contiguous shard inside it.
        in_place = route.share is not None and not any(slot.dim for slot in kin)
        if not settings.offload and (isinstance(transport, SoloTransport) or in_place):
            weights.append(ResidentWeights(kin, transport, settings, route))
        else:
            weights.append(GatheredWeights(kin, transport, settings, route, pool))
    return weights


def layout_of(slots: Sequence[Slot], ranks: int, alignment: int) -> Layout:
    return Layout(tuple(slot.shape for slot in slots), tuple(slot.dim or 0 for slot in slots), ranks, alignment)
