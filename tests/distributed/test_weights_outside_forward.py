"""Penalties, fused losses and held views read parameters at rest, and give the unsharded result."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.loops import each_of, everywhere, refused, same_result
from support.parity import Net, batch, mesh_2d, plain_loss, shard_children, twins, whole
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

import shardwise as sw

# `w` is a weight, `anchor` is sharded like it, and `plain` is whole. Each line gives the loss of rank `rank`.
PENALTIES = """
loss + functional.mse_loss(w, anchor)
loss + functional.huber_loss(w, plain) + functional.smooth_l1_loss(w, anchor, beta=0.1)
loss + functional.cross_entropy(w, plain.argmax(1)) + functional.binary_cross_entropy_with_logits(w, anchor.sigmoid())
loss + w.norm(float("inf")) + w.amax() + w.amax(0).sum() + w.amin(1).mean()
loss + w.sum() + w.mean() + (w * w).sum() + w.abs().mean(0).norm()
loss + (plain.abs() * (w - plain) ** 2).sum()
loss + (w @ w.T - torch.eye(len(w), device=w.device)).norm() + torch.linalg.svdvals(w)[0]
loss * w.square().sum()
(rank + 1) * w.norm() + (rank + 2) * w.std() + (w * w)[0].sum() * rank + loss
(w.square().mean() * 2).add_(loss)
loss.add_(w.square().mean())
(whole(w) * (plain + rank)).square().sum() + loss
(whole(w * 2) * (plain + rank)).square().sum()
(replicated(w) * (plain + rank)).square().sum() + loss
loss + (rank + 1) * w.masked_select(plain > 0).square().sum()
loss + w[rank].square().sum() + w[: rank + 1].sum() + w.view(-1)[rank::2].norm()
loss + (w * (plain[0, 0] + rank)).square().sum()
loss + Weighted.apply(w, plain + rank, "returns it")
loss + Weighted.apply(w, plain + rank, "writes it into a shard")
"""


class Weighted(torch.autograd.Function):
    """Its backward makes a whole gradient that differs by rank, as a fused loss does."""

    @staticmethod
    def forward(ctx, weight, data, how):
        ctx.weight, ctx.data, ctx.how = weight, data, how
        return (whole(weight) * data).sum()

    @staticmethod
    def backward(ctx, gradient):
        own = gradient * ctx.data
        return own if ctx.how == "returns it" else torch.zeros_like(ctx.weight).add_(own), None, None


def replicated(weight):
    if not isinstance(weight, DTensor):
        return weight
    return weight.redistribute(placements=[Replicate()] * weight.device_mesh.ndim).to_local()


def penalised(line, **options):
    def loss(model, rank, step):
        weight = model.blocks[0].up.weight
        plain = batch(7, shape=weight.shape)
        names = {"w": weight, "anchor": weight.detach() * 0.5 + 0.1, "plain": plain, "rank": rank}
        return eval(line, globals(), names | {"loss": plain_loss(model, rank, step)})

    def script(loop):
        loop.train(1)
        with loop.no_sync():
            loop.loss(1).backward()
        loop.loss(2).backward()

    # On three ranks, the four rows leave one shard empty.
    same_result(script, lambda: Net(depth=1, hidden=4), loss=loss, **options)


def test_penalty_on_a_weight_gives_the_unsharded_gradient(ranks):
    ranks(3, each_of, penalised, {line: line for line in PENALTIES.strip().splitlines()})


def penalised_on_a_grid(line):
    penalised(line, mesh=mesh_2d())
    penalised(line, mesh=mesh_2d(), shard_optimizer=True)
    penalised(line, apply=sw.replicate)


@pytest.mark.soak
def test_penalty_on_a_replicated_weight_gives_the_unsharded_gradient(ranks, device):
    for line in PENALTIES.strip().splitlines():
        ranks(4, each_of, penalised_on_a_grid, {line: line})


def gathered_by_reductions():
    model, _ = twins(lambda: Net(depth=0, width=1001), shard_children)
    with mock.patch.object(DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor) as collective:
        loss = plain_loss(model, dist.get_rank(), 0)
        for tensor in (model.stem.weight, model.stem.weight * 2):
            loss = (
                loss + tensor.sum() + tensor.mean() + tensor.norm() + tensor.abs().norm(float("inf")) + tensor.T.sum()
            )
        loss.backward()
        model.stem.weight.grad.square().mean().item()
    return max(call.args[0].numel() for call in collective.call_args_list)


def test_sum_mean_and_norm_gather_no_weight_in_forward_or_backward(ranks):
    assert ranks(2, gathered_by_reductions) == [2, 2]


class Fused(Net):
    """Reads the head as TRL's fused loss does. In the second step, rank 1 has no label, and so no use for the head."""

    def forward(self, x, has_labels):
        hidden, weight, bias = self.blocks[0](self.stem(x)), whole(self.head.weight), whole(self.head.bias)
        return functional.linear(hidden, weight, bias).square().mean() if has_labels else hidden.sum() * 0


