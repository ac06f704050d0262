"""`ShardedTensor`: a DTensor that behaves like the whole tensor, whichever function works on it.

It is the class of reduced gradients, the base class of parameters at rest and of state-dict entries, and the class of
what is computed from them. This file decides how an operator runs, and calls the hooks of subclasses.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise._torch import dtensors
from shardwise._torch.introspection import in_custom_forward, is_formula_and_no_hook
from shardwise._torch.schemas import Traits, items, tensors_in, traits_of
from shardwise.engine.tensors import dispatch, gradients, layouts, reductions, sources, views
from shardwise.engine.tensors.optimizer_rules import is_stepping
from shardwise.engine.tensors.protocol import LABEL, name_of, owner_of
from shardwise.errors import UsageError

_aten = torch.ops.aten
_base: Any = torch._C.TensorBase
_ALIASES = "_shardwise_aliases"
_LAYERS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.embedding, _aten.convolution, _aten.native_layer_norm}


class ShardedTensor(DTensor):
    __slots__ = ()

    def before_write(self) -> None:
        """Called when an operator is about to change this tensor or a view of it, or `.data` is to be assigned."""

    def on_alias(self, alias: "ShardedTensor") -> None:
        """Called with each view that shares this tensor's memory, `.data` included. It has this tensor's class."""
        if not dtensors.in_autograd_node():
            vars(alias)[_ALIASES] = vars(self).setdefault(_ALIASES, weakref.WeakValueDictionary())
            vars(alias)[_ALIASES][id(alias)] = alias

    @property
    def _is_param(self) -> bool:
        return bool(vars(self).get("_is_param"))

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        """`nn.Parameter` sets this on an alias. `Module.to` cannot swap a parameter that is weakly referred to."""
        vars(self).pop(_ALIASES, {}).pop(id(self), None)
        vars(self)["_is_param"] = value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        traits, kwargs = traits_of(func), kwargs or {}
        if traits.decompose is not None:
            return call(traits.decompose, args, kwargs)
        if types != (ShardedTensor,):
            for each in traits.written_in(args, kwargs):
                if isinstance(each, ShardedTensor):
                    each.before_write()
        keeps_parts = func is _aten.stack.default and types == (_Combined,) and not torch.is_grad_enabled()
        if keeps_parts and (stacked := reductions.stack(_Combined, *args)) is not None:
            return stacked
        if _Combined in types:
            _complete(tensors_in(args, kwargs))
        if in_custom_forward():
            _watch_inputs_of_function(tensors_in(args, kwargs))
        is_recorded = torch.is_grad_enabled() and func is not _aten.detach.default and _watch(tensors_in(args, kwargs))
        if traits.returns_view or traits.view_form:
            return _view(func, traits, args[0], args[1:], kwargs)
        if func is _aten._foreach_norm.Scalar and (norms := reductions.norms(_Combined, *args, **kwargs)):
            return norms
        result = _run(func, traits, types, args, kwargs, is_recorded=is_recorded)
        gathers = is_recorded and any(
            layouts.cuts(each) for each in tensors_in(args, kwargs) if isinstance(each, DTensor)
        )
        for each in items(result):
            if type(each) is DTensor and not traits.returns_written:
                each.__class__ = ShardedTensor
            if gathers and type(each) is ShardedTensor and not layouts.cuts(each):
                each.__class__ = _Combined
        if func is _aten._to_copy.default:
            vars(result)[LABEL] = name_of(args[0])
        return result

    if not _torch.DTENSOR_SUBCLASSES_DISPATCH:

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {})

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Given a tensor, it gives this one other memory, and must not write to the memory that aliases keep."""
        source, *others = (*args, *kwargs.values()) or (None,)
        is_recorded = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (self, source))
        if (
            others
            or is_recorded
            or not isinstance(source, Tensor)
            or (source.shape, source.dtype) != (self.shape, self.dtype)
        ):
            return call(_base.set_, (self, *args), kwargs)
        self.data = source
        torch.autograd.graph.increment_version(self)
        return self

    @property
    def data(self) -> Tensor:
        return call(lambda: _base.data.__get__(self), (), {})  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise UsageError(
                f"{name_of(self)} has shape {tuple(self.shape)} and cannot take .data of shape {tuple(value.shape)}. "
                "Resize parameters before sharding: call resize_token_embeddings, for example, and then shard."
            )
        refuse_sharing(self, value)
        self.before_write()
        _complete([self, value])
        local = layouts.cut(value, self).detach()
        # A slice would keep the whole tensor's memory alive.
        is_own = isinstance(value, DTensor) and layouts.are_alike(value, self)
        if not (is_own and _torch.share_storage(local, _torch.get_local(self))):
            vars(self).pop(_ALIASES, {}).pop(id(self), None)
            sources.watch(self, None if is_own else _memory_of(value))
        layouts.rebind(self, layouts.laid_out_like(local if is_own else local.clone(), self))

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        _complete([self])
        if in_custom_forward():
            _watch_inputs_of_function([self])
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        # One replica may gather a tensor without the others.
        meets = len(layouts.cuts(self)) == self.device_mesh.ndim
        return gradients.gather(self, ShardedTensor, meets=meets)  # type: ignore[no-any-return]

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if torch.is_grad_enabled() and self.requires_grad and grad_placements is None and layouts.is_replicated(self):
            return self.full_tensor()
        return super().to_local(grad_placements=grad_placements)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        _complete([self])
        result = super().redistribute(*args, **kwargs)
        result.__class__ = ShardedTensor
        return result

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """An array shares its tensor's memory, unless `force` allows a copy."""
        if force:
            return self.full_tensor().numpy(force=True)
        return self._whole_memory("numpy()").numpy()

    def __dlpack__(self, **options: Any) -> Any:
        return self._whole_memory("DLPack").__dlpack__(**options)

    def apply_(self, function: Any) -> Tensor:
        return self.copy_(self.full_tensor().clone().apply_(function))

    def share_memory_(self) -> Tensor:
        raise UsageError(f"{name_of(self)} is sharded, and cannot move to shared memory. Share a full_tensor() of it.")

    def __float__(self) -> float:
        with dtensors.subclasses_dispatching():
            return super().__float__()

    def __index__(self) -> int:
        with dtensors.subclasses_dispatching():
            return super().__index__()

    def _whole_memory(self, reader: str) -> Tensor:
        _complete([self])
        if views.recipe_of(self) or not layouts.is_replicated(self):
            raise UsageError(
                f"{name_of(self)} lies on several ranks, so it has no memory to share with {reader}. Call "
                "full_tensor() on all ranks for a whole copy, or to_local() for this rank's part."
            )
        return self._local_tensor.detach().requires_grad_(self.requires_grad and torch.is_grad_enabled())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.dim() else super().__format__(spec)  # type: ignore[no-untyped-call]

    @classmethod
    def __tensor_unflatten__(cls, *args: Any) -> Any:
        """`torch.compile` wants back the class that it took apart."""
        rebuilt = DTensor.__tensor_unflatten__(*args)
        rebuilt.__class__ = ShardedTensor if cls is _ViewAcrossShards else cls
        return rebuilt

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = layouts.laid_out_like(self._local_tensor.clone(), self).requires_grad_(self.requires_grad)
        twin.__class__ = ShardedTensor if isinstance(self, _ViewAcrossShards) else type(self)
        return memo.setdefault(id(self), twin)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored as a plain DTensor, so that loading needs nothing of shardwise."""
        return layouts.plain(self).requires_grad_(self.requires_grad).__reduce_ex__(protocol)


class _Combined(ShardedTensor):
    """A result of all shards that has not been used yet. It may be partial, and its gradient may differ by rank."""

    __slots__ = ()


class _ViewAcrossShards(ShardedTensor):
    """It holds a `views.Recipe` in place of values, so it is never stale."""

    __slots__ = ()

    def before_write(self) -> None:
        vars(self)[views.RECIPE].base.before_write()

    @property
    def _local_tensor(self) -> Tensor:
        recipe: views.Recipe = vars(self)[views.RECIPE]
        return recipe.replay(layouts.whole(recipe.base))

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        del vars(self)[views.RECIPE]
        self.__class__ = ShardedTensor  # type: ignore[assignment]
        self._local_tensor = local


def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """How a subclass's `__torch_function__` runs the function."""
    with _torch.no_torch_function():
        if _torch.DTENSOR_SUBCLASSES_DISPATCH:
            return func(*args, **kwargs)
        return dtensors.call_asking_subclasses(ShardedTensor, func, args, kwargs)


