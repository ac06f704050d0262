"""The one interface to an accelerator's streams and events. Tests replace it to check the order of accesses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class Streams:
    """The streams of one CUDA device, or of another accelerator with the same module interface."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)

    def new_stream(self) -> Any:
        # At high priority a transfer starts beside the computation instead of behind it.
        return self._module.Stream(self._device, priority=-1)

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        with self._module.device(self._device), self._module.stream(stream):
            yield

    def record(self) -> Any:
        """An event that marks all work queued so far on the current stream."""
        return self._module.current_stream(self._device).record_event()

    def wait(self, event: Any) -> None:
        """Order later work on the current stream after the event. The host does not block."""
        self._module.current_stream(self._device).wait_event(event)

    def block_host(self, event: Any) -> None:
        event.synchronize()


def streams_of(device: torch.device) -> Streams | None:
    """None for a device whose operations are complete when they return."""
    return None if device.type in ("cpu", "meta") else Streams(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the current stream is being recorded into a graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
