"""Start or join the job's default process group."""

import atexit
import datetime
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shardwise._torch import HashStore
from shardwise.coordinator.limits import checked_seconds, choose_time_limit, time_limit


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int
    size: int
    device: torch.device


def init(
    backend: str | None = None,
    init_method: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float | datetime.timedelta | None = None,
) -> World:
    """Start the default process group, or join the one that exists.

    With no arguments it reads torchrun's environment, and outside a launcher it starts a job of one rank.

    Args:
        backend: A c10d backend. The default is NCCL (with gloo for CPU tensors) if CUDA is available, else gloo.
        init_method: `env://`, `tcp://HOST:PORT` or `file://PATH`.
        rank: This process's number; by default the variable `RANK`.
        world_size: The number of processes; by default the variable `WORLD_SIZE`.
        timeout: The limit on every wait, in seconds; by default `SHARDWISE_TIMEOUT`, or ten minutes.
    """
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if timeout is not None:
        choose_time_limit(checked_seconds(timeout, "timeout"))
    if not dist.is_initialized():
        _start(backend, init_method, _number(rank, "RANK"), _number(world_size, "WORLD_SIZE"))
    for name, given, actual in (("rank", rank, dist.get_rank()), ("world_size", world_size, dist.get_world_size())):
        if given is not None and given != actual:
            raise ValueError(f"{name}={given}, but the process group that is already running has {name} {actual}")
    return World(dist.get_rank(), dist.get_world_size(), job_device())


def job_device() -> torch.device:
    """The accelerator if the job has a backend made for it, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() in ("gloo", "cpu:gloo", "fake", "mpi"):
        return torch.device("cpu")
    module = torch.get_device_module(accelerator)
    # Asking for the current device would settle every rank on the first one, if the script has chosen none.
    if hasattr(module, "is_initialized") and not module.is_initialized():
        bound = getattr(dist.group.WORLD, "bound_device_id", None)
        module.set_device(_local_index(dist.get_rank(), module.device_count()) if bound is None else bound.index)
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _local_index(rank: int, device_count: int) -> int:
    return int(os.environ.get("LOCAL_RANK", rank % max(device_count, 1)))


def _start(backend: str | None, init_method: str | None, rank: int | None, world_size: int | None) -> None:
    alone = init_method is None and world_size in (None, 1) and rank in (None, 0) and "MASTER_ADDR" not in os.environ
    if alone:
        rank, world_size = 0, 1
    if rank is None or world_size is None:
        raise ValueError("init needs both rank and world_size: pass them, set RANK and WORLD_SIZE, or use torchrun")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be at least 0 and less than world_size={world_size}, not {rank}")
    backend = backend or ("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    device = None
    if "nccl" in backend:
        device = torch.device("cuda", _local_index(rank, torch.cuda.device_count()))
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        init_method,
        timeout=datetime.timedelta(seconds=time_limit()),
        world_size=world_size,
        rank=rank,
        store=HashStore() if alone else None,
        # Bound to its device, NCCL runs barriers there instead of guessing.
        device_id=device,
    )
    # Destroying an NCCL group waits for the peers. A rank that has failed must exit instead, so that they notice.
    if device is None:
        atexit.register(_stop)


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _number(given: int | None, variable: str) -> int | None:
    text = os.environ.get(variable)
    if given is not None or text is None:
        return given
    if not text.isdigit():
        raise ValueError(f"{variable} must be a whole number, not {text!r}")
    return int(text)
