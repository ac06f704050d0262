"""Every private or version-dependent torch name that shardwise uses, so that an upgrade touches one file.

Only attributes stay where they are used: a module's parameter and hook dictionaries, a tensor's `_version`, `_base`
and hook dictionaries, and a DTensor's `_local_tensor` and `_spec`. A call around each would show in the step time.
"""

import contextlib
import datetime
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch._C._distributed_c10d import Work
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed._composable import replicate_with_fsdp as _replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _foreach_utils, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_scale_(tensors: list[torch.Tensor], factor: torch.Tensor | float) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_add_(tensors: list[torch.Tensor], terms: Sequence[torch.Tensor], factor: float) -> None:
    torch._foreach_add_(tensors, list(terms), alpha=factor)


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def init_fake_process_group(world_size: int) -> None:
    """Start a default group in which this process is rank 0 of `world_size`, and collectives move nothing."""
    import torch.testing._internal.distributed.fake_pg  # Registers the backend.

    torch.distributed.init_process_group("fake", store=HashStore(), rank=0, world_size=world_size)


def shard_extent(tensor: "torch.distributed.tensor.DTensor", coordinate: list[int]) -> tuple[tuple[int, ...], ...]:
    """The shape and the offset of the shard that the rank at `coordinate` of the tensor's mesh holds."""
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

    mesh_shape = tensor.device_mesh.shape
    return _compute_local_shape_and_global_offset(tensor.shape, mesh_shape, coordinate, tensor.placements)


def dcp_storage_info(file: str, offset: int, length: int) -> object:
    """The record by which torch.distributed.checkpoint finds one chunk."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def shapes_only() -> "torch._subclasses.FakeTensorMode":
    """A context in which tensors have no data, yet kernels are chosen as on their device (unlike on `meta`)."""
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # It logs what it also raises.
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


class OperatorWatcher(TorchDispatchMode):
    """While entered, calls `before(operator, tensors, written)` ahead of every ATen operator.

    `tensors` are its tensor arguments, and `written` those among them that it changes.
    """

    def __init__(self, before: Callable[[str, list[torch.Tensor], list[torch.Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            found = [item for item in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(item)]
            tensors += found
            if argument.alias_info and argument.alias_info.is_write:
                written += found
        self._before(func.overloadpacket.__name__, tensors, written)
        return func(*args, **kwargs)


# Tensors and storages

storage_address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
storage_use_count = torch._C._storage_Use_Count
no_torch_function = torch._C.DisableTorchFunctionSubclass
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass

# torch 2.11 lacks it. There, released memory goes back to the allocator and not to a pool.
CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of equal size, or of one and an empty one. All views follow."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def tensor_over(storage: torch.UntypedStorage, like: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor that is no view, and so has a version counter of its own."""
    empty: Any = like.new_empty(0)
    return cast(Tensor, empty.set_(storage, offset, shape))


def repoint(tensor: Any, target: Tensor) -> None:
    """`tensor.data = target`, whatever a subclass makes of that."""
    torch._C.TensorBase.data.__set__(tensor, target)  # type: ignore[attr-defined]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=not targets[0].is_cpu)


def chunk_cat(sources: list[Tensor], rows: Tensor) -> None:
    """Put every source's r-th chunk, padded with zeros, into row r. `rows` is contiguous."""
    torch._chunk_cat(sources, 0, rows.shape[0], out=rows)


def split_columns(rows: Tensor, widths: list[int], targets: list[Tensor]) -> None:
    torch.split_with_sizes_copy(rows, widths, dim=1, out=targets)


def _references_from_cpp() -> int:
    tensor = torch.zeros(1, requires_grad=True)
    before = sys.getrefcount(tensor)
    view = tensor.view(1)
    return sys.getrefcount(view._base) - before


# While C++ shares a tensor, it holds this many references to the Python object.
_REFERENCES_FROM_CPP = _references_from_cpp()


def shares(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor._use_count, tensors))  # type: ignore[attr-defined]


def references(tensors: Sequence[Tensor]) -> tuple[int, list[int]]:
    """The Python references to the tensors in all, up to a constant, and the C++ references to each."""
    counts = shares(tensors)
    return sum(map(sys.getrefcount, tensors)) - _REFERENCES_FROM_CPP * (len(counts) - counts.count(1)), counts


