"""Match the tensors in a pretrained model's files to the model's names, by transformers' own rules."""

import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.arrays import StoredArray
from shardwise.checkpoint.boxes import Box
from shardwise.wrap.weights import Reader


@dataclass(frozen=True)
class Match:
    shape: tuple[int, ...]
    reader: Reader


def match_names(model: Any, stored: dict[str, StoredArray]) -> dict[str, Match]:
    """Each stored tensor under its name in the model. The model may lack some of these names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    state, prefix = model.state_dict(), model.base_model_prefix
    matches: dict[str, Match] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):  # Experts are stacked in this order: 2 before 10.
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is None or name not in state:
            matches[name] = Match(stored[key].shape, stored[key].read_into)
        else:
            rule = [rule for rule in converters if pattern in rule.source_patterns][-1]
            conversions.setdefault(name, _Conversion(model, rule, name, [])).inputs.append((key, pattern, stored[key]))
    for conversion in conversions.values():
        outputs = conversion.run(lambda array: torch.empty(array.shape, dtype=array.dtype, device="meta"))
        for name, tensor in outputs.items():
            matches[name] = Match(tuple(tensor.shape), functools.partial(conversion.read_into, name))
    # `export` and `save_pretrained` undo these.
    model._weight_conversions = [rule for rule in rules if rule.was_used()]
    return matches


@dataclass
class _Conversion:
    """Stored tensors that transformers fuses, splits or transposes. Each rank reads them whole."""

    model: Any
    rule: Any
    name: str
    inputs: list[tuple[str, str, StoredArray]]

    def run(self, read: Callable[[StoredArray], Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self.rule)
        for key, pattern, array in self.inputs:
            rule.add_tensor(self.name, key, pattern, functools.partial(read, array))
        outputs = rule.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}

    def read_into(self, name: str, target: Tensor, box: Box) -> None:
        target.copy_(box.of(self.run(StoredArray.read)[name]))


def worth_reporting(model: Any, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
    """Leave out the names that the model's class expects to be absent, or to be left over from older versions."""

    def without(names: list[str], patterns: Any) -> list[str]:
        return [name for name in names if not any(re.search(pattern, name) for pattern in patterns or ())]

    computed = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return (
        without(missing, model._keys_to_ignore_on_load_missing),
        without(unexpected, [*(model._keys_to_ignore_on_load_unexpected or ()), *computed]),
    )
