"""What `torch.distributed.pipelining` reaches for in FSDP2's private state, to reduce after the last microbatch."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from shardwise import _torch
from shardwise.engine import hooks
from shardwise.engine.backward import reduce_now
from shardwise.engine.unit import Unit, unit_of

# It first calls `post_backward` on the groups of all these states. One reduce of the whole tree does that work.
_NO_STATES = SimpleNamespace(all_states=())


class _State:
    _state_ctx = _NO_STATES

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def _root_post_backward_final_callback(self) -> None:
        hooks.clear_leftovers()
        hooks.refresh(self._unit)
        reduce_now(self._unit)


def register(module: nn.Module, unit: Unit) -> None:
    for function in (_torch.TORCH_FULLY_SHARD, _torch.TORCH_REPLICATE):
        _torch.composable_states(module)[function.__wrapped__] = _State(unit)


def unregister(module: nn.Module) -> None:
    for function in (_torch.TORCH_FULLY_SHARD, _torch.TORCH_REPLICATE):
        _torch.composable_states(module).pop(function.__wrapped__, None)


def state_of(module: nn.Module) -> Any:
    unit = unit_of(module)
    return None if unit is None else _State(unit)
