"""Batches of any type: move one to a device, count its samples."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with its tensors on `device`, in containers of the same types."""
    if all(tensor.device == device for tensor in _tensors(batch)) and not hasattr(batch, "to"):
        return batch
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    record = copy.copy(batch)
    for field in dataclasses.fields(batch):
        object.__setattr__(record, field.name, to_device(getattr(batch, field.name), device))
    return record


def count_samples(batch: Any) -> int:
    """The length of the first tensor in `batch`."""
    for tensor in _tensors(batch):
        if tensor.ndim:
            return len(tensor)
    raise TypeError(
        f"cannot tell how many samples a batch of type {type(batch).__name__} holds, as no tensor was found in it. "
        "Give the Trainer a count_fn."
    )


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        yield from _tensors(list(batch.values()))
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(batch):
        yield from _tensors([getattr(batch, field.name) for field in dataclasses.fields(batch)])
