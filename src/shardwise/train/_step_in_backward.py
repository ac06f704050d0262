"""Step the optimizer for each unit as soon as its gradients have arrived, and free them."""

import functools

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise.fsdp import FSDPModule, ReplicateModule, reshard_all


class StepInBackward:
    """Build it before a step's last forward, while parameters are at rest; enter it around the backward.

    Units whose gradients do not all arrive keep them, for an ordinary step.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        reshard_all(model)
        self._group_of = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        self._optimizer = optimizer
        self._units = [
            [parameter for parameter in unit if parameter.requires_grad and parameter in self._group_of]
            for unit in _parameters_by_unit(model)
        ]
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> None:
        for unit in self._units:
            arrive = functools.partial(self._arrive, unit, set())
            self._hooks += [parameter.register_post_accumulate_grad_hook(arrive) for parameter in unit]

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, unit: list[nn.Parameter], arrived: set[nn.Parameter], parameter: nn.Parameter) -> None:
        arrived.add(parameter)
        if len(arrived) < len(unit):
            return
        # One optimizer serves all units, so that schedules and checkpoints are those of an ordinary run.
        groups = self._optimizer.param_groups
        self._optimizer.param_groups = [
            {**group, "params": [member for member in unit if self._group_of[member] is group]} for group in groups
        ]
        try:
            self._optimizer.step()
        finally:
            self._optimizer.param_groups = groups
        for stepped in unit:
            stepped.grad = None


def _parameters_by_unit(model: nn.Module) -> list[list[nn.Parameter]]:
    units: list[list[nn.Parameter]] = [[]]
    seen: set[int] = set()

    def visit(module: nn.Module, unit: list[nn.Parameter]) -> None:
        if isinstance(module, FSDPModule | ReplicateModule):
            units.append(unit := [])
        for parameter in module._parameters.values():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                unit.append(parameter)
        for child in module.children():
            visit(child, unit)

    visit(model, units[0])
    return units
