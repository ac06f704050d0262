"""DTensor's specs and placements, and DeviceMesh's private methods."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed.fsdp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise._torch.autograd import next_node_number
from shardwise._torch.modes import never_traced


def shard_extent(tensor: "torch.distributed.tensor.DTensor", coordinate: list[int]) -> tuple[tuple[int, ...], ...]:
    """The shape and the offset of the shard that the rank at `coordinate` of the tensor's mesh holds."""
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

    mesh_shape = tensor.device_mesh.shape
    return _compute_local_shape_and_global_offset(tensor.shape, mesh_shape, coordinate, tensor.placements)


def dcp_storage_info(file: str, offset: int, length: int) -> object:
    """The record by which torch.distributed.checkpoint finds one chunk."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


# Earlier releases dispatch a DTensor in C++ without asking its subclass.
DTENSOR_SUBCLASSES_DISPATCH = torch.__version__ >= "2.13"


# These pass by what a subclass makes of the attribute.
get_local: Callable[[Any], Tensor] = vars(DTensor)["_local_tensor"].__get__
set_local: Callable[[Any, Tensor], None] = vars(DTensor)["_local_tensor"].__set__

# A step goes over lists of hundreds of tensors, and `map` runs these without a Python frame.
spec_of, local_of = operator.attrgetter("_spec"), operator.attrgetter("_local_tensor")
is_dtensor = functools.partial(type.__instancecheck__, DTensor)


def address_under(tensor: Tensor) -> int:
    """Of the storage that a tensor or a DTensor's shard lies in; 0 if it has none."""
    local = get_local(tensor) if isinstance(tensor, DTensor) else tensor
    return torch._C._storage_address(local) if torch._C._has_storage(local) else 0  # type: ignore[attr-defined]


def make_spec(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype) -> Any:
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(torch.Size(shape), stride, dtype))


def make_dtensor(local: Tensor, spec: Any, cls: Any = DTensor, *, requires_grad: bool = False) -> DTensor:
    """With no checks and no autograd, and around `local` itself."""
    # `__init__` does nothing, and takes longer than a small operator.
    return DTensor.__new__(cls, local, spec, requires_grad=requires_grad)


def make_dtensors(cls: type, shards: Sequence[Tensor], specs: Sequence[Any]) -> list[DTensor]:
    return list(map(functools.partial(DTensor.__new__, cls, requires_grad=False), shards, specs))


def alias_of(tensor: DTensor) -> DTensor:
    return make_dtensor(tensor._local_tensor.detach(), tensor._spec)


