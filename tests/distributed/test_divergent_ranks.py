"""Ranks that take different paths get the reference gradients; ranks that disagree all get an error."""

import pytest
import torch
import torch.distributed as dist
from support.parity import (
    Block,
    Net,
    assert_same_gradients,
    batch,
    check,
    mesh_2d,
    plain_loss,
    shard_blocks,
    train_both,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.coordinator import meet
from shardwise.coordinator.meetings import Coordinator


class Routed(Net):
    def __init__(self):
        super().__init__(depth=4)

    def forward(self, x, route=(0, 1, 2, 3), detach_at=None, recompute=()):
        x = self.stem(x)
        for position, index in enumerate(route):
            x = x.detach() if position == detach_at else x
            block = self.blocks[index]
            x = checkpoint(block, x, use_reentrant=index % 2 == 0) if index in recompute else block(x)
        return self.head(x)


ROUTES = {
    "skip": lambda rank, step: {"route": [(0, 1, 2, 3), (0, 3)][rank % 2]},
    "order": lambda rank, step: {"route": [(0, 1, 2), (2, 1, 0)][rank % 2]},
    "repeat": lambda rank, step: {"route": (1,) * (rank + 1)},
    "none": lambda rank, step: {"route": (0, 1) if rank else ()},
    "detach": lambda rank, step: {"detach_at": rank + 1},
    "recompute": lambda rank, step: {"recompute": (rank, 3)},
    "changing": lambda rank, step: {"route": [(rank + step * each) % 4 for each in range(1 + (rank + step) % 3)]},
}


def routed(name, hybrid=False, options=None, **training):
    def loss(model, rank, step):
        return model(batch(rank, step), **ROUTES[name](rank, step)).square().mean()

    check(Routed, shard_blocks, loss, options={"mesh": mesh_2d()} if hybrid else options, steps=4, **training)


def all_routes(**arguments):
    for name in ROUTES:
        routed(name, **arguments)


@pytest.mark.parametrize("name", ROUTES)
def test_ranks_on_different_paths_get_reference_gradients(ranks, transport, name):
    ranks(3, routed, name)


@pytest.mark.parametrize(
    "arguments",
    [
        {"hybrid": True, "microbatches": 2},
        {"microbatches": 2, "unsynced": True},
        {"options": {"apply": sw.replicate}},
        {"options": {"reshard_after_forward": 2}},
    ],
    ids=["hybrid", "unsynced", "replicate", "regather"],
)
@pytest.mark.takes_turns
def test_paths_may_differ_under_any_strategy(ranks, transport, arguments):
    ranks(4, all_routes, **arguments)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, choice):
        return self.experts[choice](x)


def expert_loss(model, rank, step):
    return model(batch(rank, step), rank).square().mean()


def test_expert_used_by_one_rank_gets_its_averaged_gradient_and_an_unused_one_none(ranks, transport):
    ranks(2, check, Experts, sw.fully_shard, expert_loss)


def outside_the_tree():
    helper, helper_reference = twins(Block, sw.fully_shard, mp_policy=sw.MixedPrecisionPolicy(torch.float64))
    model, reference = twins()
    for each, partner in ((model, helper), (reference, helper_reference)):
        each.blocks[1].up.register_forward_pre_hook(
            lambda module, args, partner=partner: partner(args[0]).float() if args[0].shape[0] == 5 else None
        )

    def loss(model, rank, step):
        return model(batch(rank, step, (4 + rank, 6))).square().mean()

    class Both(nn.ModuleList):
        def forward(self, x):
            return self[0](x)

    train_both(Both([model, helper]), Both([reference, helper_reference]), loss)


def test_one_rank_may_call_a_model_that_is_no_part_of_the_running_one(ranks, transport):
    ranks(2, outside_the_tree)


def through_different_models():
    pairs = [twins(), twins(Block, sw.fully_shard)]
    for step in range(3):
        losses = [plain_loss(model, dist.get_rank(), step) for model, _ in pairs]
        losses[dist.get_rank()].backward()
        for rank, (model, reference) in enumerate(pairs):
            (plain_loss(reference, rank, step) / 2).backward()
            assert_same_gradients(model, reference)


def test_ranks_may_differentiate_different_models_in_one_backward(ranks, transport):
    ranks(2, through_different_models)


