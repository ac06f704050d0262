"""`shardwise bench`: flags, progress and tables."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer

from shardwise.cli._options import chosen, require_gpus
from shardwise.cli._table import print_table
from shardwise.cli.launch import in_job, launch
from shardwise.diagnose.bench.engines import ENGINES, HOST_TIME_ENGINES
from shardwise.diagnose.bench.report import Row, environment, summarise
from shardwise.diagnose.bench.trial import Trial, alternate, preload_for, run_trial
from shardwise.diagnose.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS
from shardwise.errors import ShardwiseError, UsageError

_STEP_COLUMNS = {"median_ms": ("step ms", "{:.1f}"), "spread": ("spread", "{:.0%}")}
_HOST_TIME_COLUMNS = {
    **_STEP_COLUMNS,
    "added_ms": ("added ms", "{:.1f}"),
    "added_share_of_fsdp2": ("share of FSDP2's", "{:.2f}"),
}
_COLUMNS = {
    **_STEP_COLUMNS,
    "speedup_over_fsdp2": ("vs FSDP2", "{:.2f}x"),
    "speedup_over_ddp": ("vs DDP", "{:.2f}x"),
    "peak_mib": ("peak MiB", "{:.0f}"),
    "memory_share_of_fsdp2": ("of FSDP2", "{:.2f}"),
    "growth_mib": ("grew MiB", "{:.0f}"),
}


def command(
    world_size: Annotated[
        int | None,
        typer.Option("--world-size", "-n", min=1, help="Ranks. Default: 2, one per GPU, or 8 with --host-time."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Of {', '.join(WORKLOADS)}, or all. Default: the first three."),
    ] = None,
    engine: Annotated[
        list[str] | None, typer.Option("--engine", "-e", help=f"Of {', '.join(ENGINES)}. Default: all.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Timed steps in a round. Default: by workload.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine gets.")] = 2,
    threads: Annotated[int | None, typer.Option(min=1, help="Threads per rank. Default: cores per rank.")] = None,
    layer_multiplier: Annotated[float, typer.Option(min=0, help="Scale each model's number of layers.")] = 1,
    host_time: Annotated[
        bool, typer.Option("--host-time", help="Measure Python overhead alone, on one rank of a fake process group.")
    ] = False,
    use_gpu: Annotated[bool, typer.Option("--use-gpu/--cpu", help="One GPU per rank, over NCCL.")] = False,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write all figures here; - is standard output.")
    ] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw a .png, .svg or .pdf file.")] = None,
) -> None:
    """Time a training step beside FSDP2, DDP, one process, and the no-communication limit.

    --workload and --engine may be repeated, or take lists with commas. SHARDWISE_TRANSPORT chooses the transport.
    """
    names = chosen("--workload", workload or (["deep"] if host_time else DEFAULT_WORKLOADS), WORKLOADS)
    engines = chosen("--engine", engine or ["all"], HOST_TIME_ENGINES if host_time else ENGINES)
    _check_outputs(names, json_path, chart)
    joined = in_job(world_size)
    if host_time and joined:
        raise UsageError("--host-time runs in one process. Start it without torchrun.")
    if not joined:
        world_size = world_size or (8 if host_time else max(torch.cuda.device_count(), 1) if use_gpu else 2)
    real_ranks = 1 if host_time else world_size
    if use_gpu:
        require_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", real_ranks or 1)))

    def work() -> None:
        trial = partial(
            Trial,
            threads=threads or (1 if host_time else torch.get_num_threads()),
            use_gpu=use_gpu,
            schedule="static" if host_time else "agreed",
            fake_ranks=world_size if host_time else None,
        )
        trials = []
        for name in names:
            base = WORKLOADS[name]
            sized = replace(base, layers=max(round(base.layers * layer_multiplier), 1), steps=steps or base.steps)
            trials += [trial(name, sized, each, index) for index, each in alternate(engines, rounds)]
        _run(trials, json_path, chart)

    launch(real_ranks, work, backend="gloo")


def _check_outputs(names: Sequence[str], json_path: Path | None, chart: Path | None) -> None:
    """Fail now, not after minutes of measuring."""
    libraries = {library.partition(".")[0] for name in names for library in WORKLOADS[name].libraries}
    for library in libraries | ({"matplotlib"} if chart else set()):
        if find_spec(library) is None:
            raise ModuleNotFoundError(name=library)
    if chart is not None and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart needs a name that ends in .png, .svg or .pdf, not {chart}.")
    for path in (json_path, chart):
        if path is not None and os.environ.get("RANK", "0") == "0":
            path.parent.mkdir(parents=True, exist_ok=True)


def _run(trials: Sequence[Trial], json_path: Path | None, chart: Path | None) -> None:
    first, prints = trials[0], dist.get_rank() == 0
    ranks = first.fake_ranks or dist.get_world_size()
    device = torch.cuda.get_device_name() if first.use_gpu else "CPU"
    setting = f"{ranks} {'fake ' if first.fake_ranks else ''}rank(s), {first.threads} thread(s) each, {device}"
    json_to_stdout = json_path == Path("-")
    preload_for(trial.workload for trial in trials)
    rows: list[Row] = []
    for name, group in groupby(trials, key=lambda trial: trial.name):
        results = []
        for trial in group:
            results.append((trial, run_trial(trial)))
            if prints:
                print(f"{name}: {trial.engine}, round {trial.round + 1} done", file=sys.stderr, flush=True)
        summary = summarise(results)
        rows += summary
        if prints and not json_to_stdout:
            _print(f"{name}: {trial.workload.layers} layers, {setting}", summary, first.fake_ranks is not None)
    if not prints:
        return
    if json_path is not None:
        settings = {"world_size": ranks, "host_time": first.fake_ranks is not None, "device": device}
        report = {
            "settings": {**settings, "threads": first.threads, "rounds": trials[-1].round + 1, **environment()},
            "workloads": {trial.name: asdict(trial.workload) for trial in trials},
            "rows": [asdict(row) for row in rows],
        }
        # Read back once, to turn a NaN loss into null: JSON has no NaN.
        text = json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2)
        if json_to_stdout:
            print(text)
        else:
            json_path.write_text(text + "\n")
    if chart is not None:
        from shardwise.diagnose.bench.chart import draw

        draw(rows, chart, setting)
    if wrong := [f"{row.engine} on {row.workload}" for row in rows if row.losses_agree is False]:
        raise ShardwiseError(f"the losses of {', '.join(wrong)} differ from the others', so the times do not compare.")


def _print(title: str, rows: Sequence[Row], host_time: bool) -> None:
    def cells(row: Row) -> list[str]:
        figures = [
            "" if (value := getattr(row, field)) is None else form.format(value) for field, (_, form) in columns.items()
        ]
        verdict = {None: "", True: "agree", False: "DIFFER"}[row.losses_agree]
        return [row.engine + (f" ({row.transport})" if row.transport else ""), *figures, verdict]

    columns = _HOST_TIME_COLUMNS if host_time else _COLUMNS
    header = ["engine", *(label for label, _ in columns.values()), "" if host_time else "losses"]
    print_table(title, header, map(cells, rows))
