"""Gradients of what is computed from shards outside the module's own forward, such as a penalty or a fused loss.

A plain gradient is one rank's own, as that rank's loss is. A shard's gradient is the mean over ranks. So a gradient is
averaged where it passes back through a gather, which changes nothing if all ranks have computed the same.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.engine.tensors import layouts, views
from shardwise.engine.tensors.protocol import owner_of
from shardwise.errors import UsageError


class Attached(torch.autograd.Function):
    """`apply(make, backward, source)` puts the result of `make()` into the graph, as if computed from `source`."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], backward: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
        ctx.derive = backward
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, ctx.derive(gradient)


def gather(tensor: DTensor, kind: type, *, meets: bool = True) -> Any:
    """The whole tensor, in the graph. `kind`, here and below, is the class of a sharded gradient."""
    owner, spec = owner_of(tensor), tensor._spec
    source: Any = owner.unsharded if owner is not None and tensor is owner.sharded else None
    backward: Callable[[Tensor], Tensor]
    if source is None or isinstance(source, DTensor):
        source, backward = tensor, lambda gradient: _lay_out(gradient, spec, kind)
    else:
        # The gradient joins the one from the module's own use. The engine reduces both, on whichever ranks they arise.
        # The graph must not refer to the unsharded weight, or that could not be released.
        backward = operator.methodcaller("to", source.device)
    return Attached.apply(lambda: layouts.whole(tensor, meets=meets).detach(), backward, source)  # type: ignore[no-untyped-call]


def _lay_out(gradient: Tensor, spec: Any, kind: type) -> Any:
    """The gradient as a tensor with this spec. A plain one is averaged."""
    is_plain = not isinstance(gradient, DTensor)

    def make() -> Tensor:
        value = layouts.mean_over_ranks(gradient, spec) if is_plain else gradient
        result = layouts.distributed(layouts.cut(value, spec).clone(), spec, spec.placements, spec.shape)
        result.__class__ = kind
        return result

    return Attached.apply(make, lambda second: _own(second, kind) if is_plain else second, gradient)  # type: ignore[no-untyped-call]


def _own(gradient: Tensor, kind: type) -> Any:
    return gather(gradient, kind) if isinstance(gradient, DTensor) else gradient


def without_derivative(gradient: Tensor, weight: Tensor, name: str) -> Any:
    """The `.grad` to publish after `backward(create_graph=True)`, so that a loss on it is not dropped in silence."""

    def refuse(_: Tensor) -> Tensor:
        raise UsageError(
            f"{name}.grad is the mean over ranks, and cannot be differentiated. For a loss on gradients, take them "
            "with torch.autograd.grad(loss, parameters, create_graph=True)."
        )

    return Attached.apply(gradient.detach, refuse, weight)  # type: ignore[no-untyped-call]


def _accumulator_of(leaf: Tensor) -> Any:
    """It is found without an operator, since this runs below autograd."""
    with torch.enable_grad():
        output = Attached.apply(lambda: torch.empty(0), None, leaf)  # type: ignore[no-untyped-call]
    return output.grad_fn.next_functions[0][0]  # In torch 2.11 a function's node lives only as long as its output.


def watch(tensor: Tensor, kind: type, *, is_gathered: bool) -> None:
    """See to it that the gradient of an operand arrives in its layout. `is_gathered` says that all shards made it."""
    node: Any = tensor.grad_fn or _accumulator_of(tensor)
    index, is_leaf = tensor.output_nr, tensor.is_leaf
    # Ranks may take different views across shards. So each passes its own gradient on, to be averaged at the base.
    spec = getattr(tensor, "_spec", None) if is_leaf or views.recipe_of(tensor) is None else None
    is_averaged = spec is not None and (is_gathered or (is_leaf and layouts.is_replicated(spec)))

    def convert(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        gradient = gradients[index]
        if spec is None or (is_averaged and isinstance(gradient, DTensor) and layouts.is_replicated(gradient)):
            gradient = _own(gradient, kind)
        is_settled = type(gradient) is kind and (not is_leaf or layouts.are_alike(gradient, spec))
        if spec is not None and gradient is not None and not is_settled:
            gradient = _lay_out(gradient, spec, kind)
        return (*gradients[:index], gradient, *gradients[index + 1 :])

    if (key := ("shardwise", index, is_averaged)) not in node.metadata:
        node.metadata[key] = node.register_prehook(convert)
