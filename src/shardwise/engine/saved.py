"""Take a unit's weights out of the graph that its forward has made, so that their memory can be released.

Wherever a node has saved a weight, hooks replace it by its position in the buffer, and reading that gathers the unit
if need be. Finding those nodes takes a search of the graph, so a unit remembers the way to them. Nothing depends on the
way being right, or on finding all: memory that is still referred to is not released.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.backward import Backward, Trace, make_whole
from shardwise.engine.bundle import Bundle, Phase
from shardwise.engine.graph import Directions
from shardwise.engine.slot import Slot
from shardwise.engine.weights import GatheredWeights


class Position(NamedTuple):
    """What the graph holds in place of a weight, or of a view of one."""

    weights: GatheredWeights
    slot: Slot
    version: int
    # For a DTensor, under tensor parallelism.
    spec: Any
    geometry: tuple[Sequence[int], Sequence[int], int]


class SavedWeights:
    def __init__(self, trace: Trace, bundles: Sequence[Bundle]) -> None:
        self._trace = trace
        self._by_address = {weights.address: weights for bundle in bundles for weights in bundle.moving}

    def replace(self, outputs: Sequence[Any], directions: Directions) -> None:
        for saved in directions.follow(outputs):
            # Under someone else's hooks, such as checkpointing's, what is saved is their business.
            if saved.unpack_hook is None and self._holder_of(saved.data) is not None:
                saved.register_hooks(self._pack, self._unpack)

    def search(self, outputs: Sequence[Any], first_node: int) -> Directions:
        return Directions.search(outputs, first_node, self._is_weight)

    def _is_weight(self, saved: Any) -> bool:
        hook = saved.unpack_hook
        return self._holder_of(saved.data) is not None if hook is None else hook == self._unpack

    def _holder_of(self, tensor: Tensor | None) -> GatheredWeights | None:
        local = tensor._local_tensor if type(tensor) is DTensor else tensor
        if local is None or not _torch.has_storage(local):
            return None
        weights = self._by_address.get(_torch.storage_address(local))
        is_plain_view = weights is not None and local.dtype is weights.compute_dtype
        return weights if is_plain_view and not (local.is_conj() or local.is_neg()) else None

    def _pack(self, tensor: Tensor) -> Position:
        local, spec = (tensor._local_tensor, tensor._spec) if type(tensor) is DTensor else (tensor, None)
        weights, offset = self._by_address[_torch.storage_address(local)], int(local.storage_offset())
        slot = weights.slot_at(offset)
        assert slot.gathered is not None
        return Position(weights, slot, slot.gathered._version, spec, (local.shape, local.stride(), offset))

    def _unpack(self, position: Position) -> Tensor:
        # Backward can come by a path that passes no output, such as a loss that the module has kept in an attribute.
        if Backward.latest is not self._trace:
            self._trace.reached()
        weights, slot, version, spec, geometry = position
        bundle = slot.bundle()
        if bundle is None or slot.gathered is None or weights not in bundle.moving:
            raise RuntimeError(f"{slot.name} was moved or replaced between a forward and its backward.")
        # With hooks in place, autograd leaves this check to them.
        if slot.gathered._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                + slot.name
            )
        if bundle.phase is not Phase.GATHERED:
            make_whole(bundle)
        view = weights.readable.as_strided(*geometry)
        return view if spec is None else _torch.make_dtensor(view, spec)
