"""The tensor classes that stand in a module's place for a parameter.

| Class | When | What it adds |
|---|---|---|
| `ShardedParameter` | at rest | errors that name it; its owner hears of each write |
| `WatchedParameter` | at rest, once bound | `autograd.grad` reaches the unsharded one; each access is noted |
| `UnshardedParameter` | in use | edits through `.data` are noticed; outside backward, `.grad` is the shard's |
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise._torch.introspection import in_custom_backward
from shardwise._torch.schemas import items
from shardwise.engine.tensors.protocol import LINK, SOURCE, before_grad_access, name_of, owner_of
from shardwise.engine.tensors.sharded_tensor import ShardedTensor, call
from shardwise.engine.tensors.unreduced import UnreducedGradient
from shardwise.errors import UsageError

_base: Any = torch._C.TensorBase
_LIKE = {getattr(torch.ops.aten, f"{name}_like").default for name in ("empty", "zeros", "ones", "full")}
_VIEW_METHODS = (
    "__getitem__ chunk contiguous diagonal expand flatten narrow permute reshape select split squeeze t transpose "
    "unbind unflatten unsqueeze view view_as"
)


def user_attributes(parameter: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(parameter).items() if key not in (LINK, SOURCE, "_is_param")}


def _set_requires_grad(parameter: Tensor, requires_grad: bool = True) -> Tensor:
    """On both forms: which of them a module holds changes within a forward, and the user cannot tell."""
    owner = owner_of(parameter)
    with _torch.no_torch_function():
        if owner is not None and (parameter is owner.sharded or parameter is owner.unsharded):
            owner.set_requires_grad(requires_grad)
        else:
            _base.requires_grad_(parameter, requires_grad)
    return parameter


def _set_grad_dtype(parameter: Tensor, dtype: torch.dtype | None) -> None:
    if dtype not in (None, parameter.dtype):
        raise UsageError(_grad_dtype_refusal(name_of(parameter)))
    _base.grad_dtype.__set__(parameter, dtype)


def check_grad_dtype(name: str, parameter: Tensor) -> None:
    if parameter.is_leaf and _base.grad_dtype.__get__(parameter) not in (None, parameter.dtype):
        raise TypeError(_grad_dtype_refusal(name))


def _grad_dtype_refusal(name: str) -> str:
    return (
        f"{name} cannot have a grad_dtype other than its dtype once it is sharded. Store it in the gradient's dtype, "
        "and compute in a lower one with MixedPrecisionPolicy(param_dtype=...)."
    )


class _Flags:
    __slots__ = ()
    grad_dtype: Any = property(_base.grad_dtype.__get__, _set_grad_dtype)
    requires_grad: Any = property(_base.requires_grad.__get__, _set_requires_grad)  # type: ignore[arg-type]
    requires_grad_: Any = _set_requires_grad


class ShardedParameter(_Flags, ShardedTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # That is how optimizers and loaders make a parameter's state, and it belongs in the same kind of memory.
        if func in _LIKE and isinstance(result, ShardedTensor) and (owner := owner_of(args[0])) is not None:
            _torch.set_local(result, owner.at_rest(_torch.get_local(result)))
        return result

    def before_write(self) -> None:
        if (owner := owner_of(self)) is not None:
            owner.note_write()

    def on_alias(self, alias: ShardedTensor) -> None:
        vars(alias)[LINK] = vars(self).get(LINK)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        twin.__class__ = ShardedParameter
        vars(twin).update(copy.deepcopy(user_attributes(self), memo), _is_param=isinstance(self, nn.Parameter))
        return twin


class WatchedParameter(ShardedParameter):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            for owner in filter(None, map(owner_of, args[1])):
                owner.gradient.before_autograd_grad()
            return _grad_of_both_forms(*args, **kwargs)
        if func is torch.autograd.backward and kwargs.get("inputs") is not None:
            args, kwargs = _into_both_forms(*args, **kwargs | {"inputs": items(kwargs["inputs"])})
            return func(*args, **kwargs)
        return call(func, args, kwargs)

    @property
    def _local_tensor(self) -> Tensor:
        """Every operator, `to_local()` and `.data` come through here."""
        if (owner := owner_of(self)) is not None:
            owner.note_touch()
        return _torch.get_local(self)

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        self.before_write()
        _torch.set_local(self, local)

    # A step comes here several times for each parameter, and the wrapper that keeps Dynamo out is the larger cost.

    @property
    def grad(self) -> Tensor | None:
        if before_grad_access or is_dynamo_compiling():
            return _read_grad(self)
        if not _torch.torch_function_is_on():  # As in a known optimizer's step.
            return _torch.get_grad(self)
        with _torch.no_torch_function():
            return _torch.get_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        (_write_grad_uncompiled if is_dynamo_compiling() else _write_grad)(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


@_torch.never_compiled
def _read_grad(parameter: Tensor) -> Tensor | None:
    _end_failed_backward()
    with _torch.no_torch_function():
        return _torch.get_grad(parameter)


def _write_grad(parameter: Tensor, value: Tensor | None) -> None:
    with _torch.no_torch_function():
        is_unreduced = type(_torch.get_grad(parameter)) is UnreducedGradient
        owner = owner_of(parameter) if is_unreduced or type(value) is Tensor else None
        owner = owner if owner is not None and parameter is owner.sharded else None
        # A custom function's backward finds the shard in its module if its unit was not gathered for it.
        if owner is not None and type(value) is Tensor and owner.unsharded is not None and in_custom_backward():
            return owner.gradient.add_in_backward(value.detach().clone())
        _torch.set_grad(parameter, value)
        if is_unreduced and owner is not None:
            owner.gradient.follow()


_write_grad_uncompiled = _torch.never_compiled(_write_grad)


def _end_failed_backward() -> None:
    for end in before_grad_access[:]:
        end()


def _as_weight_view(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def view(weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(weight, *args, **kwargs)
        if not torch.compiler.is_compiling():
            for each in result if type(result) is tuple else (result,):
                if type(each) is Tensor and _torch.share_storage(each, weight):
                    each.__class__ = _WeightView
                    vars(each)[LINK] = vars(weight).get(LINK)
        return result

    return view


class _NoticingEdits:
    """For an unsharded weight and its views. An edit through `.data` moves no version counter but the alias's own."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        alias: Tensor = _base.data.__get__(self)
        if (owner := owner_of(self)) is not None and not alias.is_inference():
            owner.note_alias(alias)
        return alias

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        if (value.data_ptr(), value.dtype, value.shape) != (self.data_ptr(), self.dtype, self.shape):
            raise edit_error(name_of(self))

    T = property(_as_weight_view(_base.T.__get__))
    mT = property(_as_weight_view(_base.mT.__get__))


