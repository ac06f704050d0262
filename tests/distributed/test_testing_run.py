import functools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

from shardwise import RankFailedError, WaitTimeoutError
from shardwise.testing import requires_gpus, run


def summed(scale=1):
    value = torch.tensor([dist.get_rank() + 1.0]) * scale
    dist.all_reduce(value)
    return dist.get_rank(), value


def leave_a_mark():
    os.environ["MARK"] = f"set on {dist.get_rank()}"


def spawn_style(rank, world_size, name):
    return rank, world_size, os.environ[name]


def second_rank_fails(how, folder):
    Path(folder, str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "late":
            time.sleep(0.2)
        raise KeyError("the first cause")
    if how == "late":
        raise RankFailedError("rank 1 has gone")
    dist.barrier()


def second_rank_stalls():
    if dist.get_rank() == 1:
        time.sleep(600)


def surroundings():
    return os.getpid(), os.environ.get("MARK"), os.getcwd(), torch.get_num_threads()


def warn_is_raised():
    try:
        warnings.warn("careful", stacklevel=1)
    except UserWarning:
        return True
    return False


def a_dtensor():
    return distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))


def test_run_returns_each_ranks_result_by_value():
    results = run(summed, 3, kwargs={"scale": 2})
    assert [(rank, value.item()) for rank, value in results] == [(0, 12), (1, 12), (2, 12)]
    assert not results[0][1].is_shared()


def test_closures_reach_the_ranks():
    offset = 10
    assert run(lambda rank: rank + offset, 2) == [10, 11]


def test_setup_runs_first_and_leading_rank_parameters_are_filled():
    assert run(spawn_style, 2, setup=leave_a_mark, args=["MARK"]) == [(0, 2, "set on 0"), (1, 2, "set on 1")]


@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", "(?s)rank 1 raised KeyError.*in second_rank_fails"), ("late", "rank 1 raised"), ("killed", "SIGKILL")],
)
def test_first_cause_reaches_the_caller_and_all_ranks_are_stopped(how, message, tmp_path):
    with pytest.raises(RankFailedError, match=message) as caught:
        run(second_rank_fails, 2, args=(how, tmp_path))
    assert isinstance(caught.value.__cause__, KeyError) == (how != "killed")
    assert len(pids := os.listdir(tmp_path)) == 2
    assert not any(Path("/proc", pid).exists() for pid in pids)


def test_return_exceptions_shows_how_each_rank_ended(tmp_path):
    first, second = run(second_rank_fails, 2, args=("raises", tmp_path), return_exceptions=True)
    assert isinstance(first, RuntimeError)
    assert isinstance(second, KeyError)


def test_timeout_shows_where_the_stalled_rank_is():
    with pytest.raises(WaitTimeoutError, match=r"(?s)rank 1: .*in second_rank_stalls"):
        run(second_rank_stalls, 2, timeout=1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((functools.partial(summed, threading.Lock()), 2), TypeError, "picklable"),
        ((spawn_style, 2), TypeError, "name"),
        ((summed, 0), ValueError, "world_size"),
        ((summed, 2, -1), ValueError, "timeout"),
        ((summed, 2, 1, "text"), TypeError, "setup"),
    ],
)
def test_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        run(*arguments)


def test_returning_a_dtensor_names_the_remedy():
    with pytest.raises(RankFailedError, match="full_tensor"):
        run(a_dtensor, 1)


def test_reused_ranks_follow_the_callers_surroundings(ranks, monkeypatch, tmp_path, capfd):
    before = ranks(2, surroundings)
    monkeypatch.setenv("MARK", "new")
    monkeypatch.chdir(tmp_path)
    assert ranks(2, surroundings) == [(pid, "new", str(tmp_path), 1) for pid, *_ in before]
    assert ranks(2, warn_is_raised) == [True, True]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "careful")
        assert ranks(2, warn_is_raised) == [False, False]
    ranks(2, print, "heard")
    assert capfd.readouterr().out.count("heard") == 2


def test_ranks_are_replaced_once_their_group_is_gone(ranks):
    ranks(1, dist.destroy_process_group)
    assert ranks(1, dist.get_world_size) == [1]


def test_gpu_marker_skips_only_without_enough_devices():
    assert requires_gpus(torch.cuda.device_count() + 1).args == (True,)
    assert requires_gpus(torch.cuda.device_count()).args == (False,)


def test_importing_shardwise_loads_no_optional_library():
    heavy = {"pytest", "transformers", "peft", "pyarrow", "matplotlib", "typer"}
    code = f"import sys, shardwise; shardwise.testing.run; print(sorted({heavy!r} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