def meetings_per_step():
    model, _ = twins()
    plain_loss(model, 0, 0).backward()
    count, original = [], Coordinator.meet
    Coordinator.meet = lambda *args, **kwargs: count.append(1) or original(*args, **kwargs)
    try:
        plain_loss(model, 0, 0).backward()
    finally:
        Coordinator.meet = original
    return len(count)


def test_ranks_that_agree_meet_only_where_passes_start_and_end(ranks, transport):
    assert ranks(2, meetings_per_step) == [4, 4]


def replicas_alone():
    model, reference = twins(apply=sw.replicate)
    train_both(model, reference, steps=1)
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(batch(0))
        x = batch(0).requires_grad_()
        torch.autograd.grad(model(x).sum(), x)
    with sw.no_sync(model):
        for micro in range(3 * dist.get_rank()):
            plain_loss(model, 1, micro).backward()
    for micro in range(3):
        (plain_loss(reference, 1, micro) / 2).backward()
    train_both(model, reference)


def test_replicas_evaluate_alone_and_accumulate_different_numbers_of_batches(ranks, transport):
    ranks(2, replicas_alone)


def mismatch(case):
    """Every rank must raise; afterwards the job goes on."""
    model, reference = twins()
    other, _ = twins()
    rank = dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    if case not in ("first models", "shape", "dtype"):
        for each in (model, other):
            plain_loss(each, rank, 0).backward()
    with pytest.raises(sw.DivergenceError) as caught:
        if case == "call":
            meet('save("runs/a")') if rank == 0 else model(batch(0))
        elif case == "pass":
            loss = plain_loss(model, rank, 0)
            loss.backward() if rank == 0 else model(batch(0))
        elif case == "grad mode":
            with torch.set_grad_enabled(rank == 0):
                model(batch(0))
        elif case in ("models", "first models"):
            (other if rank else model)(batch(0))
        elif case == "steps":
            if rank:
                optimizer.step()
            model(batch(0))
        elif case == "sync":
            model.set_requires_gradient_sync(rank == 0)
            plain_loss(model, rank, 0).backward()
        elif case == "frozen":
            model.head.bias.requires_grad_(rank == 0)
            model(batch(0))
        elif case == "shape":
            shard_blocks(Net(hidden=7 + rank))(batch(0))
        elif case == "dtype":
            shard_blocks(Net().to([torch.float32, torch.float64][rank]))(batch(0))
        elif case == "replicas":
            torch.manual_seed(rank)
            sw.replicate(Net())(batch(0))
    model.zero_grad()
    model.requires_grad_()
    model.set_requires_gradient_sync(True)
    train_both(model, reference, steps=2)
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("call", ['rank 0: save("runs/a")', "rank 1: forward of Net", "shardwise.gathered"]),
        ("pass", ["rank 0: backward", "rank 1: forward of Net"]),
        ("grad mode", ["rank 1: forward of Net under no_grad"]),
        ("models", ["different models"]),
        ("first models", ["different models"]),
        ("steps", ["rank 0: 0 optimizer step", "rank 1: 1 optimizer step"]),
        ("sync", ["rank 1: Net: gradient sync False"]),
        ("frozen", ["head.bias", "frozen"]),
        ("shape", ["blocks.0.up.weight: (7, 6)", "blocks.0.up.weight: (8, 6)"]),
        ("dtype", ["stem.weight", "float64"]),
        ("replicas", ["stem.weight differs between rank 0 and rank 1"]),
    ],
)
@pytest.mark.takes_turns
def test_mismatch_raises_on_every_rank_and_says_where_each_is(ranks, transport, case, words):
    for message in ranks(2, mismatch, case):
        assert all(word in message for word in words), message


class OnlyInRecomputation(Net):
    """Reentrant checkpointing runs its first forward without gradients."""

    def forward(self, x):
        def part(x):
            return self.blocks[1](x) if torch.is_grad_enabled() else x.clone()

        return self.head(checkpoint(part, self.blocks[0](self.stem(x)), use_reentrant=True))


def test_unit_that_only_backward_needs_is_not_taken_from_an_older_gather(ranks, transport):
    ranks(4, check, OnlyInRecomputation, options={"reshard_after_forward": 2})
