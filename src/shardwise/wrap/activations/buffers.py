"""Let a recomputation see the buffers, modes and flags that the first run saw, and leave no trace in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch import no_torch_function
from shardwise._torch.copies import cheap_copy

_SCALARS = frozenset({bool, int, float, str, type(None)})

Buffers = dict[nn.Module, dict[str, Tensor | None]]
# For each module: whether it trains, and whether each of its parameters requires a gradient.
Flags = list[tuple[bool, dict[str, bool]]]


class StateBeforeTheCall:
    """A unit's buffers as one call found them, and which of its modules trained and of its parameters were frozen.

    If the unit has buffers, its modules' scalar attributes are kept too. Code often notes in one what a buffer holds,
    such as the length of a cached table, and the two must agree.
    """

    def __init__(self, unit: nn.Module) -> None:
        self._modules = _modules_in(unit)
        self._buffers = _copied({module: module._buffers for module in self._modules if module._buffers}, _copy)
        self._attributes = {module: vars(module).copy() for module in self._modules}
        self._flags = _flags_in(self._modules)

    def end_first_run(self) -> None:
        """Let go of all attributes but the scalars, since one may hold the graph of the step before."""
        has_buffers = self._buffers or any(module._buffers for module in self._modules)
        self._attributes = {module: _scalars(each) for module, each in self._attributes.items()} if has_buffers else {}

    def has_changed(self) -> bool:
        """Whether a buffer has other values by now. It waits for the device."""
        for module in self._modules:
            before = self._buffers.get(module, {})
            if before.keys() != module._buffers.keys() or not all(
                map(_equal, before.values(), module._buffers.values())
            ):
                return True
        return False

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The block works on copies, since a retained graph may be recomputed once more."""
        buffers = _copied(self._buffers, _writable_copy)
        present = {module: (dict(module._buffers), _simple_values(vars(module))) for module in self._attributes}
        flags = _flags_in(self._modules)
        try:
            if flags != self._flags:
                _set_flags(self._modules, self._flags)
            for module, scalars in self._attributes.items():
                _replace(module._buffers, list(module._buffers), buffers.get(module, {}))
                _replace(vars(module), list(_scalars(vars(module))), scalars)
            yield
        finally:
            for module, (own, attributes) in present.items():
                _replace(module._buffers, list(module._buffers), own)
                _replace(vars(module), list(_simple_values(vars(module))), attributes)
            if flags != self._flags:
                _set_flags(self._modules, flags)


def _flags_in(modules: list[nn.Module]) -> Flags:
    """Torch's checkpointing fails, or computes something else, if these change between a forward and its backward."""
    with no_torch_function():
        return [
            (
                module.training,
                {name: each.requires_grad for name, each in module._parameters.items() if each is not None},
            )
            for module in modules
        ]


def _set_flags(modules: list[nn.Module], flags: Flags) -> None:
    for module, (is_training, trainable) in zip(modules, flags, strict=True):
        module.training = is_training
        for name, parameter in module._parameters.items():
            if parameter is not None and trainable.get(name, parameter.requires_grad) != parameter.requires_grad:
                parameter.requires_grad_(trainable[name])


def _modules_in(unit: nn.Module) -> list[nn.Module]:
    """`unit.modules()`, which is several times as slow since it builds their names."""
    modules, seen = [unit], {unit, None}
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def _copied(buffers: Buffers, copy: Callable[[Tensor], Tensor]) -> Buffers:
    """A buffer that several modules hold is still one tensor."""
    distinct = {id(each): each for own in buffers.values() for each in own.values() if each is not None}
    copies = {key: copy(each) for key, each in distinct.items()}
    return {module: {name: copies.get(id(each)) for name, each in own.items()} for module, own in buffers.items()}


def _equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.layout == other.layout == torch.strided and one.device == other.device and torch.equal(one, other)


def _copy(buffer: Tensor) -> Tensor:
    return cheap_copy(buffer).requires_grad_(buffer.requires_grad)


def _writable_copy(buffer: Tensor) -> Tensor:
    return buffer.clone() if buffer.requires_grad else cheap_copy(buffer)


def _scalars(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if type(value) in _SCALARS}


def _simple_values(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in attributes.items() if type(each) in _SCALARS or type(each) in (Tensor, tuple)}


def _replace(table: dict[str, Any], old_names: list[str], new: dict[str, Any]) -> None:
    for name in old_names:
        if name not in new:
            del table[name]
    table.update(new)
