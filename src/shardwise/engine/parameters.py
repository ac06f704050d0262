"""The tensor classes that stand in a module's place for a parameter.

| Class | When | What it adds |
|---|---|---|
| `ShardedParameter` | at rest | errors that name it; a working `.data =`; optimizer kernels straight on the shards |
| `WatchedParameter` | at rest, from forward to step | `autograd.grad` and `zero_grad` reach the gathered twin |
| `GatheredParameter` | in use | edits through `.data` are noticed; between passes, `.grad` is the shard's |

Watching slows every attribute access, which is why it is off while the optimizer runs.
"""

import copy
import functools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from shardwise import _torch
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from shardwise.engine.slot import Slot

_aten = torch.ops.aten
_base: Any = torch._C.TensorBase
get_grad = _base.grad.__get__
set_grad = _base.grad.__set__

# In-place and elementwise over all their tensor arguments, so each rank can run them on what it holds.
_LOCAL_OPERATORS = {
    *(f"aten::_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")),
    *(
        f"aten::{prefix}{name}_"
        for prefix in ("", "_foreach_")
        for name in ("add", "mul", "addcdiv", "addcmul", "lerp")
    ),
}


def slot_of(tensor: Any) -> "Slot | None":
    """The slot that a parameter, or a view of one, belongs to."""
    link = getattr(tensor, "__dict__", {}).get("_shardwise_slot")
    return link() if link is not None else None


def user_attributes(parameter: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(parameter).items() if key not in ("_shardwise_slot", "_is_param")}


