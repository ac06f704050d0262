"""Fully sharded data-parallel training for PyTorch."""

from shardwise import optim, testing
from shardwise.buffer import DBuffer
from shardwise.errors import (
    CheckpointError,
    DataError,
    DivergenceError,
    RankFailedError,
    ShardwiseError,
    UsageError,
    WaitTimeoutError,
)
from shardwise.fsdp import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    ReplicateModule,
    UnshardHandle,
    fully_shard,
    gathered,
    no_sync,
    register_fsdp_forward_method,
    replicate,
    share_comm_ctx,
    stats,
)
from shardwise.optim import clip_grad_norm_
from shardwise.train import Batches, NonFiniteError, StepResult, Trainer
from shardwise.world import World, init

__all__ = [
    "Batches",
    "CPUOffloadPolicy",
    "CheckpointError",
    "DBuffer",
    "DataError",
    "DataParallelMeshDims",
    "DivergenceError",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "NonFiniteError",
    "OffloadPolicy",
    "RankFailedError",
    "ReplicateModule",
    "ShardwiseError",
    "StepResult",
    "Trainer",
    "UnshardHandle",
    "UsageError",
    "WaitTimeoutError",
    "World",
    "clip_grad_norm_",
    "fully_shard",
    "gathered",
    "init",
    "no_sync",
    "optim",
    "register_fsdp_forward_method",
    "replicate",
    "share_comm_ctx",
    "stats",
    "testing",
]
