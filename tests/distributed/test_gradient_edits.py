"""`.grad` tells the truth: an edit, a replacement or zeroing has the unsharded effect, or raises."""

import pytest
import torch
import torch.distributed as dist
from support.devices import placed
from support.loops import each_of, everywhere, same_result
from support.parity import Net, assert_same_gradients, batch, plain_loss, twins, whole
from torch.distributed.tensor import Shard

import shardwise as sw


def every_other(gradient):
    return placed(torch.arange(gradient.numel()).view(gradient.shape) % 2 == 0)


EDITS = {
    "data assigned": "p.grad.data = p.grad.data * 0.5",
    "data in place": "p.grad.data.mul_(0.5)",
    "row": "p.grad[1].zero_()",
    "slice": "p.grad[:3] = 0",
    "list": "p.grad[[0, 2]] = 0",
    "own mask": "p.grad[p.grad > 0] = 0",
    "whole mask": "p.grad[every_other(p.grad)] = 0",
    "flat view": "p.grad.view(-1)[1:4] *= 3",
    "detached": "p.grad.detach()[-1] = 1",
    "times a mask": "p.grad.mul_(every_other(p.grad))",
    "replaced": "p.grad = p.grad * every_other(p.grad)",
    "replaced by a whole tensor": "p.grad = every_other(p.grad).float()",
    "clipped by hand": "p.grad /= 1 + p.grad.norm().item()",
}


def edit_all(model, line):
    for parameter in model.parameters():
        exec(line, globals(), {"p": parameter})


def edited_after_backward(line, **options):
    def script(loop):
        # The second backward adds to what the edit has left, and the third may reuse its memory.
        for step in range(2):
            loop.loss(step).backward()
            edit_all(loop.model, line)
        loop.step()
        loop.model.zero_grad()
        loop.loss(2).backward()

    same_result(script, **options)


@everywhere
@pytest.mark.slow_when_simulated
def test_edit_of_a_reduced_gradient_has_the_unsharded_effect(ranks):
    ranks(2, each_of, edited_after_backward, EDITS)


def edited_on_columns(line):
    edited_after_backward(line, shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1))


def test_edit_has_the_unsharded_effect_on_columns_and_empty_shards(ranks):
    ranks(4, each_of, edited_on_columns, {name: EDITS[name] for name in ("slice", "flat view", "data assigned")})


def edited_in_hooks(line):
    def script(loop):
        for parameter in loop.model.blocks[1].parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: exec(line, globals(), {"p": p}))
        loop.train()

    same_result(script)


def edited_in_tensor_hooks():
    def hook(gradient):
        gradient = gradient.clone()
        gradient[:2] = 0
        gradient[[2]] *= 2
        return gradient * every_other(gradient)

    def script(loop):
        for parameter in loop.model.parameters():
            parameter.register_hook(hook)
        loop.train()

    same_result(script)


@everywhere
@pytest.mark.slow_when_simulated
def test_edit_in_a_parameters_hook_has_the_unsharded_effect(ranks):
    ranks(2, each_of, edited_in_hooks, EDITS)
    ranks(2, edited_in_tensor_hooks)


ZEROINGS = {
    "in place": "p.grad is None or p.grad.zero_()",
    "through data": "p.grad is None or p.grad.data.zero_()",
    "filled": "p.grad is None or p.grad.detach().fill_(0)",
    "as a list": "p.grad is None or torch._foreach_zero_([p.grad])",
    "by slice": "if p.grad is not None: p.grad[:] = 0",
    "data replaced": "if p.grad is not None: p.grad.data = torch.zeros_like(p)",
    "to None": "p.grad = None",
    "deleted": "del p.grad",
    "replaced": "p.grad = torch.zeros_like(p)",
}


def zeroed_while_unreduced(line):
    def script(loop):
        for _ in range(2):
            with loop.no_sync():
                loop.loss(0).backward()
            edit_all(loop.model, line)
            loop.loss(1).backward()

    same_result(script)


@everywhere
def test_zeroing_by_hand_reaches_unreduced_gradients(ranks):
    ranks(2, each_of, zeroed_while_unreduced, ZEROINGS)


def zeroed_between_forward_and_backward(line):
    def script(loop):
        for step, sync in enumerate([True, False, False, True]):
            loop.sync(sync)
            loss = loop.loss(step)
            if step < 3:
                edit_all(loop.model, line)
            loss.backward()

    same_result(script)