for _method in _VIEW_METHODS.split():
    setattr(_NoticingEdits, _method, _as_weight_view(getattr(Tensor, _method)))


class _WeightView(_NoticingEdits, Tensor):
    __torch_function__ = nn.Parameter.__torch_function__

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class UnshardedParameter(_Flags, _NoticingEdits, nn.Parameter):
    @property
    @_torch.never_compiled
    def grad(self) -> Tensor | None:
        owner = owner_of(self)
        if owner is None or _torch.in_backward():
            return _torch.get_grad(self)
        _end_failed_backward()
        return owner.gradient.read()

    @grad.setter
    @_torch.never_compiled
    def grad(self, value: Tensor | None) -> None:
        owner = owner_of(self)
        if owner is None:
            _torch.set_grad(self, value)
        elif _torch.in_backward() and not isinstance(value, ShardedTensor):
            owner.gradient.set_in_backward(self, value)
        else:
            owner.gradient.assign(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets the weight to itself, and peft does that inside forward."""
        if len(args) == 1 and isinstance(args[0], Tensor) and self.is_set_to(args[0]):
            return self
        raise edit_error(name_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def saved_as_itself(saved: Any) -> Any:
    """For a custom function's backward, which may read and set a saved weight's `.grad`.

    What comes back through a stand-in or a recomputation is a new leaf over the weight's memory, with its own `.grad`.
    """
    is_leaf = type(saved) in (Tensor, DTensor) and saved.requires_grad and saved.is_leaf and not saved.is_nested
    if not (is_leaf and (address := _torch.address_under(saved))):
        return saved
    weight = _torch.accumulator_of(saved).variable
    return weight if owner_of(weight) and _torch.address_under(weight) == address else saved


def edit_error(name: str) -> UsageError:
    return UsageError(
        f"{name} was edited while it was gathered, and an edit of the gathered copy would be lost. Edit it between "
        "steps, after reshard() or inside shardwise.gathered(model, writeback=True). If forward has to edit it, make "
        "it a buffer, or list it in ignored_params and reduce its gradient yourself."
    )


def _grad_of_both_forms(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    """`autograd.grad` gives this rank's own, whole gradients. A loss may read a shard itself, as a penalty does."""
    forms = _unsharded_forms(inputs)
    shards = {at: each for at, each in enumerate(inputs) if each is not forms[at] and each.requires_grad}
    edges = [GradientEdge(_torch.accumulator_of(each), 0) for each in shards.values()]
    lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
    found: list[Any] = list(torch.autograd.grad(outputs, (*forms, *edges), **lenient))
    for at, through_shard in zip(shards, found[len(forms) :], strict=True):
        if through_shard is not None:
            whole = through_shard.full_tensor() if isinstance(through_shard, DTensor) else through_shard
            whole = whole.to(forms[at].device)
            found[at] = whole if found[at] is None else found[at] + whole
    for at, form in enumerate(forms):
        if found[at] is None and options.get("materialize_grads"):
            found[at] = torch.zeros_like(form, requires_grad=bool(options.get("create_graph")))
        elif found[at] is None and not options.get("allow_unused"):
            raise RuntimeError(
                f"The differentiated Tensor at index {at} appears to not have been used in the graph. Set "
                "allow_unused=True if this is the desired behavior."
            )
    return tuple(found[: len(forms)])


def _into_both_forms(tensors: Any, *, inputs: Any, grad_tensors: Any = None, **options: Any) -> tuple[Any, Any]:
    """The arguments of a `backward(inputs=...)`. A loss may read a shard itself, as a weight penalty does.

    If this rank's graph leads to none of the inputs, autograd calls no hook, and the other ranks would wait for this
    one. So the graph gets one more root, which is always run.
    """
    shards = [each for each in inputs if isinstance(each, WatchedParameter) and each.requires_grad]
    owners = [owner for owner in map(owner_of, shards) if owner is not None and owner.unsharded is not None]
    edges = [GradientEdge(_torch.accumulator_of(each), 0) for each in shards]
    device = next((owner.unsharded.device for owner in owners if owner.unsharded is not None), None)
    anchor = torch.zeros((), device=device, requires_grad=True)
    with torch.enable_grad():
        root = anchor.clone()

    def expect_gradients(_: Tensor) -> None:
        for owner in owners:
            owner.gradient.expect()

    root.register_hook(_torch.never_traced(expect_gradients))
    options.update(inputs=(*_unsharded_forms(inputs), *edges, anchor))
    options.update(grad_tensors=None if grad_tensors is None else (*items(grad_tensors), None))
    return ((*items(tensors), root),), options


def _unsharded_forms(inputs: Any) -> tuple[Any, ...]:
    forms = []
    for each in inputs:
        owner = owner_of(each) if isinstance(each, WatchedParameter) else None
        if owner is not None and each is owner.sharded and owner.unsharded is not None:
            each = owner.unsharded
        elif isinstance(each, WatchedParameter):
            # It has no unsharded form, and autograd would hand it back here for ever.
            each.__class__ = ShardedParameter  # type: ignore[assignment]
        forms.append(each)
    return tuple(forms)


for _class in (ShardedParameter, WatchedParameter):
    _torch.allow_foreach(_class)