def aliases_of(tensor: Tensor) -> list[ShardedTensor]:
    """The living views of a gradient that share its memory, and their views."""
    return list(vars(tensor).get(_ALIASES, {}).values())


def refuse_sharing(parameter: Tensor, value: Tensor) -> None:
    """Each parameter's shard lies in a buffer of its own unit, so two cannot go on sharing memory."""
    own, other = owner_of(parameter), owner_of(recipe.base if (recipe := views.recipe_of(value)) else value)
    if own is None or other is None or own is other or not isinstance(value, DTensor):
        return
    if recipe or _torch.share_storage(_torch.get_local(value), _torch.get_local(other.sharded)):
        raise UsageError(
            f"{own.name} would share its memory with {other.name}, and two sharded parameters cannot. To copy the "
            "values, use copy_, assign a clone(), or load without assign=True. To tie the two, do so before sharding."
        )


def _memory_of(value: Tensor) -> Tensor:
    """The plain tensor that a write to `value` changes on this rank."""
    value = recipe.base if (recipe := views.recipe_of(value)) else value
    return _torch.get_local(value) if isinstance(value, DTensor) else value


def _complete(operands: list[Any]) -> None:
    combined = [each for each in operands if type(each) is _Combined]
    reductions.complete(combined)  # type: ignore[arg-type]
    for each in combined:
        each.__class__ = ShardedTensor  # type: ignore[assignment]
        if each.grad_fn is not None:
            gradients.watch(each, ShardedTensor, is_gathered=True)