class ShardedParameter(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if _runs_locally(func) and not any(isinstance(value, DTensor) for value in kwargs.values()):
            if (local_args := _local_arguments(args)) is not None:
                return None if func(*local_args, **kwargs) is None else args[0]
            args = (args[0], *(_placed_like(each, args[0]) for each in args[1:]))
        if func is _aten.copy_.default and isinstance(args[0], DTensor) and not isinstance(args[1], DTensor):
            args = (args[0], _own_share(args[1].expand(args[0].shape), args[0]), *args[2:])
        try:
            result = func(
                *_as_plain_dtensors(args), **dict(zip(kwargs, _as_plain_dtensors(kwargs.values()), strict=True))
            )
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise _mixing_error(func, args) from None
        # A view or a cast can be misused just as the parameter can, so it keeps the name.
        is_alike = (func.is_view or func is _aten._to_copy.default) and func is not _aten.detach.default
        if is_alike and type(result) is DTensor and "_shardwise_slot" in vars(args[0]):
            result.__class__ = ShardedParameter
            vars(result)["_shardwise_slot"] = vars(args[0])["_shardwise_slot"]
        return result

    def detach(self) -> Tensor:
        """A plain DTensor, which any library can take. Only `nn.Parameter` insists on getting the same class back."""
        with _torch.no_torch_function():
            detached = super().detach()
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            detached.__class__ = type(self)
        return detached

    @property
    def data(self) -> Tensor:
        with _torch.no_torch_function():
            data: Tensor = _base.data.__get__(self)
        data.__class__ = ShardedParameter
        if (slot := slot_of(self)) is not None:
            vars(data)["_shardwise_slot"] = vars(self)["_shardwise_slot"]
            slot.expect_edit()
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise UsageError(
                f"{_name(self)} has shape {tuple(self.shape)} and cannot take .data of shape {tuple(value.shape)}. "
                "Resize parameters before sharding."
            )
        if not isinstance(value, DTensor):
            value = _own_share(value.detach(), self)
        elif value.placements != self.placements:
            value = value.redistribute(self.device_mesh, self.placements)
        spec = _torch.make_spec(self.device_mesh, self.placements, self.shape, value.dtype)
        local = value._local_tensor.detach().contiguous()
        with _torch.no_torch_function():
            _base.data.__set__(self, _torch.make_dtensor(local, spec))
        self._local_tensor, self._spec = local, spec

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = _torch.make_dtensor(
            self._local_tensor.clone(), self._spec, ShardedParameter, requires_grad=self.requires_grad
        )
        vars(twin).update(copy.deepcopy(user_attributes(self), memo), _is_param=isinstance(self, nn.Parameter))
        return twin  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored as a plain DTensor, so that loading needs nothing of shardwise."""
        plain = _torch.make_dtensor(self._local_tensor, self._spec, requires_grad=self.requires_grad)
        return plain.__reduce_ex__(protocol)


class WatchedParameter(ShardedParameter):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            args = (args[0], _gathered_twins(args[1]), *args[2:])
        elif func is torch.autograd.backward and kwargs.get("inputs"):
            kwargs = {**kwargs, "inputs": _gathered_twins(kwargs["inputs"])}
        else:
            with _torch.no_torch_function():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        _forget_unreduced_if_zeroing(self)
        with _torch.no_torch_function():
            return get_grad(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None and (slot := slot_of(self)) is not None:
            slot.forget_unreduced()
        with _torch.no_torch_function():
            set_grad(self, value)


class GatheredParameter(nn.Parameter):
    @property
    def data(self) -> Tensor:
        # An edit through the alias moves no counter but the alias's own.
        alias: Tensor = _base.data.__get__(self)
        if (slot := slot_of(self)) is not None and not alias.is_inference():
            slot.aliases.append(alias)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.data_ptr(), value.dtype, value.shape) != (self.data_ptr(), self.dtype, self.shape):
            raise edit_error(_name(self))

    @property
    def grad(self) -> Tensor | None:
        _forget_unreduced_if_zeroing(self)
        own: Tensor | None = get_grad(self)
        slot = slot_of(self)
        if own is None and slot is not None and slot.stands_in(zeroing=_is_zeroing(1)):
            return slot.sharded.grad
        return own

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        slot = slot_of(self)
        if slot is not None and (value is None or isinstance(value, DTensor)):
            slot.sharded.grad = value
            value = None
        set_grad(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


def edit_error(name: str) -> UsageError:
    return UsageError(
        f"{name} was edited while it was gathered, and an edit of the gathered copy would be lost. Edit it between "
        "steps, after reshard() or inside shardwise.gathered(model, writeback=True). If forward has to edit it, make "
        "it a buffer, or list it in ignored_params and reduce its gradient yourself."
    )


def _is_zeroing(depth: int) -> bool:
    """`zero_grad` passes over a parameter whose `.grad` is None, and has no hook: its look is the only sign of it."""
    return sys._getframe(depth + 1).f_code.co_name == "zero_grad"


def _forget_unreduced_if_zeroing(parameter: Tensor) -> None:
    if _is_zeroing(2) and (slot := slot_of(parameter)) is not None:
        slot.forget_unreduced()


def _gathered_twins(inputs: Any) -> tuple[Any, ...]:
    twins = []
    for each in inputs:
        slot = slot_of(each) if isinstance(each, WatchedParameter) else None
        if slot is not None and slot.gathered is not None:
            each = slot.gathered
        elif isinstance(each, WatchedParameter):
            # It has no twin, and autograd would hand it back here for ever.
            each.__class__ = ShardedParameter  # type: ignore[assignment]
        twins.append(each)
    return tuple(twins)


@functools.cache
def _runs_locally(func: Any) -> bool:
    return func.name().partition(".")[0] in _LOCAL_OPERATORS


def _local_arguments(args: Any) -> list[Any] | None:
    """The arguments with shards for DTensors, or None unless all are laid out like the first."""
    first = args[0] if type(args[0]) is list else args[:1]
    if not all(isinstance(each, DTensor) for each in first):
        return None
    specs = [each._spec for each in first]
    unwrapped: list[Any] = []
    for argument in args:
        if not isinstance(argument, Tensor) and not (type(argument) is list and argument):
            unwrapped.append(argument)
            continue
        items = argument if type(argument) is list else [argument]
        if len(items) != len(specs):
            return None
        shards: list[Any] = []
        for item, spec in zip(items, specs, strict=True):
            if isinstance(item, DTensor):
                other = item._spec
                if other is not spec and (other.placements != spec.placements or other.shape != spec.shape):
                    return None
                shards.append(item._local_tensor)
            elif isinstance(item, Tensor) and item.dim():
                return None
            else:
                shards.append(item)
        unwrapped.append(shards if type(argument) is list else shards[0])
    return unwrapped


def _placed_like(operand: Any, target: Any) -> Any:
    """DTensor may refuse to edit an uneven shard in place unless the operand is already cut the same way."""
    if type(operand) is list and type(target) is list and len(operand) == len(target):
        return list(map(_placed_like, operand, target))
    if isinstance(operand, DTensor) and isinstance(target, DTensor) and operand.shape == target.shape:
        return _torch.make_dtensor(operand._local_tensor, operand._spec).redistribute(placements=target.placements)
    return operand


def _as_plain_dtensors(values: Any) -> list[Any]:
    return [
        _torch.make_dtensor(value._local_tensor, value._spec)
        if isinstance(value, ShardedParameter)
        else (_as_plain_dtensors(value) if type(value) is list else value)
        for value in values
    ]


def _own_share(whole: Tensor, like: DTensor) -> DTensor:
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)


def _name(tensor: Tensor) -> str:
    slot = slot_of(tensor)
    return slot.name if slot is not None else "a sharded parameter"


def _mixing_error(func: Any, args: Any) -> UsageError:
    culprit = next((each for each in _torch.tree_leaves(args) if slot_of(each) is not None), None)
    return UsageError(
        f"{_name(culprit) if culprit is not None else 'a parameter'} is sharded here, but {func} combined it with a "
        "plain tensor. A weight is whole only while its module runs. Call the module, or leave the weight to the unit "
        "whose forward reads it, or call unshard() on its unit first. To read or edit whole weights between steps, "
        "use shardwise.gathered(model)."
    )


for _class in (ShardedParameter, WatchedParameter):
    _torch.allow_foreach(_class)
