"""`shard`: from a plain model, wherever its weights are, to a sharded one."""

import operator
import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shardwise._torch import is_wrapper_subclass
from shardwise.checkpoint.state.boxes import local
from shardwise.checkpoint.state.names import listed, unwrap
from shardwise.checkpoint.state.subclasses import Quantised, with_inner_tensors
from shardwise.checkpoint.together import digest, join_opinions, meet_all, together
from shardwise.errors import DivergenceError
from shardwise.fsdp import MixedPrecisionPolicy, allocate_in, check_grad_dtype, check_unshared, set_spare_memory
from shardwise.world import init
from shardwise.wrap import precision
from shardwise.wrap.activations import recompute
from shardwise.wrap.initialise import initialise, refuse_meta_attributes
from shardwise.wrap.options import Options, device_of
from shardwise.wrap.units import Units, choose_units
from shardwise.wrap.weights import Pieces, Sources, Weight, collect, fill_buffer, fill_shard, prepare_parameter

Model = TypeVar("Model", bound=nn.Module)

_WHAT = "shard()"
_MARK = "_was_sharded_whole"


def shard(
    model: Model,
    *,
    strategy: str = "full_shard",
    shard_size: int | None = None,
    mesh: DeviceMesh | None = None,
    precision: str | MixedPrecisionPolicy | None = None,
    units: Units = None,
    min_params: int | None = None,
    checkpoint_activations: bool = False,
    offload: bool | Literal["optimizer"] = False,
    init_fn: Callable[[nn.Module], object] | None = None,
    transport: str = "auto",
    schedule: str = "agreed",
    spare_memory: int | str | None = None,
    shard_optimizer: bool = False,
    sharded_init: bool = False,
    offload_dir: str | os.PathLike[str] | None = None,
    offload_activations: bool = False,
) -> Model:
    """Shard the model in place and return it. Build the optimizer afterwards.

    Every rank must call this; it starts a process group if there is none. All ranks get rank 0's parameters and
    buffers. What rank 0 has on the meta device is initialised, to the same values at any world size. If this raises,
    it does so on every rank and leaves the model as it was.

    Args:
        strategy: "full_shard" releases a unit's whole weights after its forward; "shard_grad_op" keeps them until
            backward; "no_shard" replicates; "hybrid_shard" shards within groups and replicates across them.
        shard_size: Ranks per group, for "hybrid_shard". Default: the ranks of one host.
        mesh: A 1-D mesh, or a 2-D one of (replicate, shard). Default: all ranks.
        precision: "bf16" computes in bf16, and keeps trainable weights and their gradients in fp32. A
            MixedPrecisionPolicy is passed to every unit, and the weights keep their dtypes.
        units: Module classes, or a function that says whether a module is a unit. Default: repeated blocks, and
            other modules of at least a million parameters.
        min_params: No module smaller than this becomes a unit. It also replaces that million.
        checkpoint_activations: Run each unit's forward again in backward, instead of keeping its activations.
        offload_activations: As `checkpoint_activations`, and the units' inputs wait in pinned host memory until
            backward. On the CPU they stay where they are.
        offload: True keeps shards, gradients and the optimizer's state on the host. With "optimizer" the device also
            keeps its shards in the compute dtype, so that weights go to it once in a step.
        offload_dir: A folder on a local disk. What is offloaded lies in files there. Alone, it implies `offload=True`.
        init_fn: Called on every module that has weights on the meta device, children first, after the modules' own
            initialisers. It sees whole tensors.
        spare_memory: What a rank may hold beyond its strategy's need, so that weights stay gathered and are sent less
            often: bytes, a size such as "8GiB", or "auto".
        shard_optimizer: With "no_shard" or "hybrid_shard", shard the master weights and the optimizer's state over the
            replicas too. The other strategies have no replicas, so it changes nothing there.
        sharded_init: Each rank draws only about its share of the weights that are on the meta device. They are still
            the same at any world size, but no longer those that the seed gives the unsharded model.
        transport, schedule: As for `fully_shard`.
    """
    init()
    with together(_WHAT):
        options = Options(
            *(strategy, shard_size, mesh, precision, units, min_params),
            *(checkpoint_activations, offload, init_fn, transport, schedule),
            *(spare_memory, shard_optimizer, sharded_init, offload_dir, offload_activations),
        )
    shard_with(model, options, Sources())
    return model


