"""What autograd saves during the forward of a unit whose weights are then released.

A weight is saved as its position in the buffer, so that the graph does not hold the memory. Unpacking anything tells
the engine that backward has reached the unit, by whatever path: an output hidden in an attribute has no other sign.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.bundle import Bundle
from shardwise.engine.parameters import slot_of
from shardwise.engine.weights import GatheredWeights, weights_under


class _Position(NamedTuple):
    weights: GatheredWeights
    geometry: tuple[Any, Any, Any]
    spec: Any
    slot: Any


class SavedTensors:
    def __init__(self, reached: Callable[[], None], make_whole: Callable[[Bundle], None]) -> None:
        self._reached = reached
        self._make_whole = make_whole

    @staticmethod
    def can_hook() -> bool:
        """Under someone else's hooks, such as checkpointing's, what is saved is their business."""
        hook = _torch.current_pack_hook()
        ours = isinstance(getattr(hook, "__self__", None), SavedTensors)
        return (hook is None or ours) and _torch.saved_tensor_hooks_allowed()

    def pack(self, tensor: Tensor) -> tuple[Any, int]:
        weights = weights_under(tensor)
        if type(weights) is GatheredWeights and tensor.dtype == weights.compute_dtype and not tensor.is_conj():
            local, spec = (tensor._local_tensor, tensor._spec) if type(tensor) is DTensor else (tensor, None)
            slot = slot_of(tensor if tensor._base is None else tensor._base)
            return _Position(
                weights, (local.shape, local.stride(), local.storage_offset()), spec, slot
            ), tensor._version
        # An output that held its own node would never be freed.
        return (tensor.detach() if tensor.requires_grad else tensor), tensor._version

    def unpack(self, packed: tuple[Any, int]) -> Tensor:
        saved, version = packed
        self._reached()
        if type(saved) is not _Position:
            # With hooks in place, autograd leaves this check to them.
            if saved._version != version:
                raise _modified(f"a {saved.dtype} tensor of shape {tuple(saved.shape)}")
            return saved  # type: ignore[no-any-return]
        weights = saved.weights
        if saved.slot is not None and saved.slot.gathered is not None and saved.slot.gathered._version != version:
            raise _modified(saved.slot.name)
        bundle = weights.slots[0].bundle()
        if bundle is None or weights not in bundle.moving:
            raise RuntimeError(f"{weights.slots[0].name} was moved or replaced between a forward and its backward.")
        self._make_whole(bundle)
        view = torch.as_strided(weights.full.flat, *saved.geometry)
        return view if saved.spec is None else _torch.make_dtensor(view, saved.spec)  # type: ignore[no-any-return]


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )
