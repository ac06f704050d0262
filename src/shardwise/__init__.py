"""Fully sharded data-parallel training for PyTorch."""

from shardwise import testing
from shardwise.errors import (
    CheckpointError,
    DataError,
    DivergenceError,
    RankFailedError,
    ShardwiseError,
    UsageError,
    WaitTimeoutError,
)

__all__ = [
    "CheckpointError",
    "DataError",
    "DivergenceError",
    "RankFailedError",
    "ShardwiseError",
    "UsageError",
    "WaitTimeoutError",
    "testing",
]
