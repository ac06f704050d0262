import json
from dataclasses import replace

import pytest
import torch
from support.command_line import shardwise

from shardwise.diagnose.bench.engines import ENGINES, Job
from shardwise.diagnose.bench.workloads import WORKLOADS

QUICK = ("--layer-multiplier", 0.04, "--steps", 2, "--rounds", 1)


def test_bench_runs_every_engine_to_the_same_losses(tmp_path):
    result = shardwise("bench", "-w", "deep", *QUICK, "--json", tmp_path / "new" / "bench.json")
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "new" / "bench.json").read_text())
    assert (report["settings"]["world_size"], report["workloads"]["deep"]["layers"]) == (2, 2)
    assert [row["engine"] for row in report["rows"]] == list(ENGINES)
    for row in report["rows"]:
        assert row["losses_agree"]
        assert row["losses"][-1] < row["losses"][0]
        assert len(row["step_ms"]) == 2
        assert row["peak_mib"] > 0
        assert f"{row['median_ms']:.1f}" in result.stdout


@pytest.mark.soak
def test_host_time_mode_reports_what_each_engine_adds():
    result = shardwise("bench", "--host-time", "-n", 64, *QUICK, "--json", "-")
    report = json.loads(result.stdout)
    assert report["settings"]["world_size"] == 64
    assert [row["added_ms"] is None for row in report["rows"]] == [True, False, False]


def losses_of(name, engine):
    workload = replace(WORKLOADS[name], hidden=12, mlp=16, layers=2, heads=3, kv_heads=3, vocab=32, tokens=4)
    rank, device = torch.distributed.get_rank(), torch.device("cpu")
    job = Job(*workload.build(), workload.batch(range(rank, rank + 1), device), device, workload.bf16, "agreed")
    step = ENGINES[engine](job)
    return [float(step()) for _ in range(3)]


@pytest.mark.filterwarnings("ignore:Grad strides do not match")  # DDP says this of ViT's class token.
@pytest.mark.parametrize("name", ["gpt2", "vision", "bf16", "lora"])
def test_extra_workload_trains_as_under_ddp(ranks, name):
    ours, theirs = (ranks(2, losses_of, name, engine)[0] for engine in ("shardwise", "ddp"))
    assert ours == pytest.approx(theirs, rel=1e-2 if name == "bf16" else 1e-5)
    assert ours[-1] < ours[0]
