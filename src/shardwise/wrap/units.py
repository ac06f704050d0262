"""Choose which modules become units.

A unit's weights are whole only while it, or a module in it, is being called. So the automatic choice leaves with its
parent any module that is never called, or whose weight someone else is likely to read.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from types import CodeType

from torch import nn

from shardwise.checkpoint.exports.hub_format import is_instance

Units = Collection[type[nn.Module]] | Callable[[nn.Module], bool] | None

DEFAULT_MIN_PARAMS = 1_000_000

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_HEAD_WORDS = ("head", "classifier", "output", "score", "unembed")


def check_unit_choice(units: object, min_params: object) -> None:
    classes = _as_classes(units)
    if classes is not None:
        valid = all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in classes)
    else:
        valid = units is None or (callable(units) and not isinstance(units, nn.Module))
    if not valid:
        raise TypeError(f"units must be a list of module classes, or a function of a module, not {units!r:.100}")
    if min_params is not None and (isinstance(min_params, bool) or not isinstance(min_params, int | float)):
        raise TypeError(f"min_params must be a number of parameters, not {min_params!r}")
    if min_params is not None and not min_params >= 0:
        raise ValueError(f"min_params must not be negative, and is {min_params}")


def choose_units(model: nn.Module, units: Units = None, min_params: int | None = None) -> dict[str, nn.Module]:
    """The units below the root, by name, children before their parents. The root takes what is left."""
    if units is None:
        chosen = _Automatic(model, DEFAULT_MIN_PARAMS if min_params is None else min_params).units
    else:
        chosen = _matching(model, units)
    names = {module: name for name, module in model.named_modules()}
    return {
        names[module]: module
        for module in children_first(model)
        if module in chosen and module is not model and _size(module) >= max(min_params or 0, 1)
    }


def children_first(model: nn.Module) -> list[nn.Module]:
    """Each module once, in the order of `Module.apply`."""

    def walk(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from walk(child)
        yield module

    return list(dict.fromkeys(walk(model)))


def _as_classes(units: object) -> tuple[type, ...] | None:
    if isinstance(units, type):
        return (units,)
    return tuple(units) if isinstance(units, list | tuple | set | frozenset) else None


def _matching(model: nn.Module, units: Units) -> set[nn.Module]:
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    candidates = [module for module in model.modules() if _has_forward(module) and module not in uncalled]
    classes = _as_classes(units)
    if classes is None:
        assert callable(units)
        return {module for module in candidates if module is not model and units(module)}
    for cls in classes:
        if not any(isinstance(module, cls) for module in candidates):
            raise ValueError(f"units names {cls.__name__}, but the model calls no module of that class")
    return {module for module in candidates if isinstance(module, classes)}


class _Automatic:
    """Repeated blocks first; then, outside them, whatever is large."""

    def __init__(self, model: nn.Module, min_params: int) -> None:
        self._min_params, self._total = min_params, _size(model)
        self._pinned = _read_from_outside(model)
        self.units = set(self._blocks(model))
        self._add_large(model)

    def _blocks(self, parent: nn.Module) -> list[nn.Module]:
        if _is_one_layer(parent):
            return []
        children = [child for child in parent.children() if _size(child)]
        kinds = Counter(map(type, children))
        found = []
        for child in children:
            inner, repeated = self._blocks(child), kinds[type(child)] > 1
            if not _has_forward(child) or child in self._pinned:
                is_block = False
            elif _is_one_layer(child):
                is_matrix = any(parameter.ndim > 1 for parameter in child.parameters())
                is_block = repeated and is_matrix and isinstance(parent, nn.ModuleList | nn.Sequential)
            elif isinstance(parent, _LISTS):
                is_block = (repeated or isinstance(parent, nn.ModuleList)) and not self._is_stage(child, inner)
            else:
                is_block = repeated and all(map(_is_one_layer, inner))
            found += [child] if is_block else inner
        return found

    def _is_stage(self, module: nn.Module, inner: list[nn.Module]) -> bool:
        """Whether a list's member is too much of the model to gather at once, and has blocks of its own."""
        is_large = _size(module) > max(self._total // 4, self._min_params)
        return is_large and len(inner) > 1 and not any(map(_is_one_layer, inner))

    def _add_large(self, module: nn.Module) -> tuple[int, bool]:
        """Return how many parameters in `module` are in no unit, and whether some of those must stay with the root."""
        if module in self.units:
            return 0, False
        if _is_one_layer(module):
            size, pinned = _size(module), module in self._pinned
        else:
            below = [self._add_large(child) for child in module.children()]
            size = sum(p.numel() for p in module.parameters(recurse=False)) + sum(size for size, _ in below)
            pinned = module in self._pinned or any(pinned for _, pinned in below)
        if size >= max(self._min_params, 1) and _has_forward(module) and not pinned:
            self.units.add(module)
            return 0, False
        return size, pinned


def _read_from_outside(model: nn.Module) -> set[nn.Module]:
    """Layers whose weights are commonly used without calling them."""
    users = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    read_by_name = {name for cls in set(map(type, model.modules())) for name in _names_used_beside_weight(cls)}
    pinned = set()
    for name, module in model.named_modules():
        if _is_one_layer(module) and _size(module):
            attribute = next((part for part in reversed(name.split(".")) if not part.isdigit()), "")
            if (
                any(isinstance(inner, nn.Embedding | nn.EmbeddingBag) for inner in module.modules())
                or any(users[id(parameter)] > 1 for parameter in module.parameters())
                or any(word in attribute for word in _HEAD_WORDS)
                or attribute in read_by_name
            ):
                pinned.add(module)
    # Whatever its name, the last layer is the head, unless it is one in a row that is called in turn.
    last = [child for child in model.children() if _size(child)][-1:]
    if not isinstance(model, nn.Sequential):
        pinned.update(child for child in last if isinstance(child, nn.Linear))
    return pinned


def _names_used_beside_weight(cls: type) -> Iterator[str]:
    """Attribute names in those of a class's methods that mention `.weight`, as `self.proj.weight` does."""
    for base in (base for base in cls.__mro__ if not base.__module__.startswith(("torch.", "builtins"))):
        for name, method in vars(base).items():
            if inspect.isfunction(method) and "init" not in name and "reset" not in name:
                names = set(_names_in(getattr(inspect.unwrap(method), "__code__", method.__code__)))
                if "weight" in names:
                    yield from names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_one_layer(module: nn.Module) -> bool:
    """Whether the module is best not taken apart: it has no children with weights, or uses theirs directly."""
    return (
        not any(_size(child) for child in module.children())
        or isinstance(module, nn.MultiheadAttention)
        or nn.utils.parametrize.is_parametrized(module)
        or is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
        or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")
    )


def _has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
