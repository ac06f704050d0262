"""`checkpoint_activations` and `offload_activations` change no gradient and no buffer."""

import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import simulator
from support.devices import here, placed
from support.storing import weights_and_buffers, whole
from torch import nn

import shardwise as sw

WIDTH = 8


class Stateful(nn.Module):
    """Each kind of write to a buffer. What is written changes the gradient."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.calls, self.length = kind, nn.Linear(WIDTH, WIDTH), 0, 0
        self.register_buffer("scale", torch.ones(1 << 18 if "large" in kind else 1))
        self.register_buffer("table", None)

    def forward(self, x):
        scale = self.scale[0] + 0
        if self.kind == "in place":
            self.scale.mul_(1.5)
        elif self.kind == "rebound":
            self.scale = self.scale + x.detach().abs().mean()
        elif self.kind == "large, through data, from the third call":
            self.calls += 1
            if self.calls > 2:
                self.scale.data.add_(1)
        elif self.kind == "cached table":
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x), device=x.device)[:, None] / len(x)
            x = x * self.table[: len(x)]
        elif self.kind == "registered late":
            if not hasattr(self, "late"):
                self.register_buffer("late", torch.zeros((), device=x.device))
            scale = self.late.add_(1) + 0
        return self.linear(x * scale).tanh()


class WithoutBuffers(nn.Linear):
    """It keeps its state in plain attributes, or draws from a generator that torch does not restore."""

    def __init__(self, line):
        super().__init__(WIDTH, WIDTH)
        self.line, self.calls, self.plain, self.is_hooked = line, 0, torch.ones(()), False
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        names = {"self": self, "scale": 1.0}
        exec(self.line, {"torch": torch, "random": random, "np": np}, names)
        return super().forward(x * float(names["scale"])).tanh()


LINES = """
self.calls += 1; scale = self.calls
scale = self.plain = self.plain * 1.5
scale = self.plain.mul_(1.5)
scale = torch.rand((), generator=self.generator)
scale = random.random() + np.random.rand()
if not self.is_hooked: self.is_hooked = bool(self.weight.register_hook(lambda gradient: gradient * 3))
"""


def sharing():
    first, second = Stateful("in place"), Stateful("in place")
    second.scale = first.scale
    return nn.Sequential(first, second)


KINDS = ("in place", "rebound", "large, through data, from the third call", "cached table", "registered late")
LAYERS = {kind: functools.partial(Stateful, kind) for kind in KINDS} | {
    **{line: functools.partial(WithoutBuffers, line) for line in LINES.strip().splitlines()},
    "shared": sharing,
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral norm by hook": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}


class Block(nn.Sequential):
    pass


def outcome(layer, backend=None, retains=True, **options):
    """Two forwards before each backward, and two backwards of each graph."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(*(Block(nn.Linear(WIDTH, WIDTH), LAYERS[layer](), nn.Linear(WIDTH, WIDTH)) for _ in range(2)))
    sw.shard(model, units=[Block], **options)
    if backend:
        torch.compiler.reset()
        for block in model:
            block.compile(backend=backend, dynamic=False)
    torch.manual_seed(dist.get_rank())
    for step in range(2):
        loss = sum(model(torch.randn(rows + step, WIDTH)).square().sum() for rows in (3, 4))
        if retains and not backend:
            loss.backward(retain_graph=True)
        loss.backward()
    return weights_and_buffers(model), whole([parameter.grad for parameter in model.parameters()])


def recomputes():
    for layer in LAYERS:
        actual, expected = outcome(layer, checkpoint_activations=True), outcome(layer)
        torch.testing.assert_close(actual, expected, msg=lambda text, layer=layer: f"{layer}: {text}")


def test_recomputation_sees_and_leaves_the_state_of_the_first_run(ranks):
    ranks(2, recomputes)


class Conditioned(nn.Linear):
    def forward(self, x):
        return super().forward(x * self.condition).tanh()


def conditioned_from_outside(**options):
    torch.manual_seed(0)
    encoder, block = nn.Linear(WIDTH, WIDTH), Conditioned(WIDTH, WIDTH)
    sw.shard(model := nn.Sequential(block), units=[], **options)
    torch.manual_seed(dist.get_rank())
    loss = 0
    for x in torch.randn(2, 3, WIDTH):
        block.condition = encoder(x)
        loss = loss + model(x).square().sum()
    loss.backward()
    return whole([each.grad for each in (*model.parameters(), *encoder.parameters())])


def test_recomputation_sees_the_attribute_that_was_set_for_its_call(ranks):
    actual, expected = (ranks(2, conditioned_from_outside, checkpoint_activations=each) for each in (True, False))
    torch.testing.assert_close(actual, expected)