def shard_with(model: nn.Module, options: Options, sources: Sources) -> None:
    """`shard`, with checked options, for a model whose meta tensors may have values elsewhere."""
    world = init()
    with together(_WHAT):
        model = _checked(model, options.mesh)
        check_unshared(model, world.device)
        options.ranks_per_shard_group(world)
        units = choose_units(model, options.units, options.min_params)
        weights = collect(model)
    sent = _agree(options, units, weights, sources)
    mesh = options.build_mesh(world)
    with together(_WHAT):
        # Shard a throwaway module first, so that the engine refuses wrong arguments before the model is touched.
        options.make_unit(nn.PReLU(device="meta"), mesh, is_root=True)
        if spare := _spare_subclasses(weights):
            options.make_unit(spare, mesh, is_root=True)
    pieces = Pieces.of(options, mesh)
    if options.folder is not None:
        _check_disk_space(options.folder, weights, options, mesh)
    for index, weight in enumerate(weights):
        if weight.original in sources.readers:
            weight.reader, weight.is_new = sources.readers[weight.original], weight.original in sources.new
        elif index in sent:
            pieces.take_from_first_rank(weight)
    with together(_WHAT):
        if not all(weight.has_values for weight in weights) or (sources.new and options.init_fn):
            initialise(model, weights, pieces, options.init_fn, options.sharded_init)
        for weight in weights:
            if (piece := weight.piece) is not None:
                for dtype in sources.earlier_dtypes.get(weight.original, ()):
                    piece.copy_(piece.to(dtype))
        refuse_meta_attributes(model)
    with together(_WHAT):
        _apply(model, list(units.values()), weights, options, pieces)


