"""Dispatch modes and the compiler: watching operators, and keeping the engine's own out of sight."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed.fsdp
from torch._C._dynamo import eval_frame
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves


def shapes_only() -> "torch._subclasses.FakeTensorMode":
    """A context in which tensors have no data, yet kernels are chosen as on their device (unlike on `meta`)."""
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # It logs what it also raises.
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


class OperatorWatcher(TorchDispatchMode):
    """While entered, calls `before(operator, tensors, written)` ahead of every ATen operator.

    `tensors` are its tensor arguments, and `written` those among them that it changes.
    """

    def __init__(self, before: Callable[[str, list[torch.Tensor], list[torch.Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            found = [item for item in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(item)]
            tensors += found
            if argument.alias_info and argument.alias_info.is_write:
                written += found
        self._before(func.overloadpacket.__name__, tensors, written)
        return func(*args, **kwargs)


no_torch_function = torch._C.DisableTorchFunctionSubclass
torch_function_is_on = torch._C._is_torch_function_enabled
with_torch_function = torch._C._EnableTorchFunction


def call_without_grad(function: Callable[[], None]) -> None:
    """`torch.no_grad()` takes six calls in Python, and a step needs this for every transfer."""
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        function()
    finally:
        torch._C._set_grad_enabled(was_enabled)


# The public forms of these two look the device up in Python on every call.
current_stream: Callable[[int], torch.Stream] = torch._C._accelerator_getStream
cuda_is_capturing: Callable[[], bool] = torch.cuda.graphs._cuda_isCurrentStreamCapturing  # type: ignore[attr-defined]

_UNCHANGED = contextlib.nullcontext()


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Step out of whatever the model's forward runs under that would claim the engine's own operations.

    `torch.func` would wrap new buffers, and inference mode would leave them read-only. Selective checkpointing
    replays a forward's operations by count, and a gather is not repeated in recompute.
    """
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return _step_out()
    return _step_out() if torch.is_inference_mode_enabled() else _UNCHANGED


@contextlib.contextmanager
def _step_out() -> Iterator[None]:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    replays = any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)
    with (
        _python_dispatch._disable_current_modes() if replays else _UNCHANGED,
        temporarily_clear_interpreter_stack(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Keep Dynamo out of a function and of all that it calls."""
    return cast(Function, torch.compiler.disable(function))


def never_traced(function: Function) -> Function:
    """The same at no cost in each call, for a function that only torch's C++ calls, so that Dynamo cannot inline it."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


profiler_is_on = torch._C._autograd._profiler_enabled
