"""`load`: check everything first, and only then change the model, in place."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.checkpoint.folders import as_path
from shardwise.checkpoint.manifest import key_of
from shardwise.checkpoint.names import listed, original_name
from shardwise.checkpoint.optimizer_state import check_optimizer, restore_optimizer
from shardwise.checkpoint.reader import Checkpoint
from shardwise.checkpoint.saving import wait_for_background_save
from shardwise.checkpoint.subjects import Models, Optimizers, Subjects
from shardwise.checkpoint.together import Meet, meet_alone, this_rank, together, world_size
from shardwise.checkpoint.values import decode, parse_dtype
from shardwise.coordinator import meet
from shardwise.errors import CheckpointError


def load(path: str | os.PathLike[str], model: Models, optimizer: Optimizers = None) -> Any:
    """Load the checkpoint at `path` into the model and the optimizer, and return its `extra`.

    Every rank must call this, unless no model is sharded. The world size and the strategy may differ from those that
    saved, and a dict may name only some of what was saved. If the checkpoint is damaged or does not fit, every rank
    raises CheckpointError and nothing is changed. No code from the files is run.
    """
    folder = as_path(path)
    what = f'load("{folder}")'
    wait_for_background_save()
    subjects = Subjects.of(model, optimizer)
    sharded = any(isinstance(value, DTensor) for state in subjects.states.values() for value in state.values())
    peers: Meet = meet if sharded else meet_alone
    peers(what, None)
    with together(what, peers):
        checkpoint = Checkpoint(folder, this_rank(), world_size())
        unused = [key for label in subjects.states for key in _check_model(checkpoint, label, subjects.states[label])]
        unused += [key for label in subjects.optimizers for key in check_optimizer(checkpoint, label, subjects)]
        checkpoint.verify(*((this_rank(), world_size()) if sharded else (0, 1)))
        extra = checkpoint.value("extra")
    # A pipeline stage needs only some of the keys, but each key must be needed somewhere.
    if nowhere := set(unused).intersection(*peers(what, unused)):
        raise CheckpointError(
            f"{folder} holds {listed(sorted(nowhere))}, which the model or optimizer lacks. "
            "Build them as they were when the checkpoint was saved."
        )
    with together(what, peers), torch.no_grad():
        for label, module in subjects.models.items():
            _restore_model(checkpoint, label, module)
        for label in subjects.optimizers:
            restore_optimizer(checkpoint, label, subjects)
    return extra


def read_extra(path: str | os.PathLike[str]) -> Any:
    """Return a checkpoint's `extra` without loading or checking the rest. No other rank takes part."""
    folder = as_path(path)
    with together(f'read_extra("{folder}")', meet_alone):
        checkpoint = Checkpoint(folder, this_rank(), world_size())
        return decode(checkpoint.encoded("extra"), checkpoint.read_checked)


def _check_model(checkpoint: Checkpoint, label: str, state: dict[str, Any]) -> list[str]:
    """Raise unless the checkpoint can fill `state`. Return the keys that it holds beyond that."""
    saved = checkpoint.section("model", label)["names"]
    if missing := state.keys() - saved:
        raise CheckpointError(
            f"{checkpoint.folder} lacks {listed(key_of('model', label, name) for name in state if name in missing)}. "
            "Build the model as it was when the checkpoint was saved."
        )
    first_key: dict[int, str] = {}
    for name, value in state.items():
        key = key_of("model", label, name)
        if _is_filled_in_place(name, value):
            _check_tensor(checkpoint, key, value)
            if not _same_contents(checkpoint, key, first_key.setdefault(id(value), key)):
                raise CheckpointError(
                    f"the model ties {key!r} to {first_key[id(value)]!r}, but they differ in {checkpoint.folder}. "
                    "Build the model without the tie."
                )
    return [key_of("model", label, name) for name in saved if name not in state]


def _is_filled_in_place(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def _check_tensor(checkpoint: Checkpoint, key: str, target: Tensor) -> None:
    if key not in checkpoint.manifest.tensors:
        raise CheckpointError(f"{key!r} is a tensor in the model, but not in {checkpoint.folder}.")
    stored = checkpoint.tensor(key)
    dtype = parse_dtype(stored.dtype)
    castable = dtype == target.dtype or (dtype.is_floating_point and target.is_floating_point())
    if stored.shape != list(target.shape) or not castable:
        raise CheckpointError(
            f"{key!r} is {dtype} {stored.shape} in {checkpoint.folder}, but {target.dtype} {list(target.shape)} in the "
            "model. Build the model as it was when the checkpoint was saved."
        )
    if isinstance(target, nn.Parameter):
        checkpoint.require_one_version(key, target)


def _same_contents(checkpoint: Checkpoint, key: str, other: str) -> bool:
    if checkpoint.tensor(key).chunks == checkpoint.tensor(other).chunks:
        return True
    return torch.equal(checkpoint.read(key), checkpoint.read(other))


def _restore_model(checkpoint: Checkpoint, label: str, model: nn.Module) -> None:
    state = model.state_dict(keep_vars=True)
    filled: set[int] = set()
    for name, value in state.items():
        key = key_of("model", label, original_name(name))
        if not _is_filled_in_place(name, value):
            state[name] = checkpoint.value(key)
        elif id(value) not in filled:
            checkpoint.read_into(value, key)
            filled.add(id(value))
    # The model's own tensors are loaded already. This serves extra state, and modules that react to loading.
    model.load_state_dict(state)
