"""Modules that need special care when they are sharded."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def _relist_weights(module: Any) -> None:
    """Recurrent layers keep a list of their weights, and on CUDA would move them into a buffer of their own."""
    module.flatten_parameters = _leave_in_place
    module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
    module._flat_weight_refs = [None] * len(module._flat_weights)


def _leave_in_place() -> None:
    return None


# What to do for a module each time that its parameters have been swapped.
_AFTER_SWAP: dict[type[nn.Module], Callable[[Any], None]] = {nn.RNNBase: _relist_weights}


def after_swap(module: nn.Module) -> Callable[[Any], None] | None:
    return next((rule for kind, rule in _AFTER_SWAP.items() if isinstance(module, kind)), None)


def runs_dropped_layers(module: nn.Module) -> bool:
    """Told that they are sharded, speech encoders give up LayerDrop, since FSDP cannot skip a layer on one rank."""
    code = getattr(inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None)
    return code is not None and "is_fsdp_managed_module" in code.co_names
