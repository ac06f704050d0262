"""Point torch's FSDP2 names at shardwise, in this process only."""

import sys

import torch.distributed._composable.fsdp
import torch.distributed.fsdp as torch_fsdp

from shardwise import _torch
from shardwise.fsdp.apply import fully_shard, replicate
from shardwise.fsdp.controls import register_fsdp_forward_method, share_comm_ctx


def rebind_torch() -> None:
    """Call it before the script's imports. The classes stay torch's: ours are subclasses, so `isinstance` holds."""
    replacements = {
        "fully_shard": (_torch.TORCH_FULLY_SHARD, fully_shard),
        "replicate": (_torch.TORCH_REPLICATE, replicate),
        "register_fsdp_forward_method": (torch_fsdp.register_fsdp_forward_method, register_fsdp_forward_method),
        "share_comm_ctx": (torch_fsdp.share_comm_ctx, share_comm_ctx),
    }
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{torch.distributed.__name__}."):
            for name, (theirs, ours) in replacements.items():
                if vars(module).get(name) is theirs:
                    setattr(module, name, ours)