def allow_foreach(tensor_class: type[Tensor]) -> None:
    """Optimizers choose their fast kernels by exact type."""
    from torch.optim.optimizer import _foreach_supported_types

    _foreach_supported_types.append(tensor_class)
    _foreach_utils._foreach_supported_types.append(tensor_class)


_UNCHANGED = contextlib.nullcontext()


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Step out of whatever the model's forward runs under that would claim the engine's own operations.

    `torch.func` would wrap new buffers, and inference mode would leave them read-only. Selective checkpointing
    replays a forward's operations by count, and a gather is not repeated in recompute.
    """
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return _step_out()
    return _step_out() if torch.is_inference_mode_enabled() else _UNCHANGED


@contextlib.contextmanager
def _step_out() -> Iterator[None]:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    replays = any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)
    with (
        _python_dispatch._disable_current_modes() if replays else _UNCHANGED,
        temporarily_clear_interpreter_stack(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


# DTensor


# Earlier releases dispatch a DTensor in C++ without asking its subclass.
DTENSOR_SUBCLASSES_DISPATCH = torch.__version__ >= "2.13"


def make_spec(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype) -> Any:
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(torch.Size(shape), stride, dtype))


def make_dtensor(local: Tensor, spec: Any, cls: Any = DTensor, *, requires_grad: bool = False) -> Any:
    """With no checks and no autograd, and around `local` itself."""
    return cls(local, spec, requires_grad=requires_grad)


def strided_shard(dim: int, split_factor: int) -> Placement:
    return _StridedShard(dim, split_factor=split_factor)


def shards_dim(placement: Placement, dim: int) -> bool:
    return placement.is_shard(dim) or (isinstance(placement, _StridedShard) and placement.dim == dim)


def join_meshes(meshes: list[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(meshes) if len(meshes) > 1 else meshes[0]


def flat_submesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names]._flatten("_".join(names)) if len(names) > 1 else mesh[names[0]]


# Autograd

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Keep Dynamo out of a function and of all that it calls."""
    return cast(Function, torch.compiler.disable(function))


next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
profiler_is_on = torch._C._autograd._profiler_enabled


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_reaches_all_leaves() -> bool:
    """False within `autograd.grad` and `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_pack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saving_attributes(node: Any) -> tuple[str, ...]:
    """The names under which a node may have saved tensors. A node written in C++ outside torch shows none."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    return ("_raw_saved_tensors",) if is_python else _saving_attributes(node.__class__)


@functools.cache
def _saving_attributes(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_under(node: Any, name: str) -> tuple[Any, ...]:
    """Autograd's records, each with `data`, `unpack_hook` and `register_hooks`."""
    try:
        saved = getattr(node, name)
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        return ()  # A backward within the forward has freed them.
    return saved if type(saved) is tuple else (saved,)


@dataclass(frozen=True)
class Lookup:
    """What an embedding's node has saved. It must not hold the node, on which it will hang."""

    indices: Tensor
    row_count: int
    padding: int

    @classmethod
    def of(cls, node: Any) -> "Lookup | None":
        """None unless the node is a lookup whose gradient is the plain sum for each row."""
        if node.name() != "EmbeddingBackward0" or node._saved_scale_grad_by_freq:
            return None
        indices, rows, padding = node._saved_indices, node._saved_weight_sym_argsize_0, node._saved_padding_idx
        # For no padding, the node reports -1 as an unsigned number.
        return cls(indices, rows, padding if padding < rows else -1)

    def rows(self, gradient: Tensor) -> Tensor:
        """The weight's gradient, as a sparse tensor."""
        indices, gradient = self.indices.reshape(-1), gradient.reshape(self.indices.numel(), gradient.shape[-1])
        sparse = torch.ops.aten.embedding_backward(gradient, indices, self.row_count, self.padding, False, True)
        return cast(Tensor, sparse.coalesce())


def add_sparse(first: Tensor, second: Tensor) -> Tensor:
    """For coalesced tensors. `+` lacks some dtypes, and in torch 2.11 the public constructor always warns."""
    indices, values = torch.cat([first.indices(), second.indices()], 1), torch.cat([first.values(), second.values()])
    return cast(Tensor, torch.ops.aten._sparse_coo_tensor_unsafe(indices, values, first.shape).coalesce())


def calls_running(module: nn.Module) -> int:
    """How many calls of the module are on this thread's stack."""
    frame: Any = sys._getframe()
    count = 0
    while frame is not None:
        count += frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module
        frame = frame.f_back
    return count


# c10d


def default_store() -> Store:
    """On a connection of its own."""
    store: Any = dist.distributed_c10d._get_default_store()
    return cast(Store, store.clone())


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    return str(group._get_backend(device).name()).lower()


def gloo_group(store: Store, rank: int, size: int) -> dist.ProcessGroup:
    """A group that torch does not know of. It never times out by itself: the coordinator's watch does that."""
    backend = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(days=20))
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def group_among(members: list[int], backend: str, limit: datetime.timedelta) -> dist.ProcessGroup:
    """Only the members call it."""
    world: Any = dist.group.WORLD
    # While the default group is bound to a device, NCCL splits its communicator, which takes every rank of the job.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        return cast(dist.ProcessGroup, dist.new_group(members, limit, backend, use_local_synchronization=True))
    finally:
        world.bound_device_id = bound


