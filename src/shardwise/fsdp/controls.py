"""Functions over a sharded model. On a plain model they do nothing, so one script serves both."""

import contextlib
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise import _torch
from shardwise.coordinator.meetings import Coordinator
from shardwise.engine import manual
from shardwise.engine.attach import first_borrowed, to_rest
from shardwise.engine.setup.sharing import refuse_shared_memory
from shardwise.engine.step import hooks
from shardwise.engine.step.runtime import runtime
from shardwise.engine.weights.unit import unit_of, units_in
from shardwise.errors import UsageError
from shardwise.fsdp import pipelining
from shardwise.fsdp.classes import original_class
from shardwise.fsdp.module import FSDPModule

# Modules inside a `gathered` block whose edits will be discarded.
_on_loan: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backwards in this block add up gradients on each rank. The next backward outside it reduces them all."""
    with manual.syncing(units_in(_checked(model)), False):
        yield


@contextlib.contextmanager
def gathered(model: nn.Module, writeback: bool = False) -> Iterator[nn.Module]:
    """Inside the block the model is a plain module with whole weights, in their stored dtype.

    Every rank must enter. Inside, each may do what it likes, or nothing. With `writeback`, edits are kept: for each
    parameter, those of the lowest rank that changed it. Without, they are discarded.
    """
    modules = list(_checked(model).modules())
    if writeback and any(module in _on_loan for module in modules):
        raise UsageError("gathered(writeback=True) lies inside a gathered block that would discard its edits")
    units = units_in(model)
    classes = {module: type(module) for unit in units for module in unit.modules}
    _refuse_part_of_a_unit(model)
    with manual.plain_parameters(units, writeback=writeback):
        for module in classes:
            module.__class__ = original_class(module)
            pipelining.unregister(module)
        _on_loan.update(() if writeback else classes)
        try:
            yield model
        finally:
            _on_loan.difference_update(classes)
            for unit in units:
                for module in unit.modules:
                    module.__class__ = classes[module]
                    pipelining.register(module, unit)


def _refuse_part_of_a_unit(model: nn.Module) -> None:
    if unit_of(model) is None and "_is_fsdp_managed_module" in vars(model) and (name := first_borrowed(model)):
        raise UsageError(f"{name} belongs to a unit around this {type(model).__name__}. Pass that module to gathered.")


def check_unshared(model: nn.Module, device: torch.device) -> None:
    """Raise if sharding the model would part a trainable weight from a tensor that shares its memory."""
    refuse_shared_memory([model], set(), runtime.registry, device)


def mark_replaced(old: torch.Tensor, sharded: torch.Tensor) -> None:
    """Record that `sharded` took the place of `old`, so that an optimizer which still holds `old` is refused."""
    if (param := runtime.registry.param_holding(sharded)) is not None and old is not sharded:
        runtime.registry.note_original(old, param)


def reshard_all(model: nn.Module) -> None:
    """Put every parameter at rest. It does not communicate."""
    for unit in units_in(_checked(model)):
        to_rest(unit)


def is_offloaded_to_files(model: nn.Module) -> bool:
    return any(unit.settings.folder is not None for unit in units_in(model))


def coordinators_of(model: nn.Module) -> list[Coordinator]:
    """One for each set of data-parallel ranks that the model has."""
    return list(dict.fromkeys(group.coordinator for unit in units_in(_checked(model)) for group in unit.own))


def meet_ranks_of(model: nn.Module, what: str, value: Any = None) -> list[Any]:
    """Meet the model's data-parallel ranks, and return each one's JSON value. All raise unless all are doing `what`."""
    runtime.end_leftovers()
    answers = [list(each.by_rank(each.meet(what, value)).values()) for each in coordinators_of(model)]
    return max(answers, key=len, default=[value])


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat a method of a sharded module as a forward: gather before it, and release after it."""
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ValueError(f"method_name is {method_name!r}, but {type(module).__name__} has no such method")
    bound = getattr(module, method_name)
    # The plain function, so that a deep copy of the module calls its own method.
    is_own = getattr(bound, "__self__", None) is module

    @functools.wraps(bound)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        target = types.MethodType(function, self) if is_own else function
        unit = unit_of(self)
        if unit is None:
            return target(*args, **kwargs)
        args, kwargs = _begin(unit, self, args, kwargs, f"{method_name}()")
        call = runtime.calls[-1]
        try:
            output = target(*args, **kwargs)
        except BaseException as error:
            runtime.fail_forward(call, error)
            raise
        return _end(call, output)

    function = bound.__func__ if is_own else bound
    setattr(module, method_name, types.MethodType(method, module))


_begin, _end = _torch.never_compiled(hooks.pre_forward), _torch.never_compiled(hooks.post_forward)


def share_comm_ctx(modules: list[Any]) -> None:
    """Only checks its argument: all models on the same ranks share streams and buffers already."""
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(f"modules must all be sharded, but one is a plain {type(module).__name__}")


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return model


def count_writes(module: nn.Module) -> int:
    """A number that moves whenever a sharded weight of the module is stepped or edited."""
    unit = unit_of(module)
    return 0 if unit is None else sum([bucket.edits.writes for group in unit.tree for bucket in group.buckets])
