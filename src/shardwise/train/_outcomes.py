"""How a training step can end."""

from dataclasses import dataclass

from shardwise.errors import ShardwiseError


class NonFiniteError(ShardwiseError):
    """The loss or the gradient of a step is NaN or infinite. The step was not applied."""


@dataclass(frozen=True)
class StepResult:
    """One optimizer step. Everything but `seconds` is equal on all ranks."""

    step: int  # counted from 1
    loss: float  # the mean over all ranks' samples; NaN if there were none, or the caller ran backward itself
    count: float  # samples or tokens, over all ranks
    metrics: dict[str, float]  # means of what `loss_fn` returned beside the loss
    grad_norm: float | None  # before clipping; None with `step_in_backward`
    lr: float  # of the first parameter group
    skipped: bool  # the weights did not change: a non-finite value, or nothing to count
    seconds: float
