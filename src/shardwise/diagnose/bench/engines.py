"""One training step with fused AdamW under each engine. Every function here takes a `Job` and returns the step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp import fully_shard as torch_fully_shard

from shardwise.fsdp import fully_shard
from shardwise.train import Trainer

Step = Callable[[], torch.Tensor | float]  # Returns the loss.


@dataclass(frozen=True)
class Job:
    model: nn.Module
    blocks: list[nn.Module]
    batch: dict[str, torch.Tensor]
    device: torch.device
    bf16: bool
    schedule: str


def _adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], lr=1e-4, fused=True)


def _loss(model: nn.Module, job: Job, *, autocast: bool) -> torch.Tensor:
    with torch.autocast(job.device.type, torch.bfloat16, enabled=autocast):
        loss: torch.Tensor = model(**job.batch).loss
    return loss


def _plain_step(model: nn.Module, job: Job, *, autocast: bool) -> Step:
    optimizer = _adamw(model.parameters())

    def step() -> torch.Tensor:
        loss = _loss(model, job, autocast=autocast)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _shard_blocks(job: Job, fully_shard: Callable[..., Any], **options: Any) -> None:
    mesh = init_device_mesh(job.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if job.bf16 else MixedPrecisionPolicy()
    for module in (*job.blocks, job.model):
        fully_shard(module, mesh=mesh, mp_policy=policy, **options)


def limit(job: Job) -> Step:
    """A sharded rank's arithmetic with no communication: the whole model's passes, and AdamW on one slice."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        rows = -(-len(tensor) // world_size)
        return tensor[rank * rows : (rank + 1) * rows]

    rank, world_size = dist.get_rank(), dist.get_world_size()
    slices = {p: own(p.detach()).requires_grad_() for p in job.model.parameters() if p.requires_grad}
    optimizer = _adamw(slices.values())

    def step() -> torch.Tensor:
        loss = _loss(job.model, job, autocast=job.bf16)
        loss.backward()
        for parameter, piece in slices.items():
            assert parameter.grad is not None
            piece.grad, parameter.grad = own(parameter.grad), None
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def single(job: Job) -> Step:
    """One process that has every rank's samples and all of its host's threads."""
    return _plain_step(job.model, job, autocast=job.bf16)


def ddp(job: Job) -> Step:
    model = nn.parallel.DistributedDataParallel(job.model, gradient_as_bucket_view=True)
    return _plain_step(model, job, autocast=job.bf16)


def fsdp2(job: Job) -> Step:
    _shard_blocks(job, torch_fully_shard)
    return _plain_step(job.model, job, autocast=False)


def shardwise(job: Job) -> Step:
    _shard_blocks(job, fully_shard, schedule=job.schedule)
    return _plain_step(job.model, job, autocast=False)


def in_backward(job: Job) -> Step:
    """shardwise's Trainer, stepping each unit's optimizer as its gradient arrives."""
    _shard_blocks(job, fully_shard, schedule=job.schedule)
    trainer = Trainer(job.model, lambda model, batch: model(**batch).loss, optimizer=_adamw, step_in_backward=True)
    return lambda: trainer.training_step(job.batch).loss


ENGINES: dict[str, Callable[[Job], Step]] = {
    "limit": limit,
    "single": single,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "shardwise": shardwise,
    "in-backward": in_backward,
}
HOST_TIME_ENGINES = ("limit", "fsdp2", "shardwise")