def _watch(operands: list[Tensor]) -> bool:
    """Returns whether autograd records the operator."""
    recorded = [each for each in operands if each.requires_grad]
    for each in recorded:
        if type(each) is not DTensor:
            gradients.watch(each, ShardedTensor, is_gathered=type(each) is _ViewAcrossShards)
    return bool(recorded)


def _watch_inputs_of_function(operands: list[Tensor]) -> None:
    """Autograd records no operator within a custom function, whose backward may return a whole gradient of its own."""
    _watch([each for each in operands if isinstance(each, ShardedTensor) and each.is_leaf])


def _run(func: Any, traits: Traits, types: Any, args: Any, kwargs: dict[str, Any], *, is_recorded: bool) -> Any:
    """The first way that applies."""
    if func is _aten._amp_foreach_non_finite_check_and_unscale_.default:
        return dispatch.unscale(func, *args)
    if traits.asks_about_memory:
        return func(args[0]._local_tensor, *args[1:])
    if func.overloadpacket is _aten.set_ and len(args) > 1:
        refuse_sharing(*args[:2])
    # In a formula of backward, a plain operand may be this rank's own gradient.
    in_formula, on_shards = dtensors.in_autograd_node() and not is_stepping.get(), traits.is_elementwise
    if on_shards and _ViewAcrossShards in types:
        on_shards = not any(map(views.recipe_of, traits.written_in(args, kwargs)))
    elif on_shards and not (is_recorded or in_formula or DTensor in types):
        # Optimizers and clipping end here.
        if (result := dispatch.on_alike_shards(func, traits, args, kwargs)) is not NotImplemented:
            return result
    elif not on_shards and (result := reductions.run(func, *args, **kwargs)) is not None:
        result.__class__ = _Combined
        return result
    operands = tensors_in(args, kwargs)
    sharded, plain = ([each for each in operands if isinstance(each, DTensor) is wanted] for wanted in (True, False))
    is_mixed = any(each.dim() or each.requires_grad for each in plain)
    adds_to_loss = func.overloadpacket is _aten.add and not any(map(Tensor.dim, operands))
    is_own = bool(plain) and (in_formula or adds_to_loss or is_recorded)
    if is_mixed and not in_formula and not is_stepping.get():
        _refuse_if_data(func, traits, sharded, plain)
    if in_formula and _writes_own_gradient(traits.written_in(args, kwargs), plain):
        return dispatch.on_wholes(func, traits, args, kwargs, like=None, averages=True)
    if on_shards:
        return dispatch.elementwise(func, traits, args, kwargs, is_own=is_own)
    return dispatch.on_wholes(func, traits, args, kwargs, like=None if is_mixed or is_own else sharded[0])


