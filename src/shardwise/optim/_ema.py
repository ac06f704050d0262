"""An exponential moving average of a model's weights, sharded as the model is."""

import copy

import torch
from torch import nn

from shardwise._torch import foreach_lerp_
from shardwise.fsdp import reshard_all
from shardwise.optim._shards import local


class EMA:
    """Keeps in `module` a copy of `model` whose weights follow `average = decay * average + (1 - decay) * weight`.

    The average starts at the weights that the model has now. `module` is a sharded model in evaluation mode, like any
    other: call it, save it, export it. Buffers and integer weights are copied, not averaged. An update moves no data
    between ranks.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must lie between 0 and 1, got {decay}")
        reshard_all(model)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and 0 < 1 - decay < torch.finfo(parameter.dtype).eps:
                raise ValueError(
                    f"decay={decay} is too close to 1 for {name}, which is stored in {parameter.dtype}: rounding would "
                    'freeze its average. Keep the weights in float32, as shard(model, precision="bf16") does.'
                )
        self.decay = decay
        self._model = model
        self.module = copy.deepcopy(model).requires_grad_(False).eval()
        self.module.zero_grad()

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the model's weights. Call it after each optimizer step, on every rank."""
        reshard_all(self._model)
        reshard_all(self.module)
        averages, weights = [], []
        for average, weight in zip(self.module.parameters(), self._model.parameters(), strict=True):
            if weight.is_floating_point() or weight.is_complex():
                averages.append(local(average))
                weights.append(local(weight))
            else:
                local(average).copy_(local(weight))
        if averages:
            foreach_lerp_(averages, weights, 1 - self.decay)
        for kept, buffer in zip(self.module.buffers(), self._model.buffers(), strict=True):
            local(kept).copy_(local(buffer))
