import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True) for _ in range(2))
        self.norm = nn.BatchNorm1d(3)
        self.optional = nn.Linear(8, 8)
        self.unused = nn.Linear(8, 8)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, rank=0):
        for block in self.blocks:
            x = block(x)
        return self.norm(self.optional(x) if rank == 1 else x) * self.scale


def own_data(model, rank):
    return (model(torch.randn(2, 3, 8), rank) - torch.randn(2, 3, 8)).square().mean()


def given_data(model, batch):
    return (model(batch["x"]) - batch["x"].flip(-1)).square().mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "no_shard"},
        {"checkpoint_activations": True, "build_optimizer": torch.optim.AdamW},
        {"precision": "bf16"},
        {"shard_fn": sw.fully_shard},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_model_with_dropout_and_routes_by_rank_is_found_equal_inside_a_job(ranks, options):
    reports = ranks(2, sw.verify, Net, own_data, **options)
    assert reports[0] == reports[1]
    assert reports[0], str(reports[0])
    assert (reports[0].world_size, reports[0].steps, reports[0].parameters) == (2, 3, 31)


def test_outside_a_job_it_starts_ranks_for_lambdas_and_deals_the_batches():
    def loss_fn(model, batch, rank, step):
        assert batch["turn"] == (3 * step + rank) % 4
        return given_data(model, batch)

    batches = [{"x": torch.randn(2, 3, 8), "turn": turn} for turn in range(4)]
    report = sw.verify(lambda: Net(), loss_fn, batches, world_size=3)
    assert report.ok
    assert "on 3 rank(s)" in str(report)
    assert not dist.is_initialized()


def wrong_scale_in_second_block(model):
    sw.fully_shard(model.blocks[1]).set_gradient_divide_factor(2.01)
    sw.fully_shard(model)


def leaves_one_unsynchronised(model):
    sw.fully_shard(model, ignored_params={model.scale})


def freezes_one(model):
    sw.fully_shard(model).norm.weight.requires_grad_(False)


def changes_a_weight(model):
    nn.init.zeros_(model.optional.bias)
    sw.fully_shard(model)


class StepsByLocalSize(torch.optim.SGD):
    """Right for a whole tensor, and wrong for a shard."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
                parameter -= parameter.grad / local.numel() ** 0.5 if local.numel() else 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shard_fn": wrong_scale_in_second_block}, ("blocks.1.self_attn.in_proj_weight", "gradient", 1)),
        ({"shard_fn": leaves_one_unsynchronised}, ("scale", "gradient", 1)),
        ({"shard_fn": freezes_one}, ("norm.weight", "gradient", 1)),
        ({"shard_fn": changes_a_weight}, ("optional.bias", "weight", 0)),
        ({"build_optimizer": StepsByLocalSize}, ("blocks.0.self_attn.in_proj_weight", "weight", 1)),
    ],
)
def test_first_parameter_that_differs_is_reported_on_every_rank(ranks, options, expected):
    for report in ranks(2, sw.verify, Net, own_data, **options):
        assert not report
        assert (report.difference.parameter, report.difference.quantity, report.difference.step) == expected
        assert f"the {expected[1]} of {expected[0]} differs" in str(report)


def test_doubled_gradient_is_noticed_in_bf16_too(ranks):
    def shard_fn(model):
        sw.shard(model, precision="bf16").blocks[0].set_gradient_divide_factor(1.0)

    report = ranks(2, sw.verify, Net, own_data, shard_fn=shard_fn, rtol=0.25)[0]
    assert report.difference.parameter.startswith("blocks.0.")


def test_nan_is_never_taken_for_agreement(ranks):
    report = ranks(2, sw.verify, Net, lambda model, rank: own_data(model, rank) * math.nan)[0]
    assert "not finite" in str(report)


def keeps_random_state():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    sw.verify(Net, own_data, steps=1)
    return torch.equal(before, torch.get_rng_state())


def test_callers_random_state_is_left_alone(ranks):
    assert ranks(2, keeps_random_state) == [True, True]


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"build_model": nn.Linear(1, 1)}, TypeError, "build_model"),
        ({"steps": 0}, ValueError, "steps"),
        ({"batches": []}, ValueError, "batches"),
        ({"world_size": 0}, ValueError, "world_size"),
        ({"stratgy": "no_shard"}, TypeError, "stratgy"),
        ({"shard_fn": sw.fully_shard, "strategy": "no_shard"}, ValueError, "strategy"),
    ],
)
def test_wrong_argument_of_verify_is_named(options, error, name):
    with pytest.raises(error, match=name):
        sw.verify(**{"build_model": Net, "loss_fn": own_data, **options})


@pytest.mark.soak
def test_script_without_a_main_guard_can_verify_its_own_class(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, shardwise as sw\n"
        "class Mine(torch.nn.Linear): pass\n"
        "print(sw.verify(lambda: Mine(3, 3), lambda model: model(torch.randn(2, 3)).sum()).ok)\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "True\n"