def fused_loss():
    def script(loop):
        loop.train(3)
        with loop.no_sync():
            loop.loss(1).backward()
        loop.loss(3).backward()

    same_result(
        script, Fused, shard_children, lambda model, rank, step: model(batch(rank, step), (rank, step) != (1, 1))
    )


@everywhere
def test_loss_that_reads_the_head_with_full_tensor_gives_the_unsharded_gradient(ranks):
    ranks(2, fused_loss)


def gathered_by_one_rank():
    class Lopsided(Net):
        def forward(self, x):
            x = self.stem(x)
            return x @ whole(self.head.weight).T if dist.get_rank() == 0 else x

    model, _ = twins(Lopsided, shard_children)
    with pytest.raises(sw.DivergenceError, match="rank 0: computing with all shards"):
        model(batch(0))


def test_rank_that_alone_gathers_a_weight_in_forward_gets_an_error_and_no_hang():
    sw.testing.run(gathered_by_one_rank, 2, 60)


VIEWS = ["t.data.view(-1)", "t.detach()[1]", "t.data.T[2, 1:]", "t.data[:, :2]", "t.data.flatten().chunk(2)[1]"]


def held_across_steps(line):
    def script(loop):
        """Lookahead on the views of a weight, and a look at the views of its gradient."""
        weight, seen = loop.model.blocks[1].up.weight, []
        optimizer, fast = (
            torch.optim.AdamW(loop.model.parameters(), 0.05, eps=0.1, fused=True),
            eval(line, {"t": weight}),
        )
        slow = fast.clone()
        loop.loss().backward()
        of_gradient = eval(line, {"t": weight.grad})
        for step in range(2):
            loop.loss(step).backward()
            seen.append(whole(of_gradient).clone())
            of_gradient.mul_(0.5)
            optimizer.step()
            fast.copy_(slow.lerp_(fast, 0.5))
        weight.data = weight.data * 2
        return [*seen, whole(fast).clone()]

    same_result(script)


@pytest.mark.slow_when_simulated
def test_view_that_is_held_across_steps_follows_its_base(ranks, device):
    ranks(2, each_of, held_across_steps, {line: line for line in VIEWS})


def given_anothers_memory(line):
    def script(loop):
        exec(line, {"a": loop.model.blocks[0].up, "b": loop.model.blocks[1].up, "torch": torch, "nn": nn})
        loop.train(1)

    refused(r"blocks.1.up.weight would share its memory with blocks.0.up.weight.*clone", script)


SHARINGS = [
    "b.weight.data = a.weight.data",
    "b.weight.data = a.weight",
    "with torch.no_grad(): b.weight.set_(a.weight)",
]


def test_parameter_cannot_take_the_memory_of_another(ranks):
    ranks(2, each_of, given_anothers_memory, {line: line for line in SHARINGS})


def swapped_with_a_copy():
    def script(loop):
        """As an average of the weights is swapped in for evaluation."""
        loop.train(1)
        a, b = (block.up.weight for block in loop.model.blocks[:2])
        kept, b.data = b.data, a.data.clone()
        with torch.no_grad():
            loop.loss()
        b.data = kept
        loop.train(1)

    same_result(script)


def test_parameter_can_take_a_copy_and_then_its_own_memory_back(ranks):
    ranks(2, swapped_with_a_copy)


def formatted_norm():
    def script(loop):
        loop.loss().backward()
        return float(f"{nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0):.3f}")

    same_result(script)


def test_norm_from_torchs_clipping_can_be_formatted(ranks):
    ranks(2, formatted_norm)
