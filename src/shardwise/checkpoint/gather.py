"""Bring whole tensors to rank 0, one at a time."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.checkpoint.boxes import as_bytes, box_of, is_first_replica, local, without_partial
from shardwise.checkpoint.names import state_at_rest
from shardwise.checkpoint.together import digest, this_rank, together
from shardwise.coordinator import meet
from shardwise.errors import DivergenceError


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return a copy of the whole state dict on rank 0's CPU, and an empty dict on other ranks.

    Every rank must call this. The names are those of the model with no wrapper, tied names share one tensor, and
    buffers are rank 0's. Rank 0 needs room for the whole model; `export` and `save` do not.
    """
    what = "full_state_dict()"
    state = agreed_state(model, what)
    copies: dict[int, Any] = {}
    for value in state.values():
        if id(value) not in copies:
            copies[id(value)] = whole_on_rank_0(value, what) if isinstance(value, Tensor) else value
    return {name: copies[id(value)] for name, value in state.items()} if this_rank() == 0 else {}


def agreed_state(model: nn.Module, what: str) -> dict[str, Any]:
    """The model's state at rest, once it is certain that all ranks would gather the same tensors."""
    with together(what):
        state = state_at_rest(model)
    mine = digest([[name, list(v.shape), str(v.dtype)] for name, v in state.items() if isinstance(v, Tensor)])
    digests = meet(what, mine)
    if others := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
        raise DivergenceError(
            f"{what}: rank {others[0]} passed a model whose names, shapes or dtypes differ from rank 0's. "
            "To join pipeline stages, call shardwise.save() and run `shardwise export` on the checkpoint."
        )
    return state


def whole_on_rank_0(tensor: Tensor, what: str) -> Tensor:
    """A whole CPU copy on rank 0; a meta tensor of that shape on the other ranks, which must call this too."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if this_rank() == 0 else "meta")
    meet(f"{what}, gathering", None)  # Sends and receives have no diagnosis for a rank that never comes.
    if not isinstance(tensor, DTensor):
        return whole.copy_(local(tensor)) if this_rank() == 0 else whole
    tensor = without_partial(tensor)
    assert isinstance(tensor, DTensor)
    ranks = tensor.device_mesh.mesh.flatten().tolist()
    if 0 not in ranks:
        return whole
    if this_rank() != 0:
        if is_first_replica(tensor) and local(tensor).numel():
            dist.send(as_bytes(local(tensor).to(wire_device()).contiguous()), dst=0)
        return whole
    coordinates = itertools.product(*map(range, tensor.device_mesh.shape))
    for rank, coordinate in zip(ranks, map(list, coordinates), strict=True):
        part = box_of(tensor, coordinate).of(whole)
        if is_first_replica(tensor, coordinate) and part.numel():
            if rank == 0:
                part.copy_(local(tensor))
            else:
                _receive(part, rank)
    return whole


def wire_device() -> torch.device:
    """Where a tensor must be for the default process group to send it."""
    accelerator = torch.accelerator.current_accelerator()
    return torch.device("cpu") if accelerator is None or "cpu:" in dist.get_backend_config() else accelerator


def _receive(part: Tensor, rank: int) -> None:
    device = wire_device()
    in_place = part.is_contiguous() and device.type == "cpu"
    landing = part if in_place else torch.empty(part.shape, dtype=part.dtype, device=device)
    dist.recv(as_bytes(landing), src=rank)
    if not in_place:
        part.copy_(landing)
