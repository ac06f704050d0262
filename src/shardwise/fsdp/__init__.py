"""The drop-in surface: torch's `fully_shard` and `replicate`, and what third parties expect of a sharded module."""

from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from shardwise._torch import DataParallelMeshDims
from shardwise.engine.tensors.parameters import check_grad_dtype
from shardwise.engine.weights.spare import choose_kept, parse_size
from shardwise.fsdp.apply import fully_shard, replicate
from shardwise.fsdp.arguments import TieredOffloadPolicy
from shardwise.fsdp.controls import (
    check_unshared,
    count_writes,
    gathered,
    is_offloaded_to_files,
    mark_replaced,
    meet_ranks_of,
    no_sync,
    register_fsdp_forward_method,
    reshard_all,
    share_comm_ctx,
)
from shardwise.fsdp.module import FSDPModule, ReplicateModule, UnshardHandle
from shardwise.fsdp.rebinding import rebind_torch
from shardwise.fsdp.sleep import asleep
from shardwise.fsdp.spare import (
    accumulating,
    check_spare_memory,
    free_kept_copies,
    gathers,
    lending,
    may_borrow,
    set_spare_memory,
)
from shardwise.fsdp.statistics import UnitStats, seconds_waited, stats
from shardwise.transport.collective import ALL_TO_ALL_RANKS
from shardwise.transport.files import allocate_in, empty_in

__all__ = [
    "ALL_TO_ALL_RANKS",
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "ReplicateModule",
    "TieredOffloadPolicy",
    "UnitStats",
    "UnshardHandle",
    "accumulating",
    "allocate_in",
    "asleep",
    "check_grad_dtype",
    "check_spare_memory",
    "check_unshared",
    "choose_kept",
    "count_writes",
    "empty_in",
    "free_kept_copies",
    "fully_shard",
    "gathered",
    "gathers",
    "is_offloaded_to_files",
    "lending",
    "mark_replaced",
    "may_borrow",
    "meet_ranks_of",
    "no_sync",
    "parse_size",
    "rebind_torch",
    "register_fsdp_forward_method",
    "replicate",
    "reshard_all",
    "seconds_waited",
    "set_spare_memory",
    "share_comm_ctx",
    "stats",
]