def all_gather_many(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Work | None:
    options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
    coalesced = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return _start(group._allgather_base, coalesced, outputs, inputs, options)


def reduce_scatter_many(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Work | None:
    coalesced = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return _start(group._reduce_scatter_base, coalesced, outputs, inputs, dist.ReduceScatterOptions())


def _start(single: Any, coalesced: Any, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Work | None:
    # NCCL then runs on the current stream, which is the lane's, and not on one of its own with ordinary priority.
    options.asyncOp = False
    work = single(outputs[0], inputs[0], options) if len(outputs) == 1 else coalesced(outputs, inputs, options)
    return cast("Work | None", work)


def symmetric_allocator(group: dist.ProcessGroup) -> Callable[[int, torch.device], Tensor]:
    """Collective: allocates bytes in NCCL's symmetric memory and registers them with the group."""
    import torch.distributed._symmetric_memory as symmetric

    def allocate(nbytes: int, device: torch.device) -> Tensor:
        if symmetric.get_backend(device) != "NCCL":
            symmetric.set_backend("NCCL")
        # Registration needs the group's communicator, which NCCL makes at the first collective.
        dist.barrier(group, device_ids=[device.index])
        with torch.inference_mode(False), torch.cuda.use_mem_pool(symmetric.get_mem_pool(device)):
            block = torch.empty(nbytes, dtype=torch.uint8, device=device)
        symmetric.rendezvous(block, group=group.group_name)
        return block

    return allocate


def process_group_allocator(group: dist.ProcessGroup) -> Callable[[int, torch.device], Tensor]:
    def allocate(nbytes: int, device: torch.device) -> Tensor:
        backend: Any = group._get_backend(device)
        with torch.inference_mode(False):
            if backend.supports_tensor_alloc(device):
                block: Tensor = backend.allocate_tensor(nbytes, dtype=torch.uint8, device=device)
                return block
            return torch.empty(nbytes, dtype=torch.uint8, device=device)

    return allocate


# FSDP2's surface

TorchReplicateModule = _replicate.ReplicateModule
TORCH_FULLY_SHARD: Any = torch.distributed.fsdp.fully_shard
TORCH_REPLICATE: Any = _replicate.replicate


@dataclass
class _DataParallelMeshDims:
    """Which named axes of a mesh are data-parallel. Stands in for torch's class in releases that lack it."""

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None


DataParallelMeshDims: Any = getattr(torch.distributed.fsdp, "DataParallelMeshDims", _DataParallelMeshDims)


class _GradientReductionHandle:
    """Stands in for torch's class in releases that lack it."""

    def wait(self) -> None:
        return


GradientReductionHandle: Any = getattr(torch.distributed.fsdp, "GradientReductionHandle", _GradientReductionHandle)

# What a policy means by `reduce_dtype=None`. Before, it meant the dtype of the arithmetic.
REDUCES_IN_STORED_DTYPE = torch.__version__ >= "2.15"


def composable_states(module: nn.Module) -> dict[Any, Any]:
    """Where `fully_shard.state(module)` and `replicate.state(module)` look, each under its undecorated function."""
    key = sys.modules["torch.distributed._composable.contract"].STATE_KEY
    states: dict[Any, Any] = vars(module).setdefault(key, {})
    return states
