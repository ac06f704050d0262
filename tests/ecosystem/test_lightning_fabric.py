import copy

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from support.clients import assert_same_gradients, seed_own_data, shard_blocks, twin_backward
from torch import nn

from shardwise.testing import run


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(2))
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def loss_fn(model):
    return model(torch.randn(3, 5)).square().mean()


def start(transport="auto", **options):
    strategy = ModelParallelStrategy(
        lambda model, mesh: shard_blocks(model, mesh=mesh["data_parallel"], transport=transport),
        data_parallel_size=dist.get_world_size(),
        tensor_parallel_size=1,
        **options,
    )
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
    fabric.launch()
    return fabric


def accumulates(transport):
    fabric = start(transport)
    torch.manual_seed(0)
    twin = Stack()
    model = fabric.setup_module(copy.deepcopy(twin))
    optimizers = [
        fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1)),
        torch.optim.SGD(twin.parameters(), 0.1),
    ]
    for turn in range(6):
        accumulating = turn % 3 < 2
        twin_backward(twin, loss_fn, turn)
        seed_own_data(turn)
        with fabric.no_backward_sync(model, enabled=accumulating):
            fabric.backward(loss_fn(model))
        if not accumulating:
            assert_same_gradients(model, twin)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


# Fabric installs signal handlers and exit hooks, so it gets ranks of its own.
@pytest.mark.parametrize("transport", ["shared", "collective"])
def test_fabric_accumulates_the_unsharded_gradients(transport):
    run(accumulates, 2, args=[transport])


def resumes(path, distributed):
    def build():
        with fabric.init_module(empty_init=True):
            model = Stack()
        model = fabric.setup_module(model)
        return {"model": model, "optimizer": fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.1))}

    def train(state, step):
        seed_own_data(step)
        fabric.backward(loss_fn(state["model"]))
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return [parameter.full_tensor() for parameter in state["model"].parameters()]

    fabric = start(save_distributed_checkpoint=distributed)
    first = build()
    train(first, 0)
    fabric.save(path, first)
    expected = train(first, 1)
    second = build()
    fabric.load(path, second)
    torch.testing.assert_close(train(second, 1), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:DTensor random operators")  # Fabric initialises the shards in place.
@pytest.mark.parametrize("distributed", [True, False], ids=["sharded checkpoint", "one file"])
def test_fabric_resumes_a_model_built_on_meta_exactly(tmp_path, distributed):
    run(resumes, 2, args=[tmp_path / "saved", distributed])