def evaluated_before_backward(**options):
    torch.manual_seed(0)
    model = sw.shard(nn.Sequential(Block(nn.Linear(WIDTH, WIDTH), nn.Dropout())), units=[Block], **options)
    torch.manual_seed(dist.get_rank())
    loss = model(torch.randn(3, WIDTH)).square().sum()
    model.eval()
    loss.backward()
    assert not any(module.training for module in model.modules())
    return whole([parameter.grad for parameter in model.parameters()])


def test_recomputation_runs_in_the_mode_of_the_first_run(ranks):
    actual, expected = (ranks(2, evaluated_before_backward, checkpoint_activations=each) for each in (True, False))
    torch.testing.assert_close(actual, expected)


def stepped_before_backward(fused):
    model = sw.shard(
        nn.Sequential(Block(nn.Linear(WIDTH, WIDTH), nn.Tanh())), units=[Block], checkpoint_activations=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    first, second = (model(torch.randn(3, WIDTH)).sum() for _ in range(2))
    second.backward()
    optimizer.step()
    with pytest.raises(sw.UsageError, match="Block were stepped or edited between a forward and its backward"):
        first.backward()


@pytest.mark.parametrize("fused", [False, True])
def test_forward_is_not_recomputed_with_other_weights(ranks, fused):
    ranks(2, stepped_before_backward, fused)


def compiled(layer):
    torch.testing.assert_close(outcome(layer, "aot_eager", checkpoint_activations=True), outcome(layer, retains=False))


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # Dynamo looks at it.
@pytest.mark.parametrize("layer", ["batch norm", KINDS[2], "registered late"])
def test_compiled_recomputation_sees_and_leaves_the_buffers_of_the_first_run(ranks, layer):
    ranks(2, compiled, layer)


def compiles_with_constant_buffers():
    graphs = []
    torch.compiler.reset()
    model = sw.shard(nn.Sequential(Stateful("constant"), Stateful("constant")), checkpoint_activations=True)
    model[0].compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    for _ in range(2):
        model(torch.ones(2, WIDTH)).sum().backward()
        model.zero_grad()
    assert any("tag_activation_checkpoint" in code for code in graphs)


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_unit_that_only_reads_its_buffers_is_compiled(ranks):
    ranks(2, compiles_with_constant_buffers)


def shares_memory():
    model, addresses = sw.shard(nn.Sequential(Stateful("large"), Stateful("large")), checkpoint_activations=True), []
    model[0].linear.register_forward_pre_hook(lambda *_: addresses.append(torch._C._data_address(model[0].scale)))
    model(torch.ones(2, WIDTH)).sum().backward()
    assert len(addresses) == 2 and len(set(addresses)) == 1


def test_large_buffer_that_nothing_writes_is_not_copied(ranks):
    ranks(2, shares_memory)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)

    def forward(self, x, same, *, memory, mask):
        assert x is same
        return x + self.dropout(self.query(x).tanh() * self.key(memory)) * mask


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Attending() for _ in range(5))
        self.inputs = []

    def forward(self, x):
        mask, x = x > 0, self.first(x)
        memory = x.T.contiguous().T
        for block in self.blocks:
            self.inputs.append(weakref.ref(x.untyped_storage()))
            x = block(x, x, memory=memory, mask=mask)
        return x


def long_sequences(**options):
    torch.manual_seed(0)
    model = sw.shard(Decoder(), **options)
    torch.manual_seed(dist.get_rank())
    first, second, unused = (model(placed(torch.randn(4096, WIDTH))).square().mean() for _ in range(3))
    alive = sum(each() is not None for each in model.inputs)
    second.backward(retain_graph=True)  # Its end fetches an input of `first`.
    unused.backward()  # Its end fetches an input of `second`, which is then dropped.
    del second
    gc.collect()
    first.backward()
    return alive, whole([parameter.grad for parameter in model.parameters()])


def offloads():
    (alive, gradients), (_, expected) = long_sequences(offload_activations=True), long_sequences()
    torch.testing.assert_close(gradients, expected)
    assert alive == (15 if here().type == "cpu" else 0)


def test_offloaded_inputs_leave_the_device_and_give_the_same_gradients(ranks, device):
    ranks(2, offloads)


def edits_its_input():
    blocks = (Block(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)) for _ in range(2))
    model = sw.shard(nn.Sequential(nn.Linear(WIDTH, WIDTH), *blocks), offload_activations=True)
    loss = model(placed(torch.randn(4096, WIDTH))).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    if here().type == "sim":
        simulator.start().take_races()  # The edit has met the copy, which is never used.


@pytest.mark.soak
def test_unit_that_edits_its_input_is_refused(ranks, device):
    ranks(2, edits_its_input)
