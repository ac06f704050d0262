"""The autograd engine's state, and what the nodes of a graph have saved."""

import atexit
import functools
import operator
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed.fsdp
import torch.utils.checkpoint
from torch import Tensor, nn

from shardwise._torch.modes import never_traced

next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_reaches_all_leaves() -> bool:
    """False within `autograd.grad` and `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


# The callbacks that autograd still holds.
_queued: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()


def call_after_backward(callback: Callable[[], None]) -> None:
    _queued.add(queued := functools.partial(callback))
    torch.autograd.Variable._execution_engine.queue_callback(queued)


@atexit.register
def _let_autograd_finish() -> None:
    """A device's autograd thread frees a backward's Python objects after `backward()` has returned.

    If the interpreter is shutting down by then, the process aborts. The callbacks are the first of those objects to
    go, so one more pause follows them.
    """
    deadline = time.monotonic() + 2
    while _queued and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.02)


def accumulator_of(leaf: Tensor) -> Any:
    """The node that adds to the tensor's `.grad`. It is made if no graph has one, and lives while it is referred to."""
    with torch.inference_mode(False), torch.enable_grad():
        return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def current_pack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def saving_attributes(node: Any) -> tuple[str, ...]:
    """The names under which a node may have saved tensors. A node written in C++ outside torch shows none."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    return ("_raw_saved_tensors",) if is_python else _saving_attributes(node.__class__)


@functools.cache
def _saving_attributes(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def map_saved_tensors(function: Callable[[Any], Any]) -> None:
    """Pass each of `ctx.saved_tensors` through the function, for all custom functions."""
    read = vars(torch._C._FunctionBase)["saved_tensors"].__get__
    mapped = never_traced(lambda ctx: tuple(map(function, read(ctx))))
    torch.autograd.function.BackwardCFunction.saved_tensors = property(mapped)  # type: ignore[assignment]


def cached_by_checkpoint(value: Any) -> Any:
    """The tensor, if this is an entry in selective checkpointing's cache, which is read only in a recomputation."""
    return value.val if type(value) is torch.utils.checkpoint._VersionWrapper else None


def saved_under(node: Any, name: str) -> tuple[Any, ...]:
    """Autograd's records, each with `data`, `unpack_hook` and `register_hooks`."""
    try:
        saved = getattr(node, name)
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        return ()  # A backward within the forward has freed them.
    return saved if type(saved) is tuple else (saved,)


@dataclass(frozen=True)
class Lookup:
    """What an embedding's node has saved. It must not hold the node, on which it will hang."""

    indices: Tensor
    row_count: int
    padding: int

    @classmethod
    def of(cls, node: Any) -> "Lookup | None":
        """None unless the node is a lookup whose gradient is the plain sum for each row."""
        if node.name() != "EmbeddingBackward0" or node._saved_scale_grad_by_freq:
            return None
        indices, rows, padding = node._saved_indices, node._saved_weight_sym_argsize_0, node._saved_padding_idx
        # For no padding, the node reports -1 as an unsigned number.
        return cls(indices, rows, padding if padding < rows else -1)

    def rows(self, gradient: Tensor) -> Tensor:
        """The weight's gradient, as a sparse tensor."""
        indices, gradient = self.indices.reshape(-1), gradient.reshape(self.indices.numel(), gradient.shape[-1])
        sparse = torch.ops.aten.embedding_backward(gradient, indices, self.row_count, self.padding, False, True)
        return cast(Tensor, sparse.coalesce())


def add_sparse(first: Tensor, second: Tensor) -> Tensor:
    """For coalesced tensors. `+` lacks some dtypes, and in torch 2.11 the public constructor always warns."""
    indices, values = torch.cat([first.indices(), second.indices()], 1), torch.cat([first.values(), second.values()])
    return cast(Tensor, torch.ops.aten._sparse_coo_tensor_unsafe(indices, values, first.shape).coalesce())


def with_module(hook: Callable[..., None], module: nn.Module) -> Callable[..., None]:
    """A hook for loading a state dict that is given its module. It holds that weakly, and follows a copy of it."""
    return cast("Callable[..., None]", nn.modules.module._WrappedHook(hook, module))


def calls_running(module: nn.Module) -> int:
    """How many calls of the module are on this thread's stack."""
    frame: Any = sys._getframe()
    count = 0
    while frame is not None:
        count += frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module
        frame = frame.f_back
    return count
