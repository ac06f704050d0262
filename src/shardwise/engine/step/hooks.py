"""A training step, from top to bottom: the five moments at which torch calls the engine.

| Hook | Called by | What it does |
|---|---|---|
| `pre_forward` | the module | At the root, opens a pass. Unshards the unit. |
| `post_forward` | the module | Hooks the outputs, and reshards the unit. At the root, closes the pass. |
| `pre_backward` | a node of an output | At first, opens a pass. Unshards the unit. |
| `post_backward` | the next `pre_backward` | Reshards the unit, and starts the reduce of its gradients. |
| `finalize_backward` | autograd, at the end | Reduces what is left, closes the pass, and so sets `.grad`. |

Autograd runs nodes in the reverse of the order in which they were made. So when it reaches one unit, it is finished
with every other that does not enclose that one or lie within it. This only decides when to reduce and release, never
the result: reduces add up, leftover gradients are swept at the end, and a weight is gathered again if need be.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise._torch.introspection import in_compiled_autograd
from shardwise.engine.setup.scan import scan_modules
from shardwise.engine.step.containers import CastInputs, find_tensors, map_tensors
from shardwise.engine.step.runtime import Backward, BackwardRecord, ForwardCall, runtime
from shardwise.engine.step.saved import SavedWeights
from shardwise.engine.tensors import optimizer_rules, sources
from shardwise.engine.weights.group import ParamGroup
from shardwise.engine.weights.state import CALL, LASTING, UNSHARDED, UNTIL_BACKWARD, UNTIL_WRITTEN, Hold
from shardwise.engine.weights.unit import Unit, unit_of
from shardwise.errors import UsageError


def pre_forward(unit: Unit, module: nn.Module, args: Any, kwargs: Any, method: str = "forward") -> tuple[Any, Any]:
    runtime.end_leftovers(module if method == "forward" else None)
    runtime.calls.append(call := ForwardCall(unit, module, method, runtime.calls))
    try:
        if call.recomputes:
            pre_backward(call.record, recomputing=True)
            _check_recomputable(unit)
        elif call.is_root:
            _open_forward(call)
        for group in unit.groups:
            runtime.contexts[group.coordinator].unshard(group)
            group.acquire(CALL)
            call.held.append(group)
            for bucket in () if group.coordinator.pretended else group.buckets:
                if (sums := bucket.checksums_if_due()) is not None:
                    call.checksums[bucket] = sums
        return _convert_inputs(call, args, kwargs)
    except BaseException as error:
        runtime.fail_forward(call, error)
        raise


def post_forward(call: ForwardCall, output: Any) -> Any:
    try:
        for group in call.held:
            group.check_unedited(call.checksums)
        if call.inputs is not None:
            call.inputs.restore(output)
        output = map_tensors(output, functools.partial(_convert_output, call))
        nodes = _nodes_of(output) if torch.is_grad_enabled() else []
        made = [node for node in nodes if _torch.node_number(node) >= call.first_node]
        for node in made:
            node.register_prehook(functools.partial(_on_output_reached, call.record))
        if (call.trains or call.recomputes) and (nodes or not torch.is_grad_enabled()):
            # Reentrant checkpointing has counted a recomputed call already, in its forward without a graph.
            call.record.count(0 if call.recomputes else 1)
            runtime.records.add(call.record)
        _reshard_after_forward(call, made, has_graph=bool(nodes))
        if call.is_root:
            _close_forward(call)
        runtime.calls.pop()
        return output
    except BaseException as error:
        runtime.fail_forward(call, error)
        raise


def pre_backward(record: BackwardRecord, *, recomputing: bool = False) -> None:
    backward, unit = runtime.backward or _start_backward(), record.unit
    try:
        if record.root not in backward.roots:
            admit_to_backward(backward, record.root)
        # Non-reentrant checkpointing recomputes in the middle of another unit's backward, under hooks of its own.
        if not recomputing or _torch.current_pack_hook() is None:
            for finished in backward.left_behind(record):
                post_backward(backward, finished)
        held = backward.enter(record, recomputing)
        for group in unit.groups:
            group.grad_streams.add_current()
            if (recomputing or unit.options.unshard_in_backward) and group.comms is not None and group not in held:
                runtime.contexts[group.coordinator].unshard(group)
                group.acquire(CALL)
                held.append(group)
        if record.is_counted:
            record.count(-1)
    except BaseException as error:
        runtime.fail_backward(backward, error)
        raise


def post_backward(backward: Backward, unit: Unit) -> None:
    for group in backward.leave(unit):
        _reshard_after_backward(group, CALL)
    for group in unit.groups:
        if CALL in group.holds or group.comms is None:
            continue
        context = runtime.contexts[group.coordinator]
        if group.state is UNSHARDED:
            _reshard_after_backward(group)
        # A recomputation may be cut short before its own check.
        for bucket in group.buckets:
            if bucket.edits.aliases:
                group.check_unedited()
        context.reduce(group, is_done=group.calls_ahead <= 0)
        if group.calls_ahead <= 0 and group.has_hooks() and group.syncs and not group.defers:
            context.run_hooks_early(group)


def finalize_backward(backward: Backward) -> None:
    try:
        for unit in list(backward.held)[::-1]:
            post_backward(backward, unit)
        for group in reversed(backward.groups()):
            if group.state is UNSHARDED and CALL not in group.holds:
                _reshard_after_backward(group)
            if group.may_be_unreduced():
                runtime.contexts[group.coordinator].reduce(group)
            if not group.syncs:
                group.mark_earlier_gradients()
        runtime.recount_calls_ahead(backward)
        runtime.close(backward.opened)
        runtime.end_backward()
    except BaseException as error:
        runtime.fail_backward(backward, error)
        raise


# The parts of a forward, and the module's ways into it. Dynamo is kept out, so it compiles what lies between them.


@_torch.never_compiled
def before_module(module: nn.Module, args: Any, kwargs: Any) -> Any:
    unit = unit_of(module)
    assert unit is not None
    return pre_forward(unit, module, args, kwargs)


@_torch.never_compiled
def after_module(module: nn.Module, args: Any, output: Any) -> Any:
    """Also called when forward, or a hook before it, has raised."""
    for call in reversed(runtime.calls):
        if call.module is module and call.method == "forward":
            error = sys.exc_info()[1]
            if error is not None and error is not call.ambient_error:
                return runtime.fail_forward(call, error)
            return post_forward(call, output)
    return None


def _check_recomputable(unit: Unit) -> None:
    for name in filter(None, [group.sites.replaced for group in unit.groups]):
        raise UsageError(
            f"{name} was replaced between a forward and the backward that recomputes it. Write the new "
            "values with copy_, or replace it after backward."
        )


def _convert_inputs(call: ForwardCall, args: Any, kwargs: Any) -> tuple[Any, Any]:
    settings = call.unit.settings
    device = settings.device if call.is_outermost and settings.device.type != "cpu" else None
    dtype = settings.precision.param_dtype if settings.precision.cast_forward_inputs else None
    if device is None and dtype is None:
        return args, kwargs
    call.inputs = CastInputs()
    return call.inputs.convert(args, kwargs, functools.partial(_cast, device, dtype))


def _cast(device: torch.device | None, dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    tensor = tensor if device is None else tensor.to(device)
    return tensor.to(dtype) if dtype is not None and tensor.dtype != dtype and tensor.is_floating_point() else tensor


def _convert_output(call: ForwardCall, tensor: Tensor) -> Tensor:
    if (dtype := call.unit.settings.precision.output_dtype) is not None and unit_of(call.module) is call.unit:
        tensor = _cast(None, dtype, tensor)
    address = _torch.address_under(tensor)
    for group in call.held:
        # A view of a weight would pin the whole buffer, or change under the caller when a peer steps.
        if address in group.addresses:
            return tensor.clone()
    return tensor


def _open_forward(call: ForwardCall) -> None:
    unit, module, is_recorded = call.unit, call.module, torch.is_grad_enabled()
    part = "" if unit_of(module) is unit else f"{type(module).__name__} in "
    what = f"{call.method} of {part}{unit.name}" + ("" if is_recorded else " under no_grad")
    optimizer_rules.end_step()
    scan_modules(unit, runtime.registry)
    runtime.admit_forward(call.opened, unit, what, (what, module.training))
    if sources.watched:
        sources.check_unwritten(runtime.registry.holds_a_shard)
    if is_recorded:
        for coordinator in unit.by_ranks:
            runtime.contexts[coordinator].note_forward(unit)


def _reshard_after_forward(call: ForwardCall, outputs: Sequence[Any], *, has_graph: bool) -> None:
    unit, groups = call.unit, call.held
    reshards = unit.reshards
    is_released = reshards and not call.recomputes
    saved = None
    if is_released and torch.is_grad_enabled() and any([group.gathered for group in groups]):
        saved = SavedWeights(groups, functools.partial(_before_weight_is_read, call.record))
        if (path := unit.paths.get(id(call.module))) is not None:
            saved.replace_along(path, outputs)
    if unit.is_list and not call.recomputes:
        unit.note_member(call.module)
    is_kept = unit.members_ahead or (not reshards and (has_graph if call.is_outermost else call.trains))
    stuck, call.held = [], []
    for group in groups:
        is_own = group in unit.own and not call.recomputes
        if is_own and is_kept:
            group.acquire(UNTIL_BACKWARD)
        if not group.release(CALL, *(LASTING if is_own and is_released and not is_kept else ())):
            stuck.append(group)
    if saved is not None and (stuck or (path is None and outputs)):
        unit.paths[id(call.module)] = saved.search(outputs, call.first_node)
        # Looking through all objects takes long, so that is given up for a unit where it has not helped.
        for generations in [(0, 1)] if unit.is_stuck else [(0, 1), (0, 1, 2)]:
            if stuck := [group for group in stuck if not group.release()]:
                saved.search_everywhere(outputs, call.first_node, generations)
    for group in stuck:
        runtime.release(group)
    if saved is not None and stuck:
        unit.is_stuck = not all(group.release() for group in stuck)


def _close_forward(call: ForwardCall) -> None:
    root = call.unit
    # Members of a list that did not run in this pass will not run.
    for unit in (root, *root.inner):
        if unit.members_ahead and (unit is not root or call.is_outermost):
            unit.members_ahead = set()
            if unit.reshards or not call.trains:
                for group in unit.own:
                    runtime.release(group, *LASTING)
    with _torch.no_torch_function():
        touched = [bucket for group in root.tree for bucket in group.buckets if bucket.edits.may_be_written]
        for name in filter(None, (bucket.written_shard() for bucket in touched)):
            raise UsageError(
                f"{name} was edited inside a forward of its model, where the edit would be seen too late. Edit it "
                "before or after the call, or list it in ignored_params."
            )
    if call.trains:
        root.has_run = True
    runtime.close(call.opened)


def _nodes_of(output: Any) -> list[Any]:
    """Those of the tensors in it, and of a view's base too: an in-place edit replaces a view's own node."""
    tensors = (output,) if isinstance(output, Tensor) else find_tensors(output)
    nodes = [each.grad_fn for tensor in tensors for each in (tensor, tensor._base) if each is not None]
    return [node for node in nodes if node is not None]


# The parts of a backward, and autograd's ways into it.


def _start_backward() -> Backward:
    """Call only within autograd's backward. Reentrant checkpointing recomputes first, in the outer graph task."""
    backward = runtime.start_backward(is_autograds=True)
    _torch.call_after_backward(_Ending(backward))
    return backward


