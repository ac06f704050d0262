"""A unit: the modules and parameters that were given to one `fully_shard` or `replicate` call."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from shardwise.engine.bundle import Bundle
from shardwise.engine.crew import Crew
from shardwise.engine.graph import Directions
from shardwise.engine.settings import Options, Settings
from shardwise.engine.slot import Site

_ATTRIBUTE = "_shardwise_unit"

all_units: "weakref.WeakSet[Unit]" = weakref.WeakSet()


class Unit:
    made = 0

    def __init__(
        self,
        modules: Sequence[nn.Module],
        bundles: list[Bundle],
        ignored: list[Site],
        settings: Settings,
        options: Options,
    ) -> None:
        Unit.made += 1
        self.serial = Unit.made
        self.name = ", ".join(type(module).__name__ for module in modules)
        # Weak, so that a model is freed as soon as its last user lets go, with no wait for the garbage collector.
        self._modules = list(map(weakref.ref, modules))
        self.own = bundles
        self.ignored = ignored
        self.settings = settings
        self.options = options
        self.outer: Callable[[], Unit | None] = lambda: None
        # What the last survey of the modules found: see `survey`.
        self.surveyed = -1
        self.bundles = bundles
        self.inner: dict[Unit, None] = {}
        self.by_crew: dict[Crew, list[Bundle]] = {}
        # Whether it was the root of a forward since its weights were last shown to a pipeline, or reduced for one.
        self.has_run = False
        # The members of a list that have not run yet in this round.
        self.members_ahead: set[int] = set()
        # By a module's id: the way from its outputs to where the graph had saved weights, when it was last searched.
        self.to_saved_weights: dict[int, Directions] = {}
        all_units.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        twin = memo[id(self)] = Unit([], [], [], self.settings, copy.deepcopy(self.options, memo))
        twin._modules = [weakref.ref(copy.deepcopy(module, memo)) for module in self.modules]
        twin.own = twin.bundles = copy.deepcopy(self.own, memo)
        twin.ignored = copy.deepcopy(self.ignored, memo)
        twin.name = self.name
        return twin

    @property
    def modules(self) -> list[nn.Module]:
        return [module for link in self._modules if (module := link()) is not None]

    @property
    def is_list(self) -> bool:
        return len(self._modules) > 1

    @property
    def reshards(self) -> bool:
        wish = self.options.reshard_after_forward
        return self.outer() is not None if wish is None else wish

    def outermost(self) -> "Unit":
        outer = self.outer()
        return self if outer is None else outer.outermost()

    def tree(self) -> list[Bundle]:
        """The bundles of this unit and of all inside it."""
        return [bundle for bundles in self.by_crew.values() for bundle in bundles]

    def mark(self, present: bool) -> None:
        for module in self.modules:
            if present:
                vars(module)[_ATTRIBUTE] = self
            else:
                del vars(module)[_ATTRIBUTE]


def unit_of(module: nn.Module) -> Unit | None:
    return vars(module).get(_ATTRIBUTE)


def units_in(module: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(unit for each in module.modules() if (unit := unit_of(each)) is not None))


def walk(members: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module, bool]]:
    """The members and what lies below them, down to other units: (dotted prefix, module, is another unit's)."""
    seen: set[nn.Module] = set()
    stack = [("", member) for member in reversed(members)]
    while stack:
        prefix, module = stack.pop()
        if module in seen:
            continue
        seen.add(module)
        is_foreign = unit_of(module) is not None and not any(module is member for member in members)
        yield prefix, module, is_foreign
        if not is_foreign:
            stack += reversed([(f"{prefix}{name}.", child) for name, child in module.named_children()])