def views_of(base: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A block in which to make views. One of an ordinary tensor is ordinary too, even in inference mode."""
    if not torch.is_inference_mode_enabled() or base.is_inference():
        return contextlib.nullcontext()
    return _outside_inference_mode()


@contextlib.contextmanager
def _outside_inference_mode() -> Any:
    with torch.inference_mode(False), torch.no_grad():
        yield


def geometry_of(tensor: Tensor) -> Tensor:
    """A tensor on the meta device that has the same strides and offset."""
    memory = torch.empty(2**48, dtype=tensor.dtype, device="meta")
    geometry = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return _with_flags_of(tensor, geometry)


def with_geometry(local: Tensor, geometry: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """A DTensor with the shape, the strides and the offset of `geometry`. Autograd relies on those of a view."""
    shape, stride, dtype = geometry.shape, geometry.stride(), geometry.dtype
    tensor: Any = Tensor._make_wrapper_subclass(
        DTensor, shape, stride, geometry.storage_offset(), dtype=dtype, device=local.device
    )
    tensor._local_tensor = local
    tensor._spec = DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(shape, stride, dtype))
    return _with_flags_of(geometry, tensor)  # type: ignore[return-value]


def _with_flags_of(source: Tensor, tensor: Tensor) -> Tensor:
    torch._C._set_conj(tensor, source.is_conj())
    torch._C._set_neg(tensor, source.is_neg())
    return tensor


def moved(placements: Sequence[Any], dims: dict[int, int]) -> list[Placement]:
    """The placements after each split dimension has got the number that `dims` gives it."""

    def move(each: Any) -> Placement:
        dim = dims[each.dim]
        return strided_shard(dim, int(each.split_factor)) if isinstance(each, _StridedShard) else Shard(dim)

    return [move(each) if hasattr(each, "dim") else each for each in placements]


def partial_norm(order: float) -> Partial:
    return Partial("max") if order == torch.inf else _NormPartial(order)


def wait_for_collective(func: Any, result: Any) -> None:
    """The operators behind `torch.distributed`'s functions return before they have written their tensors."""
    if func.namespace == "c10d" and (work := result[-1] if isinstance(result, tuple) else result) is not None:
        torch.distributed.Work.unbox(work).wait()


def in_autograd_node() -> bool:
    """Whether a formula of backward is running. Callbacks at the end of a backward do not count."""
    return torch._C._current_autograd_node() is not None


class _AskingSubclasses(TorchDispatchMode):
    """A mode comes before DTensor's own dispatch, which in older releases of torch passes subclasses by."""

    def __init__(self, kind: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind = kind

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = next((each for each in types if issubclass(each, self._kind)), None)
        return func(*args, **kwargs or {}) if ours is None else ours.__torch_dispatch__(func, types, args, kwargs)


def call_asking_subclasses(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function so that its operators and their derivatives reach the `__torch_dispatch__` of a `kind`."""
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    if is_attribute and getattr(func.__self__, "__name__", "") not in ("T", "mT", "H", "mH", "real", "imag"):
        return func(*args, **kwargs)
    first_node = next_node_number()
    with _AskingSubclasses(kind):
        result = func(*args, **kwargs)
    # A view that was made and written under `no_grad` raises if it is asked for its node.
    if next_node_number() > first_node and (torch.is_grad_enabled() or kwargs.get("create_graph")):
        for node in _nodes_made(tree_leaves((result, args)), first_node):
            # Autograd gives its thread the former modes back after each node.
            node.register_prehook(lambda _: torch._C._push_on_torch_dispatch_stack(_AskingSubclasses(kind)))
    return result


def _nodes_made(values: list[Any], first_node: int) -> set[Any]:
    """The nodes below these tensors that are numbered from `first_node` on, but for the leaves' accumulators."""
    made: set[Any] = set()
    ahead: list[Any] = [each.grad_fn for each in values if isinstance(each, Tensor)]
    while ahead:
        node = ahead.pop()
        if node is not None and node not in made and node.next_functions and node._sequence_nr() >= first_node:
            made.add(node)
            ahead += [child for child, _ in node.next_functions]
    return made


def strided_shard(dim: int, split_factor: int) -> Placement:
    return _StridedShard(dim, split_factor=split_factor)


def shards_dim(placement: Placement, dim: int) -> bool:
    return placement.is_shard(dim) or (isinstance(placement, _StridedShard) and placement.dim == dim)


def join_meshes(meshes: list[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(meshes) if len(meshes) > 1 else meshes[0]


def flat_submesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names]._flatten("_".join(names)) if len(names) > 1 else mesh[names[0]]


@contextlib.contextmanager
def subclasses_dispatching() -> Iterator[None]:
    """`torch.tensor([one, other])` converts its elements to numbers while `__torch_dispatch__` is switched off."""
    guard, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with guard(keys.Python, False), guard(keys.PythonTLSSnapshot, False):
        yield


def call_before_data_is_set(check: Callable[[Tensor, Tensor], None]) -> None:
    """For `target.data = value`, if either is a subclass.

    A plain target that takes a DTensor is left without memory, and its next use crashes the process. No hook of the
    value's class is called, but torch first asks this operator.
    """
    ask = torch.ops.aten._has_compatible_shallow_copy_type.default

    @never_traced
    def checked(target: Tensor, value: Tensor) -> Any:
        check(target, value)
        return ask._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, value)

    torch.library.impl("aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot", checked)
