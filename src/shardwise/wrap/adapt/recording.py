"""Keep a recipe for each storage on the meta device, where torch drops every write."""

import functools
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from shardwise._torch import TorchDispatchMode, is_wrapper_subclass, tree_leaves
from shardwise._torch.extents import Extent, extent_of
from shardwise._torch.operators import tree_map_only, written_tensors
from shardwise.checkpoint.format.arrays import Reader
from shardwise.checkpoint.state.boxes import Box
from shardwise.errors import UsageError
from shardwise.wrap.adapt.recipes import Call, Layout, Stored, Unset, Values, compute
from shardwise.wrap.stand_ins import OVERWRITING

REMEDY = "Load the model with transformers, adapt it, and then call shard()."

# transformers would load an adapter in threads, where no mode is active.
_NO_LOADING_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_EMPTY = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_GET_IS_META = Tensor.is_meta.__get__  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_BY_ELEMENT = (Tensor.apply_, Tensor.map_, Tensor.map2_)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Recording(TorchDispatchMode):
    """Records the operators that make or change meta tensors. Where code asks for values, it computes them at once."""

    def __init__(self, tensors: dict[str, Tensor], readers: dict[Tensor, Reader]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recipes: dict[UntypedStorage, tuple[Stored | Unset | Call, int]] = {}
        # What was assigned to `.data` of a tensor on another device, which therefore got a copy.
        self._assigned: list[Extent] = []
        for name, tensor in tensors.items():
            if _is_meta(tensor):
                layout = Layout.of(tensor)
                recipe = Stored(readers[tensor], layout) if tensor in readers else Unset(name, layout)
                self._recipes[tensor.untyped_storage()] = recipe, 0

    @contextmanager
    def running(self) -> Iterator[None]:
        was_set = _NO_LOADING_THREADS in os.environ
        os.environ.setdefault(_NO_LOADING_THREADS, "1")
        try:
            with self, _ValuesThroughOperators(self._assigned):
                yield
        finally:
            if not was_set:
                del os.environ[_NO_LOADING_THREADS]

    def values_of(self, tensor: Tensor, name: str = "a tensor") -> Values:
        """The values that a plain meta tensor stands for now."""
        if tensor.untyped_storage() not in self._recipes:
            raise UsageError(
                f"adapt uses {name}, which was put on the meta device outside adapt or in another thread, so that its "
                f"values are unknown. Make it inside adapt, or on the CPU. Or else: {REMEDY}"
            )
        return Values(*self._recipes[tensor.untyped_storage()], Layout.of(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        written = written_tensors(func, args, kwargs)
        if any(map(is_wrapper_subclass, tensors)):
            return NotImplemented  # The subclass turns this into operators on plain tensors, which come here again.
        for extent in filter(None, map(extent_of, written if self._assigned else ())):
            if any(map(extent.overlaps, self._assigned)):
                raise UsageError(
                    "adapt writes to a tensor after assigning it to a weight's .data, and the weight would miss that "
                    f"write. Assign it afterwards. Or else: {REMEDY}"
                )
        device, has_meta = kwargs.get("device"), any(_is_meta(tensor) for tensor in tensors)
        stays_on_meta = has_meta if device is None else torch.device(device).type == "meta"
        if not stays_on_meta and (not has_meta or _reads_only_the_shape(func)):
            return func(*args, **kwargs)
        if not stays_on_meta or not all(_is_meta(tensor) for tensor in written):
            return self._run_now(func, args, kwargs)
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        try:
            result = func(*meta_args, **meta_kwargs)
        except RuntimeError:
            if written:
                raise
            return self._run_now(func, args, kwargs)  # The result depends on values, as that of `item()` does.
        self._record(func, args, kwargs, written, result)
        return result

    def _run_now(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._with_values(tree_map_only(Tensor, self._if_meta, (args, kwargs)))
        return func(*args, **kwargs)

    def _if_meta(self, tensor: Tensor) -> Values | Tensor:
        return self.values_of(tensor) if _is_meta(tensor) else tensor

    def _with_values(self, arguments: Any) -> Any:
        needed = [each for each in tree_leaves(arguments) if isinstance(each, Values)]
        if name := next(filter(None, (each.lacks for each in needed)), None):
            raise UsageError(f"adapt reads {name!r}, which the files lack, so it has no values yet. {REMEDY}")
        return tree_map_only(Values, dict(zip(needed, compute(needed), strict=True)).__getitem__, arguments)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor], result: Any) -> None:
        given = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if _is_meta(each)}
        results = enumerate(tree_leaves(result))
        made = {position: each for position, each in results if _is_meta(each) and each.untyped_storage() not in given}
        if not (written or made):
            return  # It is a view.
        if (recipe := self._without_a_call(func, args, result)) is not None:
            self._recipes[result.untyped_storage()] = recipe, 0
            return
        if _reads_only_the_shape(func) or (func.overloadpacket.__name__ in OVERWRITING and _is_whole(args[0])):
            layout = Layout.of(args[0])
            args = Values(Unset(None, layout), 0, layout), *args[1:]
            before = [args[0]] if written else []
        else:
            before = list(map(self.values_of, written))
        kwargs = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        arguments = tree_map_only(Tensor, self._snapshot, (args, kwargs))
        state = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Draw once now and drop the result, so that the generator moves on as it would for real weights.
            state = (kwargs.get("generator") or torch.default_generator).get_state()
            real_args, real_kwargs = self._with_values(arguments)
            func(*real_args, **real_kwargs)
            arguments[1].pop("generator", None)
        call = Call(func, arguments, before, {position: Layout.of(each) for position, each in made.items()}, state)
        for index, tensor in enumerate((*written, *made.values())):
            self._recipes[tensor.untyped_storage()] = call, index

    def _snapshot(self, tensor: Tensor) -> Values | Tensor:
        return self.values_of(tensor) if _is_meta(tensor) else tensor.detach().to("cpu", copy=True)

    def _without_a_call(self, func: Any, args: Any, result: Tensor) -> Stored | Unset | None:
        """A copy of a stored weight can still be read in slices, and a copy of an unset one is initialised like it."""
        name = func.overloadpacket.__name__
        if name in _EMPTY:
            return Unset(None, Layout.of(result))
        if name not in ("clone", "_to_copy") or not _is_meta(args[0]):
            return None
        source = self.values_of(args[0])
        if isinstance(source.recipe, Call) or source.layout != source.recipe.layout:
            return None
        if isinstance(source.recipe, Unset):
            return Unset(source.recipe.name, Layout.of(result), (*source.recipe.earlier_dtypes, source.layout.dtype))
        if result.dtype == source.layout.dtype:
            return Stored(source.recipe.reader, Layout.of(result))
        dtypes = source.layout.dtype, result.dtype
        return Stored(functools.partial(_read_cast, source.recipe.reader, *dtypes), Layout.of(result))


class _ValuesThroughOperators(TorchFunctionMode):
    """Moves values to and from the meta device by operators, where torch would drop them unseen or refuse them."""

    def __init__(self, assigned: list[Extent]) -> None:
        super().__init__()
        self._assigned = assigned

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _GET_IS_META:
            return False  # Code such as `trunc_normal_` asks in order to skip its work, which would then be lost.
        if func is Tensor.numpy and _is_meta(args[0]) and not kwargs.get("force"):
            raise UsageError(f"adapt asks for a weight's memory as an array. Call cpu() for a copy. Or else: {REMEDY}")
        if func in _BY_ELEMENT and _is_meta(args[0]):
            return args[0].copy_(func(*tree_map_only(Tensor, Tensor.cpu, args)))
        if func in (Tensor.__getitem__, Tensor.__setitem__) and _is_meta(args[0]):
            index = tuple(map(_as_index, args[1])) if isinstance(args[1], tuple) else _as_index(args[1])
            assigned = (
                torch.as_tensor(each, dtype=args[0].dtype, device="cpu") if _is_number(each) else each
                for each in args[2:]
            )
            args = args[0], index, *assigned
        elif func == _SET_DATA and _is_meta(args[0]) != _is_meta(args[1]):
            self._assigned += filter(None, [extent_of(args[1])])
            args = args[0], args[1].detach().to(args[0].device)
        result = func(*args, **kwargs)
        if func in _FROM_DATA and _is_meta(result) and not (args and _is_meta(args[-1])):
            data = func(*args, **kwargs | {"device": "cpu"})
            return data.detach().to("meta").requires_grad_(data.requires_grad)
        return result


def _as_index(index: Any) -> Any:
    is_sequence = isinstance(index, list | tuple | range) or type(index).__name__ == "ndarray"
    if is_sequence and all(_is_number(each) for each in tree_leaves(list(index))):
        return torch.as_tensor(index, dtype=None if len(index) else torch.long, device="cpu")
    return index


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number)


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "meta"


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _reads_only_the_shape(func: Any) -> bool:
    name: str = func.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")


def _read_cast(read: Reader, source: torch.dtype, result: torch.dtype, target: Tensor, box: Box) -> None:
    part = torch.empty(box.shape, dtype=source, device="cpu")
    read(part, box)
    target.copy_(part.to(result))
