import pytest
from support.command_line import shardwise_here

from shardwise.cli.app import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_explains_itself(name):
    result = shardwise_here(name, "--help")
    assert result.returncode == 0
    assert f"Usage: shardwise {name}" in result.stdout


def test_version_names_torch_too():
    assert "(torch 2." in shardwise_here("--version").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run -n 2 [red]missing.py", "no script at [red]missing.py"),
        ("check --strategy zero3", "--strategy has no choice 'zero3'"),
        ("check --cpu --use-gpu", "not both"),
        ("check -n 4096 --use-gpu", "a GPU for each of the 4096"),
        ("check -n 4 --shard-size 2", "--shard-size goes with --strategy hybrid_shard"),
        ("check -n 4 --strategy hybrid_shard --shard-size 3", "does not divide"),
        ("bench -w deep,tall", "--workload has no choice 'tall'"),
        ("bench --host-time -e ddp", "--engine has no choice 'ddp'"),
        ("bench --chart figures.txt", "--chart needs"),
    ],
)
def test_bad_input_is_one_line_before_any_rank_starts(arguments, cause):
    result = shardwise_here(*arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr


def test_world_size_that_contradicts_the_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "the launcher started 2 ranks" in shardwise_here("check", "-n", 3).stderr
