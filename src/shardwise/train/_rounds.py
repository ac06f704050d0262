"""Weigh each rank's micro-batches so that together they give the mean over all ranks' samples.

All ranks must run the model equally often. A rank that has run out repeats a micro-batch of the same step with weight
zero: one of its own, or another rank's if it has none. So it needs no made-up input, and touches no parameter that the
step would not have touched anyway.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.coordinator import meet
from shardwise.train._batch import to_device


@dataclass(frozen=True)
class Round:
    """One forward on this rank. `count` is 0 for a repeated batch; `weight` multiplies the loss before backward."""

    batch: Any
    count: float
    weight: float


def plan_rounds(what: str, batches: Sequence[Any], count_fn: Callable[[Any], Any]) -> list[Round]:
    """Equally many rounds on every rank; none if no rank has anything to count."""
    counted = [(batch, float(count_fn(batch))) for batch in batches]
    everyone: list[list[float]] = meet(what, [count for _, count in counted if count != 0])
    for rank, counts in enumerate(everyone):
        if not all(0 < count < math.inf for count in counts):
            raise ValueError(f"count_fn must return a finite number, 0 or more; on rank {rank} it returned {counts}")
    total = sum(map(sum, everyone))
    if not total:
        return []
    # The engine averages gradients over ranks, which the factor undoes.
    rounds = [Round(batch, count, count * len(everyone) / total) for batch, count in counted if count]
    spare = rounds[0].batch if rounds else None
    if not all(everyone):
        lender = next(rank for rank, counts in enumerate(everyone) if counts)
        parcel = [to_device(spare, torch.device("cpu"))]
        dist.broadcast_object_list(parcel, src=lender)
        spare = spare if rounds else parcel[0]
    return rounds + [Round(spare, 0, 0)] * (max(map(len, everyone)) - len(rounds))


class KeptBuffers:
    """The buffers as they are now, to undo what a repeated or a skipped batch does to running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._kept = [
            (module, name, buffer, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, value in self._kept:
            setattr(module, name, buffer.copy_(value))


@dataclass(frozen=True)
class Means:
    """Averages over all ranks' samples. With nothing counted, `loss` is NaN."""

    loss: float
    count: float
    metrics: dict[str, float]


class Tally:
    """This rank's losses and metrics, each weighted by its batch's count."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, output: Any, count: float) -> torch.Tensor:
        """Record what `loss_fn` returned, and give back the loss."""
        loss, metrics = output if isinstance(output, tuple) and len(output) == 2 else (output, {})
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not isinstance(metrics, Mapping):
            got = (
                f"a tensor of shape {tuple(loss.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
            )
            raise TypeError(f"loss_fn must return the batch's mean loss, or (that, a dict of metrics); got {got}")
        for name, value in {**metrics, "loss": loss}.items() if count else ():
            mean = torch.as_tensor(value.detach() if isinstance(value, torch.Tensor) else value, dtype=torch.float64)
            if mean.numel() != 1:
                raise TypeError(f"loss_fn's metric {name!r} must be one number, its mean over the batch")
            self._sums[name] = mean.reshape(()).to(loss.device) * count + self._sums.get(name, 0)
            self._counts[name] += count
        return loss

    def means(self, what: str) -> Means:
        """Meet the other ranks; the result is the same on all, to the last bit."""
        mine = {name: [total.item(), self._counts[name]] for name, total in self._sums.items()}
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for theirs in meet(what, mine):
            for name, (total, count) in theirs.items():
                sums[name] += total
                counts[name] += count
        metrics = {name: sums[name] / counts[name] for name in sums}
        return Means(metrics.pop("loss", math.nan), counts["loss"], metrics)
