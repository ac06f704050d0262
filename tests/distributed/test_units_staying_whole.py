"""A unit's memory is released after forward however its weights were kept, or else one warning says why not."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from support.devices import here, placed
from support.loops import each_of, everywhere, same_result
from support.parity import Block, Net, batch, plain_loss, shard_blocks
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardwise as sw

DEPTH = 6


class KeptOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight.t()
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.t(), None


class Quantised(Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.up.requires_grad_(False)

    def forward(self, x):
        return x + self.down(KeptOnContext.apply(x, self.up.weight).tanh())


class Packed(Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.packed = nn.Parameter(torch.randn(width, hidden).view(torch.int32), requires_grad=False)

    def forward(self, x):
        return x + self.down((x @ self.packed.view(torch.float32)).tanh())


class SideLoss(Block):
    def forward(self, x):
        self.side = self.up(x * 2).square().mean()
        return super().forward(x)


class Collecting(Block):
    def forward(self, x):
        self.outputs = [self.down(self.up(x))]
        self.side = self.outputs[0].square().mean()
        return x * 1


class PassedThrough(Block):
    def forward(self, x):
        def pack(tensor):
            return tensor if isinstance(tensor._base if tensor._is_view() else tensor, nn.Parameter) else tensor.clone()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return super().forward(x)


class SavingViews(Block):
    def forward(self, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return checkpoint(super().forward, x, use_reentrant=False, context_fn=contexts)


class Logging(Block):
    def forward(self, x):
        self.last = self.up.weight.norm()
        return super().forward(x)


def product(x, weight):
    return torch.tanh(x @ weight.t())


class Scripted(Block):
    def forward(self, x):
        return x + self.down(torch.jit.script(product)(x, self.up.weight))


class Penalised(Block):
    def forward(self, x):
        y = super().forward(x)
        self.side = torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()
        return y


class Tangent(Block):
    def forward(self, x):
        with forward_ad.dual_level():
            return sum(forward_ad.unpack_dual(super().forward(forward_ad.make_dual(x, torch.ones_like(x))))) / 2


def whole_blocks(block):
    """How many blocks hold whole weights at the end of each forward, by their storages and by `stats`."""
    storages, counts = {}, []

    def note(module, args):
        storages[module] = module.up.weight.untyped_storage()

    def loss(model, rank, step):
        return plain_loss(model, rank, step) + sum(getattr(each, "side", 0) for each in model.blocks)

    def script(loop):
        for each in loop.model.blocks if loop.is_sharded else ():
            each.register_forward_pre_hook(note)
        for step in range(3):
            value = loop.loss(step, loss)
            if loop.is_sharded:
                counts.append(sum(bool(unit.gathered_bytes) for unit in sw.stats(loop.model.blocks).values()))
                if sw.stats(loop.model)["blocks.0"].transport != "shared":
                    counts.append(sum(bool(each.nbytes()) for each in storages.values()))
            value.backward()

    same_result(script, lambda: Net(DEPTH, block=block))
    return max(counts)


def released(block):
    assert whole_blocks(block) <= 2


@everywhere
@pytest.mark.parametrize("block", [Quantised, Packed, SideLoss, Collecting, PassedThrough, SavingViews])
def test_unit_is_released_after_forward(ranks, block):
    ranks(2, released, block)


def released_or_reported(block):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = whole_blocks(block)
    messages = [str(each.message) for each in caught if "blocks." in str(each.message)]
    assert count <= 2 or messages
    assert len(messages) == len(set(messages)) and all("B" in each or "bytes" in each for each in messages)


@everywhere
def test_unit_that_must_stay_whole_is_named_once(ranks):
    blocks = [Logging, Penalised, Tangent] + [Scripted] * hasattr(torch.jit, "script")  # Gone in torch 2.16.
    ranks(2, each_of, released_or_reported, {each.__name__: each for each in blocks})


def held_bytes():
    if here().type != "cpu":
        return torch.accelerator.memory_allocated()
    with open("/proc/self/smaps_rollup") as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("Anonymous"))


def unsharded_once():
    model = shard_blocks(placed(Net(DEPTH, width=6, hidden=2**17)))
    with torch.no_grad():
        model(batch(dist.get_rank(), shape=(1, 6)))
    before, unit_bytes = held_bytes(), 4 * sum(each.numel() for each in model.blocks[0].parameters())
    with contextlib.ExitStack() as stack:
        for block in model.blocks:
            block.unshard()
            stack.callback(block.reshard)
        assert held_bytes() - before > (DEPTH - 3) * unit_bytes
    assert held_bytes() - before < 2 * unit_bytes


@everywhere
def test_memory_goes_back_after_unshard_and_reshard(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    sw.testing.run(unsharded_once, 2)
