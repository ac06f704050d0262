"""Time one engine on one workload.

Each rank of the job hands each trial to a new process, and those processes form a group of their own. So no engine
inherits another's heap, and the same code serves one host and many.
"""

import gc
import multiprocessing
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwise._libc import return_free_memory
from shardwise._torch import HashStore, PrefixStore, Store, TCPStore, init_fake_process_group
from shardwise.diagnose._memory import peak_bytes, used_bytes
from shardwise.diagnose.bench.engines import ENGINES, Job
from shardwise.diagnose.bench.workloads import Workload
from shardwise.errors import RankFailedError
from shardwise.fsdp import FSDPModule, stats
from shardwise.testing._pool import SLOW_IMPORTS

# The first step creates optimizer state; DDP rebuilds its buckets, and shardwise first follows a plan, in the second.
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Trial:
    name: str
    workload: Workload
    engine: str
    round: int
    threads: int
    use_gpu: bool = False
    schedule: str = "agreed"
    fake_ranks: int | None = None  # Host-time mode: one process poses as rank 0 of this many.


@dataclass(frozen=True)
class Measurement:
    """One rank's figures, or all ranks' together."""

    seconds: list[float]
    losses: list[float]
    peak_bytes: int | None  # Above start-up. Measured in the first round only, since it costs a step.
    growth_bytes: int  # From the first timed step to the last.
    transports: list[str]

    @classmethod
    def together(cls, ranks: Sequence["Measurement"]) -> "Measurement":
        peaks = [rank.peak_bytes for rank in ranks if rank.peak_bytes is not None]
        return cls(
            [max(step) for step in zip(*(rank.seconds for rank in ranks), strict=True)],
            [sum(step) / len(ranks) for step in zip(*(rank.losses for rank in ranks), strict=True)],
            sum(peaks) if peaks else None,
            sum(rank.growth_bytes for rank in ranks),
            ranks[0].transports,
        )


def alternate(engines: Sequence[str], rounds: int) -> Iterator[tuple[int, str]]:
    """Run the engines forwards and then backwards, so that a machine's drift favours none."""
    for index in range(rounds):
        for engine in reversed(engines) if index % 2 else engines:
            yield index, engine


def preload_for(workloads: Iterable[Workload]) -> None:
    """Import the workloads' libraries once, in the process from which all trials fork."""
    libraries = sorted({name for workload in workloads for name in workload.libraries})
    multiprocessing.set_forkserver_preload([*SLOW_IMPORTS, __name__, *libraries])


def run_trial(trial: Trial) -> Measurement:
    """Every rank of the job calls this, and gets the figures of all."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    ours = None
    if rank == 0 or trial.engine != "single":
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
            try:
                ours = executor.submit(measure, trial, rank, world_size).result()
            except BrokenProcessPool:
                raise RankFailedError(
                    f"rank {rank} died while running {trial.engine} on {trial.name}, perhaps out of memory. "
                    "Choose others with --engine and --workload."
                ) from None
    everyone: list[Any] = [None] * world_size
    dist.all_gather_object(everyone, ours)
    return Measurement.together([figures for figures in everyone if figures is not None])


def measure(trial: Trial, rank: int, world_size: int) -> Measurement:
    """Run one rank of a trial in this process, which has no process group yet."""
    gc.freeze()  # Collecting would copy every page inherited from the fork server, and count it as the engine's.
    alone = trial.engine == "single"
    torch.set_num_threads(trial.threads * (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if alone else 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if trial.use_gpu else torch.device("cpu")
    if trial.use_gpu:
        torch.cuda.set_device(device)
    _start_group(trial, rank, 1 if alone else world_size, device)
    start_up = used_bytes(device)

    model, blocks = trial.workload.build()
    batch = trial.workload.batch(range(world_size) if alone else range(rank, rank + 1), device)
    step = ENGINES[trial.engine](Job(model.to(device), blocks, batch, device, trial.workload.bf16, trial.schedule))
    gc.collect()  # Set-up does not count as part of a step.
    return_free_memory()

    seconds, losses, memory = [], [], []
    total = WARM_UP_STEPS + trial.workload.steps
    for index in range(total):
        _settle(device)
        start = time.perf_counter()
        loss = step()
        if trial.use_gpu and trial.fake_ranks is None:
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
        if index in (WARM_UP_STEPS, total - 1):
            memory.append(used_bytes(device))
    peak = peak_bytes(step, device) - start_up if trial.round == 0 and trial.fake_ranks is None else None
    _settle(device)  # A rank that left early would push its share of the shared pages onto the others.
    return Measurement(seconds[WARM_UP_STEPS:], losses, peak, memory[-1] - memory[0], _transports(model))


def _start_group(trial: Trial, rank: int, world_size: int, device: torch.device) -> None:
    if trial.fake_ranks is not None:
        init_fake_process_group(trial.fake_ranks)
        return
    store: Store = HashStore()
    if world_size > 1:
        job = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = PrefixStore(f"bench/{attempt}/{trial.name}/{trial.engine}/{trial.round}", job)
    backend, device_id = ("nccl", device) if trial.use_gpu else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=device_id)


def _settle(device: torch.device) -> None:
    dist.barrier()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _transports(model: torch.nn.Module) -> list[str]:
    return sorted({unit.transport for unit in stats(model).values()}) if isinstance(model, FSDPModule) else []
