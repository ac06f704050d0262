"""Make a unit of some modules. Nothing is changed until everything has been checked and copied."""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from shardwise import _torch
from shardwise.coordinator.meetings import Coordinator
from shardwise.coordinator.registry import coordinator_of
from shardwise.engine import manual
from shardwise.engine.attach import attach, enrol
from shardwise.engine.mesh.config import Options, Settings
from shardwise.engine.mesh.meshes import DataMesh
from shardwise.engine.setup.scan import name_all, scan_modules
from shardwise.engine.setup.sharing import refuse_shared_memory
from shardwise.engine.step import hooks
from shardwise.engine.step.optimizers import StepWatcher
from shardwise.engine.step.runtime import runtime
from shardwise.engine.tensors.parameters import check_grad_dtype, saved_as_itself
from shardwise.engine.weights.group import GradientHooks, ParamGroup
from shardwise.engine.weights.param import Param, Site
from shardwise.engine.weights.subclasses import SubclassParam, needs_gather_hooks
from shardwise.engine.weights.unit import Unit, walk
from shardwise.errors import UsageError

# For a parameter and its name: the dimension to shard along (None to replicate), and the mesh.
Placer = Callable[[str, nn.Parameter], tuple[int | None, DataMesh]]


def make_unit(
    modules: Sequence[nn.Module], place: Placer, ignored: Collection[Tensor], settings: Settings, options: Options
) -> Unit:
    registry, ignored_ids = runtime.registry, set(map(id, ignored))
    own = [(prefix, module) for prefix, module, is_foreign in walk(modules) if not is_foreign]
    refuse_shared_memory(modules, ignored_ids, registry, settings.device)
    ignored_sites: list[Site] = []
    made: dict[int, tuple[nn.Parameter, Param]] = {}
    for prefix, module in own:
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) in ignored_ids:
                ignored_sites.append((module._parameters, name))
            elif parameter is not None and id(parameter) not in made and registry.param_holding(parameter) is None:
                if isinstance(module, torch.jit.ScriptModule):
                    raise TypeError(f"{prefix}{name} lies in a TorchScript module. Shard the module that was scripted.")
                made[id(parameter)] = parameter, _make_param(prefix + name, parameter, place, settings)
    by_mesh: dict[DataMesh, list[Param]] = {}
    for _, param in made.values():
        by_mesh.setdefault(param.mesh, []).append(param)
    gradient_hooks = GradientHooks(hooks.on_first_gradient, hooks.expect_gradient, manual.reduce_for_reading)
    groups = [
        ParamGroup(params, mesh, _coordinator_for(mesh, settings.schedule), settings, options, gradient_hooks)
        for mesh, params in by_mesh.items()
    ]

    for parameter, param in made.values():
        registry.note_original(parameter, param)
        if parameter.requires_grad:
            parameter.register_hook(unserializable_hook(functools.partial(_refuse_gradient, weakref.ref(param))))
    for _, module in own:
        _move_buffers(module, settings)
    unit = Unit(modules, groups, ignored_sites, settings, options, enrol)
    attach(unit)
    scan_modules(unit, registry)
    name_all(unit, registry)
    _install_global_hooks()
    return unit


def _refuse_gradient(link: "weakref.ref[Param]", _: Tensor) -> None:
    """A hook on a parameter that has been replaced by its shard."""
    if (param := link()) is not None:
        raise UsageError(
            f"the loss uses {param.name} from before it was sharded, which is no longer the weight that is trained. "
            "Read the weight from its module each time, and not from a list or a closure. If it is tied, shard every "
            "module that has it."
        )


@functools.cache
def _install_global_hooks() -> None:
    watcher = StepWatcher()
    register_optimizer_step_pre_hook(watcher.before_step)
    register_optimizer_step_post_hook(watcher.after_step)
    register_module_parameter_registration_hook(_on_registration)
    register_module_module_registration_hook(_on_registration)
    _torch.map_saved_tensors(saved_as_itself)


@_torch.never_traced
def _on_registration(module: nn.Module, *_: Any) -> None:
    # Not for any module: slicing a ModuleList makes a new one, and many models do that in every forward.
    if "_is_fsdp_managed_module" in vars(module):
        runtime.registry.outdate_scans()


def _make_param(name: str, parameter: nn.Parameter, place: Placer, settings: Settings) -> Param:
    _check_shardable(name, parameter)
    dim, mesh = place(name, parameter)
    if not needs_gather_hooks(parameter):
        return Param(name, parameter, dim, mesh, settings)
    # The hooks know one axis only, so the replicas do not cut such a weight.
    mesh = dataclasses.replace(mesh, shard_optimizer=False) if mesh.shard_optimizer else mesh
    return SubclassParam(name, parameter, dim if mesh.shards else None, mesh, settings)


def _check_shardable(name: str, parameter: Tensor) -> None:
    local = parameter._local_tensor if isinstance(parameter, DTensor) else parameter
    if isinstance(parameter, nn.parameter.UninitializedParameter):
        raise ValueError(f"{name} is lazy and has no shape yet. Run one forward before sharding.")
    if local.is_sparse or local.is_sparse_csr or local.is_quantized or local.is_nested:
        raise TypeError(f"{name} is not a dense tensor, so it cannot be sharded. List it in ignored_params.")
    check_grad_dtype(name, parameter)


def _coordinator_for(mesh: DataMesh, schedule: str) -> Coordinator:
    coordinator = coordinator_of(rank for row in mesh.grid for rank in row)

    def conflicts() -> bool:
        others = (unit for unit in runtime.registry.units() if unit.settings.schedule != schedule)
        return any(group.coordinator is coordinator for unit in others for group in unit.own)

    if conflicts():
        gc.collect()
    if conflicts():
        raise ValueError(f"schedule={schedule!r} conflicts with another unit on these ranks. Give all the same one.")
    return coordinator


def _move_buffers(module: nn.Module, settings: Settings) -> None:
    for buffer in module.buffers(recurse=False):
        if not buffer.is_meta and not isinstance(buffer, DTensor) and buffer.device != settings.device:
            buffer.data = buffer.to(settings.device)
