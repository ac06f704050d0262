"""Whole tensors that were assigned to `.data` of a sharded one.

Unsharded, the two would share memory from then on. A shard can only be a copy of a part, so a later write to the
source, such as an optimizer's step on one flat buffer of all weights, would never reach it. That write is refused.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine.tensors.protocol import SOURCE, name_of
from shardwise.errors import UsageError
from shardwise.transport.streams import is_capturing


class _Source:
    """It lives in the target's attributes, and does not keep the source's memory alive."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self._storage = name, weakref.ref(tensor.untyped_storage())
        self._nbytes, self._dtype = tensor.untyped_storage().nbytes(), tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._checksum, self._looks = self._sum(tensor.untyped_storage()), 0

    def storage(self) -> torch.UntypedStorage | None:
        """None once the source has been freed."""
        storage = self._storage()
        return storage if storage is not None and storage.nbytes() == self._nbytes else None

    def was_written(self, storage: torch.UntypedStorage) -> bool:
        """Fused optimizers and `.data` move no version, so it takes a checksum: on look 1, 2, 4, 8 and so on."""
        if is_capturing(storage.device):
            return False
        self._looks += 1
        return self._looks.bit_count() == 1 and not torch.equal(self._sum(storage), self._checksum)

    def _sum(self, storage: torch.UntypedStorage) -> Tensor:
        with torch.no_grad(), _torch.unobserved():
            tensor = torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)
            return tensor.contiguous().view(-1).view(getattr(torch, f"int{8 * min(tensor.itemsize, 8)}")).sum()


watched: weakref.WeakSet[_Source] = weakref.WeakSet()


def watch(target: Tensor, source: Tensor | None) -> None:
    """`target` has taken a copy of `source`, or with None, memory that it does share."""
    vars(target).pop(SOURCE, None)
    is_plain = type(source) in (Tensor, torch.nn.Parameter)
    if (
        source is not None
        and is_plain
        and not source.is_meta
        and not _torch.share_storage(source, _torch.get_local(target))
    ):
        vars(target)[SOURCE] = _Source(name_of(target), source)
        watched.add(vars(target)[SOURCE])


def check_unwritten(holds_a_shard: Callable[[torch.UntypedStorage], bool]) -> None:
    """`full_tensor()` stands for a copy, although for a replicated parameter it is the parameter's own memory."""
    written = []
    for source in list(watched):
        if (storage := source.storage()) is None:
            watched.discard(source)
        elif source.was_written(storage):
            watched.discard(source)
            written += [] if holds_a_shard(storage) else [source.name]
    if written:
        raise UsageError(
            f"the tensor that was assigned to .data of {min(written)} has been written to since. A shard cannot share "
            "a whole tensor's memory, so it has missed that write. Assign the tensor again after each write, and give "
            "the optimizer the model's own parameters. To take only the values, use copy_ or assign a clone()."
        )
