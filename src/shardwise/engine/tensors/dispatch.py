"""Run an operator on DTensors so that it has the effect that it would have on the whole tensors.

Elementwise operators and those in `reductions` run on the shards. All others run on gathered operands, and each rank
keeps its part of what they write. So does a random fill, or every rank would draw the same shard. DTensor's own rules
are never used, because some of them give wrong gradients, or wrong values on uneven shards.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise._torch import dtensors
from shardwise._torch.dtensors import is_dtensor, local_of, spec_of
from shardwise._torch.schemas import Traits, items, tensors_in
from shardwise.engine.tensors import layouts, views
from shardwise.engine.tensors.protocol import name_of
from shardwise.errors import UsageError


def on_alike_shards(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """An elementwise operator's fast path. NotImplemented unless all tensors but scalars are laid out alike."""
    first = items(args[0])
    if not all(map(is_dtensor, first)) or "out" in kwargs or any(map(is_dtensor, kwargs.values())):
        return NotImplemented
    specs, local_args = list(map(spec_of, first)), []
    for argument in args:
        values = argument if type(argument) is list else [argument]
        if values and isinstance(values[0], Tensor):
            if argument is args[0] or (all(map(is_dtensor, values)) and list(map(spec_of, values)) == specs):
                values = list(map(local_of, values))
            elif any(map(Tensor.dim, values)):
                return NotImplemented
            elif any(map(is_dtensor, values)):
                values = [layouts.cut(each, None) for each in values]
        local_args.append(values if type(argument) is list else values[0])
    return _as_result(func(*local_args, **kwargs), traits, args, kwargs, first)


def elementwise(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], *, is_own: bool) -> Any:
    """Each operand is cut as the result is. `is_own` says that plain operands may be this rank's own."""
    is_list, likes = type(args[0]) is list, items(kwargs.get("out", args[0]))
    if not traits.written:
        rows = zip(*(each for each in args if type(each) is list), strict=False) if is_list else [args]
        likes = [None if is_own else _layout_of_result(tensors_in(row, {})) for row in rows]

    def cut(value: Any) -> Any:
        if is_list and type(value) is list:
            return list(map(layouts.cut, value, likes))
        return layouts.cut(value, None if is_list else likes[0])

    result = func(*map(cut, args), **{key: cut(value) for key, value in kwargs.items()})
    return _as_result(result, traits, args, kwargs, likes)


def _layout_of_result(operands: list[Tensor]) -> Any:
    """A tensor that the result is laid out like. None stands for a plain one, which is right for a rank's data too."""
    shape, sharded = torch.broadcast_shapes(*(each.shape for each in operands)), list(filter(is_dtensor, operands))
    is_mixed = any(each.dim() for each in operands if not isinstance(each, DTensor))
    fitting: list[Any] = [each for each in sharded if each.shape == shape and not layouts.is_partial(each)]
    if not sharded or (is_mixed and (not fitting or any(map(is_weight, sharded)))):
        return None
    return min(
        fitting or [layouts.replicated(torch.empty(shape, device="meta"), sharded[0])], key=layouts.is_replicated
    )


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _as_result(result: Any, traits: Traits, args: Any, kwargs: dict[str, Any], likes: Any) -> Any:
    """What an elementwise operator returns, given what it has returned for the shards."""
    if traits.written:
        return None if result is None else kwargs.get("out", args[0])
    pairs = zip(items(result), likes, strict=True)
    results = [local if like is None else layouts.laid_out_like(local, like) for local, like in pairs]
    return results[0] if isinstance(result, Tensor) else results


def on_wholes(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], like: Any, averages: bool = False) -> Any:
    """Run on gathered operands, and keep this rank's part of what was written. New tensors lie on `like`'s mesh.

    With `averages`, what is written is a gradient that may differ by rank, and the part is one of its mean.
    """
    if traits.is_foreach and len(args[0]) > 1:
        # One position at a time, so that the whole model is never gathered at once.
        rows = ([each[at : at + 1] if type(each) is list else each for each in args] for at in range(len(args[0])))
        results = [on_wholes(func, traits, row, kwargs, like, averages) for row in rows]
        return None if results[0] is None else [each for (each,) in results]
    wholes: dict[int, Tensor] = {}
    is_unread = traits.ignores_values and len(tensors_in(args, kwargs)) == 1

    # Neither function may call itself. That would be a reference cycle, and would keep the whole tensors alive.
    def gather(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        base, replay = views.recipe_of(value) or (value, lambda full: full)
        if id(base) not in wholes:
            is_blank = is_unread and base is args[0]
            shape = () if traits.is_factory else base.shape
            wholes[id(base)] = base._local_tensor.new_empty(shape) if is_blank else layouts.whole(base)
        return replay(wholes[id(base)])

    def wrap(full: Any) -> Any:
        if like is None or not isinstance(full, Tensor) or full.layout != torch.strided:
            return full
        if is_unread and full.shape == like.shape and full.is_contiguous():
            return layouts.laid_out_like(layouts.own_part(full, like).clone(), like)
        return layouts.replicated(full, like)

    def operand(value: Any) -> Any:
        """Some kernels keep what their backward reads only if an operand requires a gradient."""
        if isinstance(value, DTensor) and not traits.written and torch.is_grad_enabled() and value.requires_grad:
            return gather(value).detach().requires_grad_()
        return _mapped(gather, value)

    result = func(*map(operand, args), **{key: operand(value) for key, value in kwargs.items()})
    dtensors.wait_for_collective(func, result)
    written = traits.written_in(args, kwargs)
    for each in filter(is_dtensor, written):
        target = recipe.base if (recipe := views.recipe_of(each)) else each
        full = gather(target)
        _write_back(func, target, layouts.whole(layouts.mean_over_ranks(full, target)) if averages else full)
    if traits.returns_written and result is not None:
        return written[0] if isinstance(result, Tensor) else tuple(written)
    return _mapped(wrap, result)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of the value, or of each element if it is a list, or a list of lists."""
    if isinstance(value, (list, tuple)):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def _write_back(func: Any, target: DTensor, full: Tensor) -> None:
    if full.shape == target.shape:
        target._local_tensor.copy_(layouts.own_part(full, target))
    elif layouts.is_replicated(target):
        layouts.rebind(target, layouts.replicated(full, target))
    else:
        raise UsageError(f"{func} would resize {name_of(target)}, which is sharded. Resize a full_tensor() of it.")


def unscale(func: Any, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """For GradScaler: all ranks must skip the step if any shard has overflowed."""
    func(list(map(layouts.cut, gradients, gradients)), found_inf, inverse_scale)
    for mesh in dict.fromkeys(each.device_mesh for each in gradients if isinstance(each, DTensor)):
        verdict = found_inf.to(mesh.device_type)
        for group in mesh.get_all_groups():
            dist.all_reduce(verdict, dist.ReduceOp.MAX, group)
        found_inf.copy_(verdict)
