"""From what `adapt` did on the meta device to a reader for each weight of the model that it returned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise._torch import is_wrapper_subclass, plain_leaves
from shardwise.checkpoint.format.arrays import Reader
from shardwise.checkpoint.state.boxes import Box, local
from shardwise.checkpoint.state.names import listed
from shardwise.checkpoint.state.subclasses import with_inner_tensors
from shardwise.errors import ShardwiseError, UsageError
from shardwise.wrap.adapt.recipes import Layout, Stored, Unset, Values, compute
from shardwise.wrap.adapt.recording import REMEDY, Recording
from shardwise.wrap.initialise import peft_configs
from shardwise.wrap.weights import Pieces, QuantisedReader, Sources, collect


def adapted(
    model: nn.Module, adapt: Callable[[Any], nn.Module], stored: dict[Tensor, Reader], pieces: Callable[[], Pieces]
) -> tuple[nn.Module, Sources]:
    """Call `adapt`. Return its model, and where that model's meta tensors get their values. It does not communicate.

    `pieces` is called only when a weight is read, which all ranks of the mesh do together.
    """
    recording = Recording({weight.name: weight.original for weight in collect(model)}, stored)
    try:
        with recording.running():
            result = adapt(model)
    except ShardwiseError:
        raise
    except RuntimeError as error:
        raise UsageError(f"adapt failed on the model, which is on the meta device: {error} {REMEDY}") from error
    if not isinstance(result, nn.Module):
        raise TypeError(f"adapt must return the model to shard, not {type(result).__name__}")
    _refuse_adapters_that_skip_work(result)
    sources = Sources()
    for weight in collect(result):
        tensor = weight.original
        if not tensor.is_meta or isinstance(tensor, DTensor):
            continue
        origin = local(tensor)
        parts = [recording.values_of(leaf, repr(weight.name)) for leaf in plain_leaves(origin)]
        if any(isinstance(part.recipe, Unset) and part.layout == part.recipe.layout for part in parts):
            if not weight.is_parameter and isinstance(parts[0].recipe, Unset):
                sources.earlier_dtypes[tensor] = parts[0].recipe.earlier_dtypes
            continue  # `shard` initialises it.
        if lacking := next(filter(None, (part.lacks for part in parts)), None):
            if is_wrapper_subclass(origin):
                continue  # `shard` initialises it, and quantises it then.
            raise UsageError(
                f"adapt computes {weight.name!r} from {lacking!r}, which the files lack, so it gets its values only "
                f"afterwards. Overwrite it whole, or edit it in init_fn. Or else: {REMEDY}"
            )
        recipe = parts[0].recipe
        if not is_wrapper_subclass(origin) and isinstance(recipe, Stored) and parts[0].layout == recipe.layout:
            sources.readers[tensor] = recipe.reader
            continue
        computed = _Computed(weight.name, origin, parts, pieces)
        sources.readers[tensor] = QuantisedReader(computed.whole) if is_wrapper_subclass(origin) else computed.read
        sources.computed.append(weight.name)
        if all(part.is_new for part in parts):
            sources.new.add(tensor)
    return result, sources


def _refuse_adapters_that_skip_work(model: nn.Module) -> None:
    """These look at a weight's device, and on the meta device make up their first values or leave them for later."""
    for name, config in peft_configs(model).items():
        variants = [key for key in ("kasa_config", "monteclora_config") if getattr(config, key, None)]
        if kind := "DeLoRA" if config.peft_type == "DELORA" else listed(variants):
            raise UsageError(f"the adapter {name!r}, with {kind}, cannot start on the meta device. {REMEDY}")


@dataclass(frozen=True)
class _Computed:
    """A weight that `adapt` made or edited. The mesh's first rank computes it, since ranks' seeds may differ."""

    name: str
    like: Tensor
    parts: list[Values]
    pieces: Callable[[], Pieces]

    def read(self, target: Tensor, box: Box) -> None:
        target.copy_(box.of(self.whole()))

    def whole(self) -> Tensor:
        pieces, failure = self.pieces(), None
        parts = plain_leaves(self.like)
        if pieces.is_first_rank:
            try:
                parts = compute(self.parts)
            except Exception as error:  # The other ranks are waiting for the values, and must hear of it.
                failure = error
        if pieces.first_ranks(torch.tensor(failure is not None)):
            cause = failure or "see the first rank's error."
            raise UsageError(f"what adapt does to {self.name!r} failed on the real values: {cause}") from failure
        received = [pieces.first_ranks(part).cpu() for part in parts]
        if not is_wrapper_subclass(self.like):
            return received[0]
        by_part = dict(zip(map(_place, plain_leaves(self.like)), received, strict=True))
        return with_inner_tensors(self.like, lambda part: by_part[_place(part)])


def _place(tensor: Tensor) -> object:
    return tensor.untyped_storage(), Layout.of(tensor)