def admit_to_backward(backward: Backward, root: Unit, *, may_reduce: bool | None = None) -> None:
    if root not in backward.roots:
        backward.roots[root] = None
        may_reduce = _torch.backward_reaches_all_leaves() if may_reduce is None else may_reduce
        runtime.admit_backward(backward.opened, root, (may_reduce, torch.is_grad_enabled()), may_reduce=may_reduce)


def _reshard_after_backward(group: ParamGroup, *holds: Hold) -> None:
    if group.options.reshard_after_backward:
        runtime.release(group, *holds, *LASTING)
    elif group.sites.are_unsharded:
        group.acquire(UNTIL_WRITTEN)
        runtime.release(group, *holds)


@_torch.never_traced
def _on_output_reached(record: BackwardRecord, gradients: Any) -> None:
    if in_compiled_autograd():
        raise UsageError(
            f"compiled autograd ran the backward of {record.root.name}, and would leave out the gathers and reduces. "
            "Set torch._dynamo.config.compiled_autograd = False. Forward and backward of each unit are still compiled."
        )
    if (runtime.backward is None or runtime.backward.latest is not record) and _torch.in_backward():
        pre_backward(record)


def _before_weight_is_read(record: BackwardRecord, group: ParamGroup) -> None:
    """Backward can come by a path that passes no output, such as a loss that the module has kept in an attribute."""
    backward = runtime.backward
    if backward is None or backward.latest is not record:
        _on_output_reached(record, None)
    elif record.unit.options.unshard_in_backward:
        return
    if group.state is not UNSHARDED:
        context = runtime.contexts[group.coordinator]
        if not context.in_pass:
            raise UsageError(f"a saved weight of {group.name} was read outside backward. Call unshard() on it first.")
        context.unshard(group)


def on_first_gradient(group: ParamGroup) -> None:
    """A gradient can arrive by a path that no other hook sees, such as a loss that reads a weight itself."""
    backward = runtime.backward or _start_backward()
    if backward.latest is None or group not in runtime.contexts[group.coordinator].prepared:
        admit_to_backward(backward, root_of(group))


def expect_gradient(group: ParamGroup) -> None:
    """`backward(inputs=...)` names a parameter, so this rank joins the reduce even if its own graph leads to none."""
    backward = runtime.backward or _start_backward()
    if group not in runtime.contexts[group.coordinator].prepared:
        admit_to_backward(backward, root_of(group), may_reduce=True)


def root_of(group: ParamGroup) -> Unit:
    holders = [unit for unit in runtime.registry.units() if group in unit.tree]
    return max(holders, key=lambda unit: (len(unit.inner), unit.serial))


class _Ending:
    """Autograd calls it when a backward ends. After a failure it only drops it, and that is the sign."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    @_torch.never_traced
    def __call__(self) -> None:
        if runtime.backward is self._backward:
            finalize_backward(self._backward)

    @_torch.never_traced
    def __del__(self) -> None:
        runtime.fail_backward(self._backward, None)
