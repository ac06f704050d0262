"""Activation checkpointing that adds no module, so that every name stays as it was."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise._torch import never_compiled
from shardwise.checkpoint.exports.hub_format import is_instance, is_transformers_model
from shardwise.errors import UsageError
from shardwise.fsdp import count_writes
from shardwise.wrap.activations.offload import OffloadedInputs
from shardwise.wrap.activations.state import StateBeforeTheCall


def checkpoint_activations(model: nn.Module, units: Collection[nn.Module], offloads: bool) -> None:
    """Make the outermost units run their forward again in backward. With no units, the model itself does."""
    nested = {inner for unit in units for inner in unit.modules() if inner is not unit}
    for module in [unit for unit in units if unit not in nested] or [model]:
        # An object with a bound method, unlike a closure, follows the module into a deep copy.
        forward = functools.partial(_Checkpointed(module, offloads).forward)
        module.forward = functools.update_wrapper(forward, module.forward, updated=())
    for module in filter(is_transformers_model, model.modules()):
        names = list(inspect.signature(module.forward).parameters)
        if "use_cache" in names:
            hook = functools.partial(_default_to_no_cache, names.index("use_cache"))
            module.register_forward_pre_hook(hook, with_kwargs=True)


class _Checkpointed:
    """The forward of a checkpointed unit."""

    def __init__(self, unit: nn.Module, offloads: bool) -> None:
        self._unit, self._forward, self._offloads = unit, unit.forward, offloads
        # By training mode. The compiler cannot recompute a unit that writes its buffers, so a first call finds out.
        self._writes_buffers = {True: False, False: False} if next(unit.buffers(), None) is None else {}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        # Keyword tensors go in by position: `checkpoint` restores the random state only of the devices found there.
        values = (*args, *kwargs.values())
        if any(is_instance(value, "transformers.cache_utils", "Cache") for value in values):
            warnings.warn(
                "checkpoint_activations is off for this forward: running a block again would add to its cache again. "
                "Pass use_cache=False.",
                stacklevel=2,
            )
            return self._forward(*args, **kwargs)
        call = _Call(self._unit, self._forward, list(kwargs))
        if self._offloads:
            return _offloading(call, values)
        if torch.compiler.is_compiling() and self._writes_buffers.get(self._unit.training, True):
            return self._uncompiled(call, values)
        return checkpoint(call.run, *values, use_reentrant=False)

    @never_compiled
    def _uncompiled(self, call: "_Call", values: tuple[Any, ...]) -> Any:
        output = checkpoint(call.run, *values, use_reentrant=False)
        if self._unit.training not in self._writes_buffers and call.before is not None:
            self._writes_buffers[self._unit.training] = call.before.has_changed()
        return output


@never_compiled
def _offloading(call: "_Call", values: tuple[Any, ...]) -> Any:
    inputs = OffloadedInputs(values)

    def run(*kept: Any) -> Any:
        return call.run(*(inputs.for_first_run(kept) if call.before is None else inputs.for_recomputing(kept)))

    try:
        return checkpoint(run, *inputs.kept, use_reentrant=False)
    finally:
        inputs.end_first_run()


class _Call:
    """One call of a unit, which runs once in forward and once more in each backward."""

    def __init__(self, unit: nn.Module, forward: Callable[..., Any], keywords: list[str]) -> None:
        self._unit, self._forward, self._keywords = unit, forward, keywords
        self.before: StateBeforeTheCall | None = None
        self._writes = 0

    def run(self, *values: Any) -> Any:
        count = len(values) - len(self._keywords)
        args, kwargs = values[:count], dict(zip(self._keywords, values[count:], strict=True))
        if torch.compiler.is_compiling():
            return self._forward(*args, **kwargs)
        if self.before is not None:
            if self._writes != count_writes(self._unit):
                raise UsageError(
                    f"the weights of a checkpointed {type(self._unit).__name__} were stepped or edited between a "
                    "forward and its backward, so that forward cannot run again. Run the backward first."
                )
            with self.before.restored():
                return self._forward(*args, **kwargs)
        self.before, self._writes = StateBeforeTheCall(self._unit), count_writes(self._unit)
        try:
            return self._forward(*args, **kwargs)
        finally:
            self.before.end_first_run()


def _default_to_no_cache(position: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.is_grad_enabled() and len(args) <= position and kwargs.get("use_cache") is None:
        return args, kwargs | {"use_cache": False}
    return None
