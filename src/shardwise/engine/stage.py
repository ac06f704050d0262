"""Swap a bundle's parameters in their modules: the gathered twins while it is in use, and else the shards.

While the shards are in place, each submodule has a guard: a hook that gathers the unit if the submodule is called
from outside it. In use, the guards are off, so that they cost nothing.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from shardwise.engine.slot import Slot


class Stage:
    def __init__(self) -> None:
        self.is_shown = False
        self._sites: list[tuple[dict[str, Any], str, Slot]] = []
        self._guards: list[tuple[Any, Any, Any]] = []
        self._guards_in: dict[int, list[tuple[Any, Any, Any]]] = {}
        self._recurrent: list[weakref.ref[nn.RNNBase]] = []

    def cast(self, slots: Sequence[Slot]) -> None:
        self._sites = [(parameters, name, slot) for slot in slots for parameters, name in slot.sites]

    def guard(self, unit: int, modules: Sequence[nn.Module], key: Any, hook: Any) -> None:
        """Replace the guards in one unit. A tied weight has some in each unit that uses it."""
        self.unguard(unit)
        self._guards_in[unit] = [(module._forward_pre_hooks, key, hook) for module in modules]
        self._guards += self._guards_in[unit]
        for module in modules:
            module._forward_pre_hooks_with_kwargs[key] = True
        if not self.is_shown:
            self._post_guards()

    def unguard(self, unit: int) -> None:
        for hooks, key, _ in self._guards_in.pop(unit, ()):
            hooks.pop(key, None)
        self._guards = [guard for guards in self._guards_in.values() for guard in guards]

    def follow(self, modules: Sequence[nn.Module]) -> None:
        """Recurrent layers keep a list of their weights, and on CUDA would move them into a buffer of their own."""
        recurrent = [module for module in modules if isinstance(module, nn.RNNBase)]
        for module in recurrent:
            module.flatten_parameters = _leave_in_place  # type: ignore[method-assign]
        self._recurrent = list(map(weakref.ref, recurrent))
        self.relist()

    def is_intact(self) -> bool:
        """Whether every module still holds what was put there."""
        if self.is_shown:
            return all(parameters.get(name) is slot.gathered for parameters, name, slot in self._sites)
        return all(parameters.get(name) is slot.sharded for parameters, name, slot in self._sites)

    def show(self) -> None:
        if self.is_shown:
            return
        self.is_shown = True
        for parameters, name, slot in self._sites:
            parameters[name] = slot.gathered
        for hooks, key, _ in self._guards:
            hooks.pop(key, None)
        if self._recurrent:
            self.relist()

    def hide(self) -> None:
        if not self.is_shown:
            return
        self.is_shown = False
        for parameters, name, slot in self._sites:
            # What the user has put there meanwhile stays, and the next pass adopts it or objects.
            if parameters.get(name) is slot.gathered:
                parameters[name] = slot.sharded
        self._post_guards()
        if self._recurrent:
            self.relist()

    def _post_guards(self) -> None:
        for hooks, key, hook in self._guards:
            hooks[key] = hook
            if len(hooks) > 1:
                hooks.move_to_end(key, last=False)

    def relist(self) -> None:
        for link in self._recurrent:
            if (module := link()) is not None:
                module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
                module._flat_weight_refs = [None] * len(module._flat_weights)


def _leave_in_place() -> None:
    return None
