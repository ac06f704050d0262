"""Find tensors of a model that share memory with a trainable weight, which sharding would copy."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwise._torch.extents import Extent, extent_of
from shardwise.engine.setup.registry import Registry
from shardwise.errors import UsageError


def refuse_shared_memory(
    modules: Sequence[nn.Module], ignored: set[int], registry: Registry, device: torch.device
) -> None:
    """`ignored` has the ids of the parameters that stay as they are."""
    weights: dict[int, tuple[str, Extent, bool]] = {}
    for name, tensor in _tensors_in(modules, device):
        param = registry.param_holding(tensor)
        is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad and id(tensor) not in ignored
        if (extent := extent_of(tensor) if param is None else param.origin) is not None:
            weights.setdefault(id(param or tensor), (name, extent, is_trained))
    ordered = sorted(weights.values(), key=lambda each: (each[1].storage.cdata, each[1].start))
    earlier: list[tuple[str, Extent, bool]] = []
    for name, extent, is_trained in ordered:
        earlier = [each for each in earlier if each[1].spans(extent)]
        for other, theirs, is_other_trained in earlier:
            if (is_trained or is_other_trained) and extent.overlaps(theirs):
                raise UsageError(
                    f"{name} shares its memory with {other}, and sharding would part them. To tie two weights, give "
                    "both modules the same Parameter. To keep them apart, make one a clone()."
                )
        earlier.append((name, extent, is_trained))


def _tensors_in(modules: Sequence[nn.Module], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    for path, module in itertools.chain.from_iterable(each.named_modules() for each in modules):
        # A hook may set its attribute anew before each forward, as that of `spectral_norm` does.
        attributes = {} if module._forward_pre_hooks else vars(module)
        for name, each in (*module._parameters.items(), *module._buffers.items(), *attributes.items()):
            # Moving a model to its device parts a buffer from a weight, also without sharding.
            if isinstance(each, nn.Parameter) or (isinstance(each, Tensor) and each.device == device):
                yield f"{path}.{name}".lstrip("."), each