def _check_disk_space(folder: str, weights: list[Weight], options: Options, mesh: DeviceMesh) -> None:
    """Reserve room for the weights and their gradients, on all ranks at once, and give it back."""
    shards = 1 if options.strategy == "no_shard" else mesh.size(mesh.ndim - 1)
    nbytes = 0
    for tensor in (weight.original for weight in weights if weight.is_parameter and not weight.is_quantised):
        nbytes += local(tensor).numel() * _dtype_at_rest(tensor, options).itemsize * (1 + tensor.requires_grad)
    with together(_WHAT):
        reserved = allocate_in(folder, nbytes // (mesh.size() if options.shard_optimizer else shards))
    del reserved


def _dtype_at_rest(parameter: Tensor, options: Options) -> torch.dtype:
    return precision.dtype_at_rest(parameter) if options.precision == "bf16" else parameter.dtype


def was_sharded_whole(model: nn.Module) -> bool:
    """Whether `shard` chose the model's units, and not the user with `fully_shard`."""
    return _MARK in vars(unwrap(model))


def _checked(model: nn.Module, mesh: DeviceMesh | None) -> nn.Module:
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise ValueError(f"model is wrapped in {type(model).__name__}, whose place shard() takes. Pass model.module.")
    model = unwrap(model)
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        raise ValueError(f"model is a {type(model).__name__}, which is never called. Shard each of its members.")
    if sharded := [name or "the root" for name, module in model.named_modules() if _is_sharded(module)]:
        raise ValueError(f"model is already sharded, at {listed(sharded, 3)}. Call shard() once, or use fully_shard().")
    if lazy := [name for name, p in (*model.named_parameters(), *model.named_buffers()) if nn.parameter.is_lazy(p)]:
        raise ValueError(f"model has lazy parameters with no shape yet: {listed(lazy)}. Run one forward first.")
    if scripted := [name or "the root" for name, module in model.named_modules() if _is_scripted(module)]:
        raise TypeError(f"model has weights in TorchScript, at {listed(scripted, 3)}. Pass the plain modules.")
    if odd := [name for name, parameter in model.named_parameters() if not _can_be_sharded(parameter)]:
        raise TypeError(
            f"model has parameters that are not ordinary dense tensors, nor subclasses with fsdp_pre_all_gather and "
            f"fsdp_post_all_gather: {listed(odd)}. Use fully_shard(), and list them in ignored_params."
        )
    for name, parameter in model.named_parameters():
        check_grad_dtype(name, parameter)
    if split := [name for name, parameter in model.named_parameters() if _is_split_over(parameter, mesh)]:
        raise ValueError(
            f"mesh includes ranks over which {listed(split, 3)} are already split. "
            'With tensor parallelism, pass the data-parallel axes alone: mesh=mesh["dp"].'
        )
    return model


def _is_sharded(module: nn.Module) -> bool:
    """Also true of a module inside a unit, such as a trunk that this model shares with another.

    A module with no weights may serve any number of models, as some libraries' activations do.
    """
    in_unit = "_is_fsdp_managed_module" in vars(module) and next(module.parameters(), None) is not None
    return in_unit or isinstance(module, FSDPModule)


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None


def _is_split_over(parameter: Tensor, mesh: DeviceMesh | None) -> bool:
    if not isinstance(parameter, DTensor):
        return False
    ranks = range(init().size) if mesh is None else mesh.mesh.flatten().tolist()
    return len(set(parameter.device_mesh.mesh.flatten().tolist()).intersection(ranks)) > 1


def _can_be_sharded(parameter: Tensor) -> bool:
    data = local(parameter, unwrap=False)
    if is_wrapper_subclass(data):
        is_split_and_quantised = isinstance(parameter, DTensor) and is_wrapper_subclass(local(parameter))
        return hasattr(data, "fsdp_pre_all_gather") and not is_split_and_quantised
    hides_its_values = hasattr(data, "fsdp_pre_all_gather") and type(local(parameter)) is not Tensor
    return data.layout == torch.strided and not (hides_its_values or data.is_quantized or data.is_nested)


def _spare_subclasses(weights: list[Weight]) -> nn.Module | None:
    """A module with a meta copy of each kind of tensor subclass among the weights, under the weight's own name.

    The engine refuses one that does not divide among the ranks. It must do so before the model is touched.
    """
    kinds: dict[object, Weight] = {}
    for weight in weights:
        if weight.is_parameter and is_wrapper_subclass(weight.original) and not isinstance(weight.original, DTensor):
            kinds.setdefault(Quantised.of(weight.original).layout(), weight)
    spare = nn.Module()
    for weight in kinds.values():
        owner, (*path, name) = spare, weight.name.split(".")
        for part in path:
            owner = owner._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
        copy = with_inner_tensors(weight.original.detach(), lambda part: torch.empty_like(part, device="meta"))
        owner.register_parameter(name, nn.Parameter(copy, weight.original.requires_grad))
    return spare if kinds else None


def _agree(options: Options, units: dict[str, nn.Module], weights: list[Weight], sources: Sources) -> set[int]:
    """Raise unless the ranks of the mesh have the same model and options. Return which weights its first rank has."""
    facts = options.summary() | {f"unit {name!r}": "a unit" for name in units}
    for weight in weights:
        tensor = weight.original
        facts[repr(weight.name)] = f"{tensor.dtype} {list(tensor.shape)}{'' if tensor.requires_grad else ' (frozen)'}"
        if weight.is_quantised:
            facts[repr(weight.name)] += f", {Quantised.of(tensor).layout()}"
    for name in sources.computed:
        facts[repr(name)] = f"{facts.get(repr(name), 'a weight')}, made or edited by adapt"
    real = sum(1 << index for index, weight in enumerate(weights) if not weight.original.is_meta)
    rank, first = init().rank, 0 if options.mesh is None else int(options.mesh.mesh.flatten()[0])
    report = [[rank, digest(facts), None], f"{real:x}" if rank == first else None]
    reports = meet_all(_WHAT, {str(first): report}, _join_reports)
    for (one, _, other), _ in reports.values():
        if other is not None:
            details = meet_all(_WHAT, {str(rank): facts} if rank in (one, other) else {}, operator.or_)
            raise DivergenceError(_difference(one, details[str(one)], other, details[str(other)]))
    real = int(reports[str(first)][1], 16)
    return {index for index in range(len(weights)) if real >> index & 1}


def _join_reports(lower: dict[str, Any], higher: dict[str, Any]) -> dict[str, Any]:
    """Join two reports. Each maps a mesh's first rank to its ranks' opinions of the model, and that rank's weights."""
    both = {
        first: [join_opinions(opinion, higher[first][0]), real or higher[first][1]]
        for first, (opinion, real) in lower.items()
        if first in higher
    }
    return lower | higher | both


def _difference(rank: int, facts: dict[str, Any], other_rank: int, other_facts: dict[str, Any]) -> str:
    key = next((key for key in (*facts, *other_facts) if facts.get(key) != other_facts.get(key)), None)
    if key is None:
        return (
            f"shard(): ranks {rank} and {other_rank} built their layers in different orders. Do not iterate over a set."
        )
    return (
        f"shard(): ranks disagree about {key}.\n  rank {rank}: {facts.get(key, 'absent')}\n"
        f"  rank {other_rank}: {other_facts.get(key, 'absent')}\n"
        "Every rank must build the same model and pass the same arguments."
    )


def _apply(model: nn.Module, units: list[nn.Module], weights: list[Weight], options: Options, pieces: Pieces) -> None:
    mesh = pieces.mesh
    waiting: dict[nn.Module, list[Weight]] = {}
    for weight in weights:
        if weight.is_parameter:
            for module, _ in weight.places:
                waiting.setdefault(module, []).append(weight)
        else:
            fill_buffer(weight, device_of(mesh))
    if options.checkpoint_activations or options.offload_activations:
        recompute.checkpoint_activations(model, units, options.offload_activations and mesh.device_type != "cpu")
    done: set[Weight] = set()
    for unit in (*units, model):
        # Unit by unit, so that each piece is freed as soon as its shard exists.
        new = [w for w in dict.fromkeys(w for m in unit.modules() for w in waiting.pop(m, ())) if w not in done]
        for weight in new:
            prepare_parameter(weight, _dtype_at_rest(weight.original, options), pieces)
        options.make_unit(unit, mesh, is_root=unit is model)
        members = set(unit.modules())
        for weight in new:
            fill_shard(weight, members, pieces)
        done.update(new)
    if options.precision == "bf16":
        precision.cast_inputs_where_needed(model)
    set_spare_memory(model, options.spare_memory)
    vars(model)[_MARK] = True
