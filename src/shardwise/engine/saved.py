"""What autograd saves during the forward of a unit whose weights are then released.

A weight is saved as its position in the buffer, so that the graph does not hold the memory. Unpacking anything tells
the engine that backward has reached the unit, by whatever path: an output hidden in an attribute has no other sign.

Both hooks run for every saved tensor, dozens of times per layer, so the common case comes first and calls little.
"""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise._torch import has_storage, storage_address
from shardwise.engine.backward import Backward, Trace, make_whole
from shardwise.engine.bundle import Phase
from shardwise.engine.parameters import slot_of
from shardwise.engine.weights import GatheredWeights, by_storage


class SavedTensors:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @staticmethod
    def can_hook() -> bool:
        """Under someone else's hooks, such as checkpointing's, what is saved is their business."""
        hook = _torch.current_pack_hook()
        return (hook is None or hook is SavedTensors.pack) and _torch.saved_tensor_hooks_allowed()

    @staticmethod
    def pack(tensor: Tensor) -> tuple[Any, ...]:
        """(tensor, version), or for a weight (None, version, its weights, parameter, spec, shape, strides, offset)."""
        local = tensor._local_tensor if type(tensor) is DTensor else tensor
        if has_storage(local) and (link := by_storage.get(storage_address(local))) is not None:
            weights = link()
            if type(weights) is GatheredWeights and local.dtype is weights.compute_dtype and not local.is_conj():
                base, spec = tensor._base, None if local is tensor else tensor._spec  # type: ignore[attr-defined]
                slot = slot_of(tensor if base is None else base)
                return None, tensor._version, weights, slot, spec, local.shape, local.stride(), local.storage_offset()
        # An output that held its own node would never be freed.
        return (tensor.detach() if tensor.requires_grad else tensor), tensor._version

    def unpack(self, packed: tuple[Any, ...]) -> Tensor:
        if Backward.latest is not self._trace:
            self._trace.reached()
        tensor: Tensor | None = packed[0]
        if tensor is None:
            return _weight(*packed[1:])
        # With hooks in place, autograd leaves this check to them.
        if tensor._version != packed[1]:
            raise _modified(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor


def _weight(version: int, weights: GatheredWeights, slot: Any, spec: Any, *geometry: Any) -> Tensor:
    if slot is not None and slot.gathered is not None and slot.gathered._version != version:
        raise _modified(slot.name)
    bundle = weights.slots[0].bundle()
    if bundle is None or weights not in bundle.moving:
        raise RuntimeError(f"{weights.slots[0].name} was moved or replaced between a forward and its backward.")
    if bundle.phase is not Phase.GATHERED:
        make_whole(bundle)
    view = weights.readable.as_strided(*geometry)
    return view if spec is None else _torch.make_dtensor(view, spec)


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )
