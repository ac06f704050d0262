"""One parameter of the model: its shard at rest, its unsharded form, and the places in modules that hold them."""

import copy
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise._torch import get_local
from shardwise._torch.extents import extent_of
from shardwise.engine.mesh.config import Settings
from shardwise.engine.mesh.meshes import DataMesh
from shardwise.engine.tensors.parameters import ShardedParameter, UnshardedParameter, WatchedParameter, user_attributes
from shardwise.engine.tensors.protocol import LINK, owner_of
from shardwise.engine.tensors.sharded_tensor import refuse_sharing
from shardwise.engine.weights.edits import EditLog
from shardwise.engine.weights.gradient import GradientOwner, ParamGradient
from shardwise.errors import UsageError
from shardwise.transport import files

# A module's dictionary of parameters, and a key in it.
Site = tuple[dict[str, Any], str]

_base: Any = torch._C.TensorBase


def _references_to_a_storage() -> int:
    """To one that a tensor lies in, and that one variable holds. Releases of torch differ in their own references."""
    tensor = torch.empty(1)
    held = [tensor.untyped_storage()]
    return sys.getrefcount(held[0])


_STORAGE_REFERENCES = _references_to_a_storage()


class Param:
    """Its methods that read a flag or a version of the shard expect `__torch_function__` to be off."""

    def __init__(self, name: str, parameter: Tensor, dim: int | None, mesh: DataMesh, settings: Settings) -> None:
        """Copies this rank's shard out of `parameter`, which stays as it is. `dim=None` replicates."""
        self.name = name
        self.dim = dim
        self.mesh = mesh
        self._folder = settings.folder
        self.keeps_dtype = _is_exempt_from_casting(name, parameter, settings)
        self.sites: list[Site] = []
        # The module of the first site, which gather hooks are given.
        self._module: Callable[[], nn.Module | None] = lambda: None
        # The buffers of a normalisation layer that keeps running statistics, if this is its weight or bias.
        self._statistics: dict[str, Any] = {}
        # Under tensor parallelism the unsharded form is a DTensor as well, and "whole" means its local tensor.
        self.inner_spec = parameter._spec if isinstance(parameter, DTensor) else None
        whole = (parameter._local_tensor if isinstance(parameter, DTensor) else parameter).detach()
        self.shape = tuple(whole.shape)
        # Where it lay before it was sharded.
        self.origin = extent_of(whole)
        local = self._cut(whole, settings)
        self._shard_shape = local.shape
        self.spec = mesh.spec_of(name, parameter, dim)
        # Groups other than the data-parallel ones, over which its gradient must be summed as well.
        self.other_groups = mesh.other_groups_to_sum(name, parameter)
        self.sharded: DTensor = _torch.make_dtensor(
            local, self.spec, ShardedParameter, requires_grad=parameter.requires_grad
        )
        vars(self.sharded).update(self._attributes_of(parameter), _is_param=True)
        for hook in (parameter._backward_hooks or {}).values():
            self.sharded.register_hook(hook)
        for hook in (parameter._post_accumulate_grad_hooks or {}).values():
            self.sharded.register_post_accumulate_grad_hook(hook)
        self._reset()

    def _cut(self, whole: Tensor, settings: Settings) -> Tensor:
        shard = self.mesh.own_shard(whole, self.dim)
        device = "meta" if shard.is_meta else settings.rest_device
        return self.at_rest(torch.empty(shard.shape, dtype=shard.dtype, device=device).copy_(shard))

    def at_rest(self, local: Tensor) -> Tensor:
        """The same values in a file, if that is where this parameter is offloaded to."""
        if self._folder is None or type(local) is not Tensor or not local.is_cpu or files.lies_in_a_file(local):
            return local
        return files.empty_in(self._folder, local.shape, local.dtype).detach().copy_(local)

    def _attributes_of(self, parameter: Tensor) -> dict[str, Any]:
        return user_attributes(parameter)

    def _reset(self) -> None:
        self.unsharded: Tensor | None = None
        self.trainable = self.sharded.requires_grad
        self.gradient = ParamGradient(self)
        self._edits = EditLog()
        # The shard's tensor in the bucket, its address, and its version when the engine last looked.
        self._local: Tensor | None = None
        self._storage: torch.UntypedStorage | None = None
        self._pointer = self._version = 0
        # Both forms of the parameter have this very dictionary, so the user's attributes are on either.
        self._attributes = vars(self.sharded)
        self.claim(self.sharded)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Param":
        twin = memo[id(self)] = copy.copy(self)
        twin.sharded = copy.deepcopy(self.sharded, memo)
        twin.sites, twin._statistics = copy.deepcopy((self.sites, self._statistics), memo)
        twin.origin = None
        twin._reset()
        return twin

    def add_site(self, module: nn.Module, name: str) -> None:
        if not any(held is module._parameters and key == name for held, key in self.sites):
            self.sites.append((module._parameters, name))
            if "running_mean" in module._buffers:
                self._statistics = module._buffers
        if self.sites[0][0] is module._parameters:
            self._module = weakref.ref(module)

    def is_tied(self) -> bool:
        return len(self.sites) > 1

    def compute_dtype(self, settings: Settings) -> torch.dtype:
        dtype, wanted = self.sharded.dtype, settings.precision.param_dtype
        # Eight-bit floats are quantised storage, like integers.
        if wanted is None or self.keeps_dtype or not dtype.is_floating_point or dtype.itemsize == 1:
            return dtype
        # Normalisation kernels take an input of lower precision, but want the weights in the statistics' dtype.
        mean = self._statistics.get("running_mean")
        return wanted if mean is None else mean.dtype

    def describe(self) -> str:
        return (
            f"{self.name}: {tuple(self.sharded.shape)} {self.sharded.dtype}{' (never cast)' * self.keeps_dtype}, "
            f"{'trainable' if self.sharded.requires_grad else 'frozen'}, placed {self.spec.placements}"
        )

    # Binding: the shard moves into a bucket, and gets an unsharded form there.

    def claim(self, parameter: Tensor) -> None:
        """Make it this parameter's form at rest. `Module.to` leaves the same object, but of another class."""
        wanted = self.spec.shape, self.spec.placements, self.spec.mesh
        if (
            not isinstance(parameter, DTensor)
            or (parameter.shape, parameter.placements, parameter.device_mesh) != wanted
        ):
            found = f"a DTensor placed {parameter.placements}" if isinstance(parameter, DTensor) else "a plain tensor"
            raise UsageError(
                f"{self.name} was replaced by {found} of shape {tuple(parameter.shape)}, but it is sharded as "
                f"{self.spec.placements} with shape {tuple(self.spec.shape)}. Change the model before sharding it, or "
                "copy the new values into the parameter under torch.no_grad()."
            )
        if parameter is not self.sharded:
            refuse_sharing(self.sharded, parameter)
            self.sharded.__dict__ = dict(self._attributes)
            self._edits.note_write(self.name)
        self._attributes.update(vars(parameter), **{LINK: weakref.ref(self)})
        parameter.__dict__ = self._attributes
        parameter.__class__ = ShardedParameter
        self.sharded = parameter

    def check_bindable(self, device: torch.device) -> None:
        local, name, shape = get_local(self.sharded), self.name, tuple(self._shard_shape)
        if local.is_meta:
            raise UsageError(
                f"{name} is still on the meta device. Call to_empty(device={device.type!r}) and initialise it."
            )
        if local.device.type != device.type:
            raise UsageError(
                f"{name} is on {local.device}, but its shard belongs on {device}. Move the model back first."
            )
        if local.shape != shape:
            raise UsageError(f"{name} was given a shard of shape {tuple(local.shape)}, but this rank holds {shape}.")

    def bind(self, local: Tensor, whole: Tensor, edits: EditLog, group: GradientOwner) -> None:
        """Move the shard into `local`, and make the unsharded form over `whole`."""
        local = self._move_into(local)
        _torch.set_local(self.sharded, local)
        self._local, self._storage, self._pointer = local, local.untyped_storage(), local.data_ptr()
        self._version = self.sharded._version + local._version
        self.spec, self._edits, self.gradient.group = self.sharded._spec, edits, weakref.ref(group)
        self.unsharded = self._unsharded_over(whole)
        self.set_requires_grad(self.sharded.requires_grad)
        self.trainable = self.sharded.requires_grad
        self.sharded.__class__ = WatchedParameter

    def _move_into(self, local: Tensor) -> Tensor:
        old = get_local(self.sharded)
        local.copy_(old)
        storage = old.untyped_storage()
        is_alone = storage.resizable() and storage.nbytes() == old.nbytes > 0 and old.is_contiguous()
        if not is_alone:
            return local
        # Exchanging the memory takes along whatever shares it, such as a state dict made before the first pass.
        _torch.swap_memory(storage, local.untyped_storage())
        return old

    def _unsharded_over(self, whole: Tensor) -> Tensor:
        unsharded = self.dress(whole) if self.inner_spec else UnshardedParameter(whole, requires_grad=False)
        unsharded.__dict__ = self._attributes
        return unsharded

    def unbind(self) -> None:
        self.gradient.hold(None)
        self.unsharded = self._local = self._storage = None

    def dress(self, whole: Tensor) -> nn.Parameter:
        """An ordinary frozen parameter over `whole`, as the module had before it was sharded."""
        if (inner := self.inner_spec) is not None:
            whole = _torch.make_dtensor(whole, _torch.make_spec(inner.mesh, inner.placements, inner.shape, whole.dtype))
        parameter = nn.Parameter(whole, requires_grad=False)
        vars(parameter).update(user_attributes(self.sharded))
        return parameter

    # What the user has done to it.

    def is_unchanged(self) -> bool:
        """Its values may have changed all the same, since fused optimizers and `.data` move no version."""
        sharded, local = self.sharded, self._local
        return (
            type(sharded) is WatchedParameter
            and get_local(sharded) is local
            and local.data_ptr() == self._pointer
            and sharded._version + local._version == self._version
            and _torch.requires_grad(sharded) is self.trainable is _torch.requires_grad(self.unsharded)
        )

    def has_moved(self) -> bool:
        """Whether the shard has left its bucket."""
        local = get_local(self.sharded)
        return self._local is None or local.dtype != self._local.dtype or local.data_ptr() != self._pointer

    def has_flipped(self) -> bool:
        """Whether either form was frozen or unfrozen."""
        return not _torch.requires_grad(self.sharded) == self.trainable == _torch.requires_grad(self.unsharded)

    def follow_edits(self) -> None:
        """Catch up with a shard that `is_unchanged` has doubts about, and that is still in its bucket."""
        assert self.unsharded is not None
        if type(self.sharded) is not WatchedParameter:
            self.claim(self.sharded)
            self.sharded.__class__ = WatchedParameter
            self._edits.note_touch()
        self._local = get_local(self.sharded)
        if self.has_flipped():
            self.trainable = not self.trainable
            self.set_requires_grad(self.trainable)
        if self.was_written():
            self._version = self.sharded._version + self._local._version
            # A graph that saved the old values now fails as it would without sharding.
            torch.autograd.graph.increment_version(self.unsharded)
            self._edits.note_write(self.name)

    def was_written(self) -> bool:
        return self._local is not None and self.sharded._version + self._local._version != self._version

    def is_aliased(self) -> bool:
        """Whether anyone else holds the shard's tensor, a view of it, or its storage."""
        local, storage = self._local, self._storage
        assert local is not None and storage is not None
        # The engine's own are one tensor over the storage, and the storage object.
        is_shared = _torch.storage_use_count(storage._cdata) > 2 or _torch.shares([local]) != [1]
        del local, storage
        return is_shared or sys.getrefcount(self._local) > 3 or sys.getrefcount(self._storage) > _STORAGE_REFERENCES

    def note_write(self) -> None:
        self._edits.note_write(self.name)

    def note_touch(self) -> None:
        self._edits.note_touch()

    def note_alias(self, alias: Tensor) -> None:
        self._edits.note_alias(self.name, alias)

    def set_requires_grad(self, requires_grad: bool) -> None:
        _base.requires_grad_(self.sharded, requires_grad)
        if self.unsharded is None:
            return
        if requires_grad and not _torch.requires_grad(self.unsharded):
            self._edits.unfreezings += 1
        _base.requires_grad_(self.unsharded, requires_grad)
        if requires_grad and not self.unsharded._post_accumulate_grad_hooks:
            self.unsharded.register_post_accumulate_grad_hook(self.gradient.hook())


def param_of(tensor: Any) -> Param | None:
    """For either form of a parameter, and for views of them."""
    owner = owner_of(tensor)
    return owner if isinstance(owner, Param) else None


def _is_exempt_from_casting(name: str, parameter: Tensor, settings: Settings) -> bool:
    policy = settings.precision
    # Older releases of torch lack the field.
    override = getattr(policy, "param_dtype_override_fn", None)
    dtype = None if override is None else override(parameter)
    if dtype not in (None, policy.param_dtype, parameter.dtype):
        raise ValueError(
            f"mp_policy.param_dtype_override_fn must return None, param_dtype or the parameter's own dtype, but "
            f"returned {dtype!r} for {name}, which is {parameter.dtype}"
        )
    return dtype is parameter.dtype
