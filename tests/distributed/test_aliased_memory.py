"""Tensors that share memory unsharded do not come apart in silence, and a shard's missing memory crashes nothing."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from support.loops import each_of, refused, same_result
from support.parity import Net, plain_loss, twins, whole
from torch import nn
from torch.nn.utils import vector_to_parameters

import shardwise as sw
from shardwise.engine.tensors import layouts

ALIASES = """
b.weight.data = a.weight.data
b.weight = nn.Parameter(a.weight.detach(), requires_grad=False)
b.bias = nn.Parameter(a.weight.data[:, 1])
b.register_buffer("average", a.weight.data)
a.first_row = a.weight.detach()[0]
"""


def sharded_with_an_alias(line):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    exec(line, {"a": model[0], "b": model[1], "nn": nn})
    with pytest.raises(sw.UsageError, match=r"shares its memory with .*clone") as error:
        sw.shard(model)
    assert "0.weight" in str(error.value) and type(model[0].weight) is nn.Parameter
    with pytest.raises(sw.UsageError, match="shares its memory with"):
        for module in (*model, model):
            sw.fully_shard(module)


def test_tensor_that_shares_a_weights_memory_is_refused_at_sharding(ranks):
    ranks(2, each_of, sharded_with_an_alias, {line: line for line in ALIASES.strip().splitlines()})


def columns_of_one_matrix():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    values = torch.arange(32.0).view(4, 8)
    model[0].weight, model[1].weight = map(nn.Parameter, values.chunk(2, 1))
    sw.shard(model)
    torch.testing.assert_close(torch.cat([whole(each.weight) for each in model], 1), values)


def test_weights_may_lie_side_by_side_in_one_storage(ranks):
    ranks(2, columns_of_one_matrix)


def used_from_a_list():
    model = Net()
    before = [model.stem.weight]
    sw.shard(model)
    with pytest.raises(sw.UsageError, match=r"the loss uses stem.weight from before it was sharded"):
        (plain_loss(model, 0, 0) + before[0].sum()).backward()


def test_gradient_of_a_parameter_from_before_sharding_is_not_lost_in_silence(ranks):
    ranks(2, used_from_a_list)


def flat_training(assigns_again):
    """As optimizers do that keep all weights in one vector."""

    def script(loop):
        parameters = list(loop.model.parameters())
        flat = nn.Parameter(torch.cat([whole(each).detach().flatten() for each in parameters]))
        optimizer = torch.optim.SGD([flat], lr=0.05, fused=True)
        for step in range(4):
            if assigns_again or step == 0:
                vector_to_parameters(flat.data, parameters)
            loop.model.zero_grad()
            loop.loss(step).backward()
            flat.grad = torch.cat([whole(each.grad).flatten() for each in parameters])
            optimizer.step()
        vector_to_parameters(flat.data, parameters)

    return script


def with_a_flat_vector():
    same_result(flat_training(assigns_again=True))
    refused(r"assigned to .data of \S+ has been written to since", flat_training(assigns_again=False))


def test_write_to_a_tensor_that_was_assigned_to_data_is_applied_or_refused(ranks):
    ranks(2, with_a_flat_vector)


def given_a_replicas_values():
    def script(loop):
        loop.train(1)
        a, b = (block.up.weight for block in loop.model.blocks[:2])
        b.data = whole(a).detach() if loop.is_sharded else a.detach().clone()
        loop.train(4)

    same_result(script, apply=sw.replicate)


def test_full_tensor_of_a_replicated_weight_counts_as_a_copy(ranks):
    ranks(2, given_a_replicas_values)


USES = """
w.data.set_(torch.ones(w.shape))
with torch.no_grad(): w.set_(torch.ones(w.shape))
old = w.grad.data; w.grad.set_(torch.ones(w.shape)); result = old.sum().item()
w.data.apply_(lambda value: value * 2)
result = torch.tensor([w.grad.norm(), w.grad.sum()]), torch.tensor([w.grad.argmax()])
result = w.grad.norm().numpy(), w.numpy(force=True), np.mean([w.grad.norm(), w.grad.sum()])
"""


def used(line):
    def script(loop):
        loop.loss().backward()
        names = {"w": loop.model.stem.weight, "torch": torch, "np": np, "result": None}
        exec(line, names)
        loop.loss(1).backward()
        return names["result"]

    same_result(script)


def test_functions_that_go_around_torchs_dispatch_give_the_unsharded_result(ranks):
    ranks(2, each_of, used, {line: line for line in USES.strip().splitlines()})


REFUSALS = """
w.detach().numpy()
torch.from_dlpack(w.detach())
w.share_memory_()
torch.zeros(w.shape).data = w.data
"""


def asked_for_memory(line):
    def script(loop):
        exec(line, {"w": loop.model.stem.weight, "torch": torch})

    refused(r"stem.weight.*full_tensor", script)


def test_function_that_needs_the_whole_memory_is_refused_by_name(ranks):
    ranks(2, each_of, asked_for_memory, {line: line for line in REFUSALS.strip().splitlines()})


def wholes_left_alive():
    model, _ = twins()
    gathered, gather = [], layouts.whole

    def noting(tensor, **options):
        gathered.append(weakref.ref(result := gather(tensor, **options)))
        return result

    gc.disable()
    try:
        with mock.patch.object(layouts, "whole", noting):
            model.stem.weight.detach().cumsum(0)
        return [each() is not None for each in gathered]
    finally:
        gc.enable()


def test_operator_on_whole_tensors_frees_them_without_the_garbage_collector(ranks):
    assert ranks(2, wholes_left_alive) == [[False]] * 2