def _writes_own_gradient(written: list[Any], plain: list[Tensor]) -> bool:
    """As `zeros_like(weight).index_add_(0, rows, gradient)` does. A hook's plain operands are the same on all ranks."""
    sources = [each for each in plain if each.is_floating_point() or each.is_complex()]
    return bool(sources) and any(map(dtensors.is_dtensor, written)) and is_formula_and_no_hook()


def _refuse_if_data(func: Any, traits: Traits, sharded: list[Any], plain: list[Tensor]) -> None:
    """A layer that is run outside its module would gather its weight for each operator, on all ranks alike."""
    is_layer = func.overloadpacket in _LAYERS
    if is_layer or (traits.is_elementwise and torch.is_grad_enabled()):
        for each in sharded:
            is_broadcast = each.dim() > 0 and any(other.numel() > each.numel() for other in plain)
            if (is_layer or is_broadcast) and (dispatch.is_weight(each) or each.requires_grad):
                raise UsageError(
                    f"{name_of(each)} is sharded here, but {func} combined it with a plain tensor. A weight is whole "
                    "only while its module runs. Call the module, use the weight's full_tensor(), or call unshard() on "
                    "its unit first. To read or edit whole weights between steps, use shardwise.gathered(model)."
                )


def _view(func: Any, traits: Traits, base: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def tie(view: Any) -> Any:
        if views.recipe_of(view):
            view.__class__, vars(view)[LABEL] = _ViewAcrossShards, name_of(base)
        else:
            view.__class__ = type(base)
            base.on_alias(view)
        return view

    with dtensors.views_of(base):
        if func is _aten.detach.default and type(base) is not _ViewAcrossShards:
            return tie(dtensors.alias_of(base))
        made = views.make(traits.view_form or func, base, args, kwargs, lambda: tie(dtensors.alias_of(base)))
    made = list(map(tie, made))
    if traits.view_form is None:
        return made if traits.returns_list else made[0]
    if base._is_param and not (layouts.are_alike(made[0], base) and made[0].stride() == base.stride()):
        raise UsageError(f"{func} would reshape {name_of(base)}, which is sharded. Reshape it before sharding.")
    layouts.rebind(base, made[0]).__class__ = type(made[0])
    vars(base).update(vars(made[0]))
    return base


def _refuse_as_data(target: Tensor, value: Tensor) -> None:
    if isinstance(value, ShardedTensor) and not isinstance(target, DTensor):
        raise UsageError(
            f"a plain tensor cannot take {name_of(value)} as its .data, since that lies on several ranks. Use copy_, "
            "or assign its full_tensor()."
        )


_torch.allow_foreach(ShardedTensor)
dtensors.call_before_data_is_set(_refuse_as_data)