@everywhere
def test_zeroing_between_forward_and_backward_drops_the_last_gradient(ranks):
    ranks(2, each_of, zeroed_between_forward_and_backward, ZEROINGS)


def edited_while_unreduced(line):
    def script(loop):
        with loop.no_sync():
            loop.loss(0).backward()
        edit_all(loop.model, line)
        loop.loss(1).backward()

    same_result(script)


@everywhere
def test_edit_of_an_unreduced_gradient_has_the_unsharded_effect(ranks):
    ranks(2, each_of, edited_while_unreduced, EDITS | {"clamped": "p.grad.clamp_(-0.01, 0.01)"})


def only_looked_at():
    def zero_grad(model):
        return [parameter.grad is None for parameter in model.parameters()]

    def script(loop):
        with loop.no_sync():
            loop.loss(0).backward()
        zero_grad(loop.model)
        loop.loss(1).backward()

    same_result(script)


@everywhere
def test_function_that_is_only_named_zero_grad_zeroes_nothing(ranks):
    ranks(2, only_looked_at)


def numbers_from_gradients():
    def script(loop):
        loop.loss().backward()
        gradients = [parameter.grad for parameter in loop.model.parameters()]
        norm = torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
        return [norm.item(), *(each.norm().item() for each in gradients), *(float(each.sum()) for each in gradients)]

    same_result(script)


@everywhere
def test_number_taken_from_a_gradient_is_the_global_one(ranks):
    ranks(2, numbers_from_gradients)


def overflow_in_one_shard():
    model = sw.fully_shard(torch.nn.ParameterList([torch.tensor(1.0), torch.ones(4)]))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=1.0)
    scaler.scale(torch.ones(()))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model[1].grad[3] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    return whole(model[1]).tolist(), scaler.get_scale()


def test_grad_scaler_skips_the_step_on_all_ranks_though_the_first_gradient_is_replicated(ranks):
    assert ranks(2, overflow_in_one_shard) == [([1.0] * 4, pytest.approx(2.0**15))] * 2


def logged_by_one_rank():
    model, _ = twins()
    plain_loss(model, 0, 0).backward()
    with pytest.raises(sw.DivergenceError, match=r"rank 0: computing with all shards"):
        model.head.weight.grad.norm().item() if dist.get_rank() == 0 else plain_loss(model, 0, 0)


def test_rank_that_takes_a_number_from_a_gradient_alone_gets_an_error_and_no_hang(ranks):
    ranks(2, logged_by_one_rank)


class Choosing(Net):
    def forward(self, x):
        return self.blocks[dist.get_rank()](x)


def edited_where_one_rank_has_no_gradient(edit):
    model, reference = twins(Choosing)

    def backward(step):
        plain_loss(model, dist.get_rank(), step).backward()
        for rank in range(2):
            (reference.blocks[rank](batch(rank, step)).square().mean() / 2).backward()

    for step in range(2):
        with sw.no_sync(model):
            backward(step)
        for each in (model, reference):
            edit_all(each, edit)
    backward(2)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("edit", ["p.grad is None or p.grad.clamp_(-0.01, 0.01)", "p.grad is None or p.grad.zero_()"])
def test_edit_reaches_a_gradient_that_only_another_rank_holds_back(ranks, edit):
    ranks(2, edited_where_one_rank_has_no_gradient, edit)


def edited_where_the_ranks_have_not_met():
    model = sw.shard(Choosing(), strategy="no_shard")
    model(batch(0)).sum().backward()
    model.zero_grad()
    with sw.no_sync(model):
        plain_loss(model, 0, 0).backward()
    with pytest.raises(sw.DivergenceError, match=r"rank 1: using the unreduced gradient of blocks.1.up.weight"):
        edit_all(model, "p.grad is None or p.grad.mul_(0.5)")
    with sw.no_sync(model):
        model.stem(batch(0)).sum().backward()
    with pytest.raises(sw.UsageError, match=r"stem.weight would pass blocks.0.down.bias by"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def test_edit_that_would_pass_by_a_replicas_unreduced_gradient_is_refused(ranks):
    ranks(2, edited_where_the_ranks_have_not_met)
