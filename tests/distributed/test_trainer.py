"""The Trainer takes the steps that one process would take on all ranks' data."""

import functools
import math
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from support.regression import gradients, joined, network, samples, squared_error, weights
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.testing import assert_close

import shardwise as sw

sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
halving = functools.partial(StepLR, step_size=1, gamma=0.5)


def train_plainly(batches, build_optimizer=sgd, max_norm=math.inf, build_model=network):
    model = build_model()
    optimizer = build_optimizer(model.parameters())
    schedule, log = halving(optimizer), []
    for batch in batches:
        optimizer.zero_grad()
        loss = squared_error(model, batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        log.append(pytest.approx((loss.item(), norm.item(), schedule.get_last_lr()[0], len(batch[0])), rel=1e-4))
        optimizer.step()
        schedule.step()
    return weights(model), log


def log_of(results):
    return [(result.loss, result.grad_norm, result.lr, result.count) for result in results]


def fit_batches(micro_batch_size, **options):
    with sw.Trainer(
        network(), squared_error, optimizer=sgd, lr_schedule=halving, max_grad_norm=0.5, **options
    ) as trainer:
        results = trainer.fit(sw.Batches(samples(15), 7, micro_batch_size=micro_batch_size, shuffle=False), epochs=2)
    return weights(trainer.model), log_of(results)


@pytest.mark.parametrize(
    ("world_size", "micro_batch_size", "options"),
    [
        (1, None, {}),
        (2, 1, {"strategy": "shard_grad_op"}),
        (2, 3, {"strategy": "no_shard"}),
        (3, 2, {"strategy": "full_shard"}),
        (4, 1, {"strategy": "hybrid_shard", "shard_size": 2}),
    ],
)
def test_steps_are_the_same_at_any_world_size_and_strategy(ranks, world_size, micro_batch_size, options):
    expected, log = train_plainly([samples(15)[start : start + 7] for start in (0, 7, 14)] * 2, max_norm=0.5)
    results = ranks(world_size, fit_batches, micro_batch_size, **options)
    assert_close(results[0][0], expected)
    assert results[0][1] == log
    assert all(result[1] == results[0][1] for result in results)


@dataclass
class Tokens:
    features: torch.Tensor
    labels: torch.Tensor


def token_batch(unmasked):
    labels = torch.arange(12) % 5
    return Tokens(samples(12, unmasked)[:][0], labels.masked_fill(torch.arange(12) >= unmasked, -100))


def token_loss(model, batch):
    return nn.functional.cross_entropy(model(batch.features), batch.labels)


def masked_backward(shares):
    trainer = sw.Trainer(network()[:3], token_loss, count_fn=lambda batch: (batch.labels >= 0).sum())
    loss = trainer.backward(*map(token_batch, shares[dist.get_rank()]))
    assert {name: part.shape for name, part in trainer.local_gradients().items()} == {
        name: part.shape for name, part in trainer.local_shards().items()
    }
    return loss, gradients(trainer.model), trainer.step().count, trainer.local_gradients()


@pytest.mark.parametrize("shares", [[[1, 7], [0, 12]], [[0], [1, 7, 12]], [[1, 7, 0, 12], []]])
def test_micro_batches_are_weighted_by_their_tokens(ranks, shares):
    reference, batches = network()[:3], [token_batch(count) for count in (1, 7, 0, 12)]
    loss = token_loss(reference, Tokens(*joined((batch.features, batch.labels) for batch in batches)))
    loss.backward()
    for result in ranks(2, masked_backward, shares):
        assert_close(result, (loss.item(), gradients(reference), 20.0, {}), rtol=1e-5, atol=1e-6)


def own_batches(rank, count):
    return [samples(2 + index + rank, 10 * rank + index)[:] for index in range(count)]


def with_metric(model, batch):
    return squared_error(model, batch), {"target": batch[1].mean()}


def fit_own_batches(counts, accumulate):
    mine = own_batches(dist.get_rank(), counts[dist.get_rank()])
    trainer = sw.Trainer(network(), with_metric, optimizer=sgd, lr_schedule=halving)
    metrics = trainer.evaluate(iter(mine))
    return metrics, log_of(trainer.fit(iter(mine), accumulate=accumulate)), weights(trainer.model)


@pytest.mark.parametrize(("counts", "accumulate"), [((3, 2), 1), ((1, 0), 1), ((1, 3), 2)])
def test_ranks_with_unequal_batches_end_and_count_each_sample_once(ranks, counts, accumulate):
    everyone = [own_batches(rank, count) for rank, count in enumerate(counts)]
    steps = [
        joined([batch for mine in everyone for batch in mine[start : start + accumulate]])
        for start in range(0, max(counts), accumulate)
    ]
    expected, log = train_plainly(steps)
    loss, metrics = with_metric(network(), joined(steps))
    for result in ranks(2, fit_own_batches, counts, accumulate):
        assert result[0] == pytest.approx({"loss": loss.item(), "target": metrics["target"].item()}, rel=1e-5)
        assert result[1] == log
        assert_close(result[2], expected)


def batches_tracked():
    trainer = sw.Trainer(nn.Sequential(nn.BatchNorm1d(4), network()), squared_error)
    trainer.training_step(*own_batches(dist.get_rank(), 1 + 2 * dist.get_rank()))
    return trainer.model[0].num_batches_tracked.item()


def test_repeated_batch_leaves_running_statistics_alone(ranks):
    assert ranks(2, batches_tracked) == [1, 3]


def poisoned_step(where, **options):
    def loss_fn(model, batch):
        loss = squared_error(model, batch)
        if dist.get_rank() == 1 and trainer.steps_done == 0:
            return loss + math.inf if where == "loss" else (loss - loss.detach()).sqrt()
        return loss

    trainer = sw.Trainer(network(), loss_fn, **options)
    batch = samples(3, dist.get_rank())[:]
    if options.get("on_non_finite") == "skip":
        assert trainer.training_step(batch).skipped
    else:
        with pytest.raises(sw.NonFiniteError, match="Step 1 has loss"):
            trainer.training_step(batch)
    assert_close(weights(trainer.model), weights(network()), rtol=0, atol=0)
    assert not trainer.local_gradients()
    assert not trainer.optimizer.state
    return trainer.steps_done


@pytest.mark.parametrize(
    ("where", "options", "steps"),
    [
        ("loss", {}, 0),
        ("gradient", {"max_grad_norm": 1}, 0),
        ("gradient", {"on_non_finite": "skip"}, 1),
        ("loss", {"on_non_finite": "skip", "step_in_backward": True}, 1),
    ],
)
def test_non_finite_step_on_one_rank_changes_nothing_on_any(ranks, where, options, steps):
    assert ranks(2, poisoned_step, where, **options) == [steps] * 2


def statistics_after(batches):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    trainer = sw.Trainer(model, squared_error, on_non_finite="skip")
    for batch in batches:
        trainer.training_step(batch, batch)
    return dict(model.named_buffers())


def test_skipped_step_leaves_no_trace_in_running_statistics(ranks):
    good = samples(3)[:]
    bad = (good[0] * math.nan, good[1])
    assert_close(ranks(2, statistics_after, [good, bad, good]), ranks(2, statistics_after, [good, good]))


def with_spare_weight():
    model = network()
    model[1].spare = nn.Parameter(torch.ones(3))
    return model


adamw = functools.partial(torch.optim.AdamW, lr=0.01, fused=True)


def fit_stepping_in_backward(strategy):
    trainer = sw.Trainer(
        with_spare_weight(),
        squared_error,
        optimizer=adamw,
        lr_schedule=halving,
        step_in_backward=True,
        strategy=strategy,
    )
    parameters, held = list(trainer.model.parameters()), []
    trainer.optimizer.register_step_pre_hook(lambda *_: held.append(sum(p.grad is not None for p in parameters)))
    trainer.fit(sw.Batches(samples(14), 7, micro_batch_size=2, shuffle=False))
    trainer.training_step(samples(4)[2 * dist.get_rank() : 2 * dist.get_rank() + 2])
    return weights(trainer.model), held[-3:]


@pytest.mark.parametrize("strategy", ["full_shard", "no_shard"])
def test_stepping_in_backward_gives_the_ordinary_weights_and_never_holds_all_gradients(ranks, strategy):
    batches = [samples(14)[:7], samples(14)[7:], samples(4)[:]]
    expected, _ = train_plainly(batches, adamw, build_model=with_spare_weight)
    for result, held in ranks(2, fit_stepping_in_backward, strategy):
        assert_close(result, expected)
        assert max(held) < 12


def own_loop():
    model = sw.shard(network())
    trainer = sw.Trainer(model, squared_error, optimizer=sgd(model.parameters()))
    inputs, targets = samples(4)[2 * dist.get_rank() : 2 * dist.get_rank() + 2]
    (trainer.forward(inputs) - targets).square().mean().backward()
    result = trainer.step()
    assert not trainer.eval().model.training
    return weights(model), result.skipped, trainer.training_step().skipped


def test_own_forward_and_backward_can_be_stepped(ranks):
    for result, skipped, empty_step_skipped in ranks(2, own_loop):
        assert_close(result, train_plainly([samples(4)[:]])[0])
        assert (skipped, empty_step_skipped) == (False, True)


def misuse():
    def refused(error, message, model=None, loss_fn=squared_error, **options):
        with pytest.raises(error, match=message):
            sw.Trainer(model or network(), loss_fn, **options).training_step(samples(2)[:])

    refused(ValueError, "step_in_backward cannot go with max_grad_norm", step_in_backward=True, max_grad_norm=1)
    refused(ValueError, "step_in_backward cannot go with Muon", step_in_backward=True, optimizer=sw.optim.Muon)
    refused(ValueError, "optimizer was built on parameters", optimizer=sgd(network().parameters()))
    refused(ValueError, "sharded already, so strategy", sw.shard(network()), strategy="no_shard")
    refused(ValueError, "save_every needs a checkpoint_dir", save_every=1)
    refused(ValueError, "count_fn must return", count_fn=lambda batch: -1)
    refused(TypeError, r"loss_fn must take \(model, batch\)", loss_fn=nn.MSELoss())
    refused(TypeError, r"mean loss.*shape \(2, 1\)", loss_fn=lambda model, batch: model(batch[0]))
    scale = nn.Parameter(torch.ones(()))
    refused(sw.UsageError, r"shape \(\) that is not in the model", optimizer=lambda own: torch.optim.SGD([*own, scale]))
    partly = network()
    sw.fully_shard(partly[1])
    refused(sw.UsageError, "0.weight lies in no unit", partly)
    with pytest.raises(sw.DataError, match="gave no batch on any rank in epoch 2"):
        sw.Trainer(network(), squared_error).fit(iter([samples(2)[:]]), steps=5)


def test_misuse_is_named(ranks):
    ranks(2, misuse)
