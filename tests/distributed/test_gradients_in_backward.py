"""In its unit's backward, `.grad` is autograd's tensor with what is not reduced yet. Code may take, set or clear it."""

import torch
import torch.distributed as dist
from support.devices import here
from support.fused import Fused, Setting, SettingSaved, Taking
from support.loops import each_of, everywhere, same_result
from support.parity import Block, Net, plain_loss, twins

import shardwise as sw


def fused(function):
    for syncs in ([True] * 3, [False, True, False, True], [True, False, False, True]):

        def script(loop, syncs=syncs):
            for step, sync in enumerate(syncs):
                loop.sync(sync)
                loop.loss(step).backward()
            loop.step()

        same_result(script, lambda: Net(block=lambda width, _: Fused(function, width, width)))


@everywhere
def test_custom_function_may_take_and_set_the_gradient_under_any_sync_pattern(ranks):
    ranks(2, each_of, fused, {"takes": Taking, "sets": Setting, "sets a saved one's": SettingSaved})


def zeroed_through_an_old_alias(alias):
    def script(loop):
        loop.loss(0).backward()
        aliases = [alias(each.grad) for each in loop.model.parameters()]
        with loop.no_sync():
            loop.loss(1).backward()
        for each in aliases:
            each.zero_()
        loop.loss(2).backward()

    same_result(script)


@everywhere
def test_zeroing_an_alias_from_before_no_sync_reaches_the_unreduced_part(ranks):
    aliases = {"data": lambda grad: grad.data, "flat": lambda grad: grad.view(-1), "row": lambda grad: grad[1]}
    ranks(2, each_of, zeroed_through_an_old_alias, aliases)


def moved_while_unreduced():
    def script(loop):
        for step in range(2):
            with loop.no_sync():
                loop.loss(step).backward()
            loop.model.to("cpu").to(here())
            loop.loss(step + 2).backward()

    same_result(script)


@everywhere
def test_model_may_be_moved_while_its_gradients_are_unreduced(ranks):
    ranks(2, moved_while_unreduced)


class AllReducing(torch.autograd.Function):
    """A collective of the user's in backward, as SyncBatchNorm makes. It changes no value."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad.new_ones(3))
        return grad


class Talking(Block):
    def forward(self, x, is_used):
        return AllReducing.apply(super().forward(x) if is_used else 2 * x)


class PartlyUsed(Net):
    def __init__(self):
        super().__init__(block=Talking)

    def forward(self, x, rank):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = block(x, index != 1 or rank == 0)
        return self.head(x)


def unused_beside_a_collective(apply):
    def loss(model, rank, step):
        return plain_loss(lambda x: model(x, rank), rank, step)

    same_result(lambda loop: loop.train(3), PartlyUsed, loss=loss, apply=apply)


@everywhere
def test_one_rank_may_leave_a_unit_unused_between_collectives_of_the_users(ranks):
    ranks(2, each_of, unused_beside_a_collective, {"sharded": sw.fully_shard, "replicated": sw.replicate})


def asked_with_a_penalty():
    model, reference = twins()
    found = []
    for each in (model, reference):
        weight = each.blocks[0].up.weight
        loss = plain_loss(each, dist.get_rank(), 0) + weight.square().sum()
        found.append(torch.autograd.grad(loss, [weight, each.blocks[1].up.bias]))
    torch.testing.assert_close(*found)


@everywhere
def test_autograd_grad_includes_a_penalty_on_the_shard(ranks):
    ranks(2, asked_with_a_penalty)
