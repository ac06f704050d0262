"""A training loop for any model, and in `finetune` the language-model job that `shardwise train` runs on it."""

from shardwise.train._feed import Batches
from shardwise.train._outcomes import NonFiniteError, StepResult
from shardwise.train._trainer import Trainer

__all__ = ["Batches", "NonFiniteError", "StepResult", "Trainer"]
