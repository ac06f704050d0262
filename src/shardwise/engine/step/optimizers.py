"""Watch every optimizer's step: count it for the next meeting, and stop it where it would silently do harm.

torch's elementwise optimizers collect their tensors in lists before they compute. Those lists are given the local
shards, so that the arithmetic costs what it does without sharding. Any other optimizer works on the DTensors.
"""

import functools
import operator
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.engine.step.runtime import runtime
from shardwise.engine.tensors import optimizer_rules, sources
from shardwise.engine.tensors.parameters import WatchedParameter
from shardwise.engine.tensors.sharded_tensor import ShardedTensor
from shardwise.engine.weights.group import ParamGroup
from shardwise.engine.weights.param import Param, param_of
from shardwise.errors import UsageError

# Their `_init_group` makes all of their state. SGD stores its momentum later, under the tensors in the lists.
_ELEMENTWISE = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.RMSprop)
_ORDINARY = {WatchedParameter, ShardedTensor, DTensor}
_spec = operator.attrgetter("_spec")


class _Holdings(NamedTuple):
    """An optimizer's parameters, by group. The groups are held weakly, since an optimizer may outlive its model."""

    stamp: tuple[int, ...]
    params: "weakref.WeakKeyDictionary[ParamGroup, list[weakref.ref[Param]]]"


class StepWatcher:
    """torch calls it around the step of every optimizer."""

    def __init__(self) -> None:
        self._holdings: weakref.WeakKeyDictionary[Optimizer, _Holdings] = weakref.WeakKeyDictionary()

    @_torch.never_compiled
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        held = self._held_by(optimizer)
        if not held:
            return
        runtime.end_leftovers()
        contexts = [runtime.contexts[each] for each in {group.coordinator for group in held}]
        if _torch.in_backward() and not any(context.runs_hooks for context in contexts):
            _refuse_early(held)
        with _torch.no_torch_function():
            for group, params in held.items():
                if not runtime.contexts[group.coordinator].in_pass:
                    _refuse_unfinished(group, params)
                    group.reshard()
        if sources.watched:
            sources.check_unwritten(runtime.registry.holds_a_shard)
        optimizer_rules.begin_step(optimizer)
        for context in contexts:
            context.count_optimizer_step()
        _note_step(held)
        if type(optimizer) in _ELEMENTWISE and "_init_group" not in vars(optimizer):
            vars(optimizer)["_init_group"] = functools.partial(_list_shards, weakref.ref(optimizer))

    @_torch.never_compiled
    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        optimizer_rules.end_step()
        # A closure may have run a pass since the step began, and that has made new copies.
        _note_step(held := self._held_by(optimizer))
        for group, params in held.items():
            if group.settings.folder is not None:
                _offload_state(optimizer, params)

    def _held_by(self, optimizer: Optimizer) -> dict[ParamGroup, list["weakref.ref[Param]"]]:
        stamp = (runtime.registry.edition, *(len(group["params"]) for group in optimizer.param_groups))
        holdings = self._holdings.get(optimizer)
        if holdings is None or holdings.stamp != stamp:
            holdings = _Holdings(stamp, weakref.WeakKeyDictionary())
            for found in _find_params(optimizer):
                if (group := runtime.registry.group_of(found)) is not None:
                    holdings.params.setdefault(group, []).append(weakref.ref(found))
            self._holdings[optimizer] = holdings
        return dict(holdings.params.items())


def _note_step(groups: Iterable[ParamGroup]) -> None:
    """The copies of frozen weights stay valid. A step of one that has a gradient all the same is noted by itself."""
    for group in groups:
        for bucket in group.buckets:
            if bucket.grads is not None:
                bucket.edits.note_step(bucket.grads.params[0].name)


def _list_shards(link: "weakref.ref[Any]", group: dict[str, Any], params: list[Tensor], *lists: Any) -> Any:
    """In place of an optimizer's `_init_group`, which fills lists with the parameters, their gradients and state."""
    optimizer: Any = link()
    init_group = type(optimizer)._init_group
    if torch.compiler.is_compiling() or group["differentiable"] or not _torch.DTENSOR_SUBCLASSES_DISPATCH:
        return init_group(optimizer, group, params, *lists)
    with _torch.no_torch_function():
        result = init_group(optimizer, group, params, *lists)
        # Each list has one entry for each parameter, or none. Those with scalars, such as the step, stay as they are.
        sharded = [each for each in (params, *lists) if any(map(_is_dtensor, each))]
        if not sharded or sharded[0] is not params or not all(set(map(type, each)) <= _ORDINARY for each in sharded):
            return result
        specs = list(map(_spec, params))
        has_plain = any(any(map(Tensor.dim, each)) for each in lists if not any(each is other for other in sharded))
        if has_plain or any(list(map(_spec, each)) != specs for each in sharded[1:]):
            return result
        # A fused kernel moves no version, so the next pass need not look at each parameter.
        if not (group.get("fused") and all(map(_torch.requires_grad, params))):
            for param in filter(None, map(param_of, params)):
                param.note_write()
        if not group.get("fused"):
            torch.autograd.graph.increment_version(params)
        for each in sharded:
            each[:] = map(_torch.get_local, each)
    return result


_is_dtensor = functools.partial(type.__instancecheck__, DTensor)


def _offload_state(optimizer: Optimizer, links: Iterable["weakref.ref[Param]"]) -> None:
    """State that was made like its parameter lies in a file already. This moves any other there."""
    for param in filter(None, (link() for link in links)):
        for value in optimizer.state.get(param.sharded, {}).values():
            if isinstance(value, DTensor):
                _torch.set_local(value, param.at_rest(_torch.get_local(value)))


def _refuse_early(groups: Iterable[ParamGroup]) -> None:
    for group in groups:
        context = runtime.contexts[group.coordinator]
        if (group.calls_ahead > 0 or context.in_pass) and group not in context.finished:
            raise UsageError(
                f"an optimizer stepped {group.name} in backward, before its gradients were reduced. Step it after "
                "backward, or from the parameters' post-accumulate hooks. With such hooks the loss must not read a "
                "sharded parameter itself, as a weight penalty does."
            )


def _refuse_unfinished(group: ParamGroup, links: Iterable["weakref.ref[Param]"]) -> None:
    if group.suspended_by is not None:
        raise UsageError(
            f"an optimizer stepped {group.name} inside shardwise.{group.suspended_by}. Leave the block first."
        )
    if group.sites.are_unsharded:
        group.check_unedited()
    if group.may_be_unreduced():
        for param in filter(None, (link() for link in links)):
            param.gradient.follow()
            param.gradient.check_reduced("the optimizer stepped")


def _find_params(optimizer: Optimizer) -> list[Param]:
    """An optimizer that was built while a unit was left gathered is pointed at the shards."""
    params = []
    for group in optimizer.param_groups:
        parameters = group["params"]
        for index, parameter in enumerate(parameters):
            param = param_of(parameter)
            if param is not None and parameter is param.unsharded:
                parameters[index] = param.sharded
            elif param is not None and parameter is not param.sharded:
                raise UsageError(
                    f"the optimizer holds {param.name} from before it was replaced. Build the optimizer again."
                )
            elif param is None and (param := runtime.registry.param_holding(parameter)) is not None:
                raise UsageError(
                    f"the optimizer holds {param.name} from before it was sharded, which is no longer the weight that "
                    "is trained. Build the optimizer after sharding. If the weight is tied, shard every module "
                    "that has it."
                )
            if param is not None:
                params.append(param)
    return params
