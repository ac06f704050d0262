"""Let a recomputation see the state that the first run saw, and leave no trace in it."""

import pickle
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch import no_torch_function
from shardwise._torch.copies import cheap_copy

# Parameters, buffers, submodules and hooks.
_TABLES = frozenset(vars(nn.Module())) - {"training"}
# A larger attribute is most likely a table or a mask, and a copy for each call would take much memory.
_COPIED_BYTES = 2**20
_CONTAINERS = frozenset({list, dict, set, OrderedDict})
# Stands for an attribute that a recomputation finds as it is by then.
_NOT_KEPT = object()

# For each module: its buffers, and its other attributes.
State = list[tuple[dict[str, Any], dict[str, Any]]]
# For each module: whether each of its parameters requires a gradient.
Flags = list[dict[str, bool]]


class StateBeforeTheCall:
    """A unit's buffers, attributes and frozen parameters as one call found them, and the random state it drew from.

    Buffers, generators and small tensors are copied. Any other object is only bound to its name again. torch's
    checkpointing itself restores torch's random state.
    """

    def __init__(self, unit: nn.Module) -> None:
        self._modules = _modules_in(unit)
        self._state, self._flags = _copied(_state_of(self._modules), _copy), _flags_in(self._modules)
        self._random: tuple[Any, Any] | None = _random_state()
        self._entries, self._restores_attributes = _count_entries(self._modules), True

    def end_first_run(self) -> None:
        # A result that the run has replaced, such as a side loss, would keep the graph of the step before alive.
        for module, (_, attributes) in zip(self._modules, self._state, strict=True):
            replaced = [name for name, each in attributes.items() if vars(module).get(name) is not each]
            attributes.update({name: _NOT_KEPT for name in replaced if _holds_a_graph(attributes[name])})
        # An attribute may note that a hook or a list's entry was added. Without the note it would be added again. But
        # one may also note what a buffer holds, such as the length of a cached table, and those two must agree.
        if self._entries != _count_entries(self._modules):
            self._restores_attributes = any(module._buffers for module in self._modules)
        # A random state that this call has not drawn from is left alone, since a loader's thread may be using it.
        if self._random is not None and _are_equal(self._random, _random_state()):
            self._random = None

    def has_changed(self) -> bool:
        """Whether a buffer has other values by now. It waits for the device."""
        return any(
            before.keys() != module._buffers.keys() or not all(map(_equal, before.values(), module._buffers.values()))
            for module, (before, _) in zip(self._modules, self._state, strict=True)
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The block works on copies, since a retained graph may be recomputed once more."""
        state, flags = _state_of(self._modules), _flags_in(self._modules)
        random_state = self._random and _random_state()
        try:
            if flags != self._flags:
                _set_flags(self._modules, self._flags)
            _set_state(self._modules, _copied(self._wanted(state), _writable_copy), state)
            _set_random_state(self._random)
            yield
        finally:
            _set_random_state(random_state)
            _set_state(self._modules, state, _state_of(self._modules))
            if flags != self._flags:
                _set_flags(self._modules, flags)

    def _wanted(self, present: State) -> State:
        if self._restores_attributes:
            return self._state
        return [
            (buffers, dict.fromkeys(now, _NOT_KEPT) | {"training": before["training"]})
            for (buffers, before), (_, now) in zip(self._state, present, strict=True)
        ]


def _count_entries(modules: list[nn.Module]) -> int:
    """In the modules' lists and dictionaries, which include their hooks, and among their parameters' hooks."""
    containers = [each for module in modules for each in vars(module).values() if type(each) in _CONTAINERS]
    with no_torch_function():
        hooks = [each._backward_hooks for module in modules for each in module._parameters.values() if each is not None]
    return sum(map(len, filter(None, containers + hooks)))


def _modules_in(unit: nn.Module) -> list[nn.Module]:
    """`unit.modules()`, which is several times as slow since it builds their names."""
    modules, seen = [unit], {unit, None}
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def _state_of(modules: list[nn.Module]) -> State:
    return [(dict(module._buffers), _attributes_of(module)) for module in modules]


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    """The engine exchanges weights in the meantime, also in a recurrent layer's list of them, and must release them."""
    table = vars(module)
    return {name: _NOT_KEPT if _holds_a_weight(table[name]) else table[name] for name in table.keys() - _TABLES}


def _set_state(modules: list[nn.Module], state: State, present: State) -> None:
    for module, wanted, now in zip(modules, state, present, strict=True):
        for table, new, old in zip((module._buffers, vars(module)), wanted, now, strict=True):
            for name in old.keys() - new.keys():
                if old[name] is not _NOT_KEPT:
                    del table[name]
            for name, each in new.items():
                if each is not _NOT_KEPT:
                    table[name] = each


def _first_of(value: Any) -> Any:
    """A container may be long, and is judged by its first element."""
    if type(value) in (list, tuple, dict):
        return next(iter(value.values() if type(value) is dict else value), None)
    return value


def _holds_a_weight(value: Any) -> bool:
    """Weights and their views are of subclasses."""
    return (kind := type(_first_of(value))) is not Tensor and issubclass(kind, Tensor)


def _holds_a_graph(value: Any) -> bool:
    return type(first := _first_of(value)) is Tensor and first.grad_fn is not None


def _is_copied(attribute: Any) -> bool:
    if type(attribute) is Tensor:
        return attribute.grad_fn is None and attribute.numel() * attribute.itemsize <= _COPIED_BYTES
    return type(attribute) is torch.Generator


def _copied(state: State, copy: Callable[[Tensor], Tensor]) -> State:
    """What several modules hold is still one object."""
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = copy(value) if isinstance(value, Tensor) else value.clone_state()
        return copies[id(value)]

    return [
        (
            {name: None if each is None else copied(each) for name, each in buffers.items()},
            {name: copied(each) if _is_copied(each) else each for name, each in attributes.items()},
        )
        for buffers, attributes in state
    ]


def _equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.layout == other.layout == torch.strided and one.device == other.device and torch.equal(one, other)


def _copy(buffer: Tensor) -> Tensor:
    return cheap_copy(buffer).requires_grad_(buffer.requires_grad)


def _writable_copy(buffer: Tensor) -> Tensor:
    return buffer.clone() if buffer.requires_grad else cheap_copy(buffer)


def _flags_in(modules: list[nn.Module]) -> Flags:
    """Torch's checkpointing fails, or computes something else, if these change between a forward and its backward."""
    with no_torch_function():
        return [
            {name: each.requires_grad for name, each in module._parameters.items() if each is not None}
            for module in modules
        ]


def _set_flags(modules: list[nn.Module], flags: Flags) -> None:
    for module, trainable in zip(modules, flags, strict=True):
        for name, parameter in module._parameters.items():
            if parameter is not None and trainable.get(name, parameter.requires_grad) != parameter.requires_grad:
                parameter.requires_grad_(trainable[name])


def _random_state() -> tuple[Any, Any]:
    """Python's and NumPy's."""
    return random.getstate(), np.random.get_state()


def _are_equal(one: tuple[Any, Any], other: tuple[Any, Any]) -> bool:
    return bool(one[0] == other[0]) and pickle.dumps(one[1]) == pickle.dumps(other[1])


def _set_random_state(state: tuple[Any, Any] | None) -> None:
    if state is not None:
        random.setstate(state[0])
        np.random.set_state(state[1])
