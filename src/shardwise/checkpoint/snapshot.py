"""Decide what this rank writes to a checkpoint."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.checkpoint import hub_format
from shardwise.checkpoint.arrays import memory_of
from shardwise.checkpoint.boxes import Box, box_of, is_first_replica, local, without_partial
from shardwise.checkpoint.manifest import Manifest, StoredTensor, key_of, private_key
from shardwise.checkpoint.subjects import Subjects
from shardwise.checkpoint.together import digest, this_rank, together, world_size
from shardwise.checkpoint.values import Location, dtype_name, encode
from shardwise.coordinator import meet


@dataclass(frozen=True)
class Piece:
    """A tensor to write, under several keys if it is tied."""

    keys: list[str]
    box: Box
    data: Tensor


class Snapshot:
    """This rank's share of a checkpoint. It refers to the live tensors until `detach` is called."""

    def __init__(self, save_id: str, subjects: Subjects, extra: Any) -> None:
        self.share = Manifest(save_id, world_size())
        self.pieces: list[Piece] = []
        self._tensors: dict[str, tuple[Location, Tensor]] = {}
        for label, state in subjects.states.items():
            description = dataclasses.asdict(hub_format.describe(subjects.models[label]))
            self.share.models[label] = {"names": list(state), "export": description}
            for name, value in state.items():
                self._add(("model", label, name), value)
        for label in subjects.optimizers:
            self._add_optimizer(label, subjects)
        self._add(("extra",), extra)

    def choose_pieces(self, what: str) -> None:
        """Give each byte one writer. All ranks call this together."""
        with together(what):
            plain = {key: tensor for key, (_, tensor) in self._tensors.items() if not isinstance(tensor, DTensor)}
            fingerprints = {key: _fingerprint(tensor) if world_size() > 1 else "" for key, tensor in plain.items()}
        plain_keys = _plain_keys_to_write(fingerprints, what)
        pieces: dict[int, Piece] = {}
        for key, (location, original) in self._tensors.items():
            tensor = without_partial(original)
            if isinstance(tensor, DTensor):
                box = box_of(tensor)
                writes = is_first_replica(tensor) and box.numel > 0
            elif key not in plain_keys:
                continue
            else:
                box, writes = Box.whole(tensor.shape), tensor.numel() > 0
                if plain_keys[key] != key:
                    key, location = plain_keys[key], (f"rank-{this_rank()}", *location)
            distributed = isinstance(tensor, DTensor)
            self.share.tensors[key] = StoredTensor(location, dtype_name(tensor.dtype), [*tensor.shape], distributed, [])
            if writes:
                pieces.setdefault(id(original), Piece([], box, local(tensor))).keys.append(key)
        self.pieces = list(pieces.values())
        self._tensors.clear()

    def detach(self) -> None:
        """Copy the pieces to host memory, so that training may go on while they are written."""
        self.pieces = [dataclasses.replace(piece, data=packed(piece.data, copy=True)) for piece in self.pieces]

    def _add(self, location: Location, value: Any) -> None:
        key = key_of(*location)
        if key in self.share.values or key in self._tensors:
            raise ValueError(f"two things would be saved under the key {key!r}. Give them other names.")
        encoded = encode(value, tuple(part for part in location if part != ""), self._keep)
        if location[0] != "model" or encoded != {"tensor": key}:
            self.share.values[key] = encoded

    def _keep(self, location: Location, tensor: Tensor) -> str:
        key = key_of(*location)
        data = local(tensor)
        if data.layout != torch.strided or data.is_quantized or data.is_meta or type(data) is not Tensor:
            raise TypeError(
                f"cannot save {key}: a checkpoint holds only dense tensors with data, and this is {data!r:.60}"
            )
        while key in self._tensors:  # {"a.b": x} and {"a": {"b": y}} flatten alike.
            key += "'"
        self._tensors[key] = (location, tensor)
        return key

    def _add_optimizer(self, label: str, subjects: Subjects) -> None:
        optimizer, groups = subjects.optimizers[label], subjects.groups[label]
        self.share.optimizers[label] = {"class": type(optimizer).__name__, "groups": [list(group) for group in groups]}
        state_dict = dict(optimizer.state_dict())
        state = dict(state_dict.pop("state"))
        for index, (options, names) in enumerate(zip(state_dict.pop("param_groups"), groups, strict=True)):
            settings = {key: value for key, value in options.items() if key not in ("params", "param_names")}
            self._add(("optimizer", label, "param_groups", index), settings)
            for position, name in zip(options["params"], names, strict=True):
                if position in state:
                    self._add(("optimizer", label, "state", name), state.pop(position))
        self._add(("optimizer", label, "other"), state_dict | {"state": state})


def packed(tensor: Tensor, copy: bool = False) -> Tensor:
    """The tensor in host memory of exactly its size, row-major: what `torch.save` writes is then just its elements."""
    exact = tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    if exact and not (copy or tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _fingerprint(tensor: Tensor) -> str:
    data = packed(local(tensor))
    return f"{dtype_name(data.dtype)}{list(data.shape)}{zlib.crc32(memory_of(data))}"


def _plain_keys_to_write(fingerprints: dict[str, str], what: str) -> dict[str, str]:
    """The first rank that has a plain tensor writes it. A rank whose copy differs keeps that under a key of its own."""
    rank = this_rank()
    if len(set(meet(what, digest(fingerprints)))) == 1:
        earlier = [fingerprints] if rank else []
    else:
        earlier = meet(what, fingerprints)[:rank]
    keys = {}
    for key, mine in fingerprints.items():
        first = next((theirs[key] for theirs in earlier if key in theirs), None)
        if first != mine:
            keys[key] = key if first is None else private_key(rank, key)
    return keys
