"""Parameters, containers, layers and uses of autograd that sharding tends to get wrong."""

import copy
import dataclasses
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from support.loops import same_result
from support.parity import (
    Block,
    Net,
    assert_same_gradients,
    assert_same_weights,
    batch,
    check,
    plain_loss,
    reference_backward,
    shard_blocks,
    shard_children,
    train_both,
    twins,
    whole,
)
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import shardwise as sw

BF16 = sw.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.block = Block()
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.block(self.embed(x.abs().long())))


def tied(units):
    def shard(model):
        for name in units:
            sw.fully_shard(getattr(model, name))
        sw.fully_shard(model)

    model, reference = twins(Tied, shard)
    assert model.head.weight is model.embed.weight
    train_both(model, reference)


@pytest.mark.parametrize("units", [("block",), ("embed", "block", "head"), ("head",)], ids=str)
def test_tied_weight_is_one_parameter_with_both_gradients(ranks, transport, units):
    ranks(2, tied, units)


class Odd(Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.zeros(0, width))
        self.thin = nn.Parameter(torch.zeros(3, 0))
        self.row = nn.Parameter(torch.randn(1, width))
        self.turned = nn.Parameter(torch.randn(5, width).t() / 4)
        self.wide = nn.Parameter(torch.randn(width, dtype=torch.float64))
        self.turn = nn.Parameter(torch.randn(width, dtype=torch.complex64))
        self.codes = nn.Parameter(torch.arange(251, 256).to(torch.uint8), requires_grad=False)
        self.mask = nn.Parameter(torch.arange(width) % 2 == 0, requires_grad=False)
        self.tiny = nn.Parameter(torch.randn(width).to(torch.float8_e4m3fn), requires_grad=False)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, x):
        assert self.codes.tolist() == [251, 252, 253, 254, 255] and self.wide.dtype == torch.float64
        extra = (x @ self.turned).sum(1, True) + self.empty.sum() + self.thin.sum() + self.tiny.float()
        extra = (
            extra + (x * self.turn).abs() + (x * self.wide).float() * self.mask + self.conv(x.view(1, 2, 2, 6)).mean()
        )
        return torch.tanh(super().forward(x) * self.scale + self.row + extra)


def odd_net():
    return Net(depth=2, block=Odd)


@pytest.mark.parametrize("options", [{}, {"apply": sw.replicate}], ids=str)
def test_any_shape_stride_and_dtype_of_parameter(ranks, transport, options):
    ranks(4, check, odd_net, options=options, rtol=1e-4, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Boxed:
    value: torch.Tensor


class Outputs(Block):
    kind = ""

    def forward(self, x):
        y = super().forward(x.value if isinstance(x, Boxed) else x)
        if self.kind == "hidden":
            self.side = (y @ self.up.weight.t()).square().mean()
        if self.kind == "edits its input":
            x += y.detach() @ self.down.weight[:, :6]
        return {
            "view": lambda: (y @ self.down.weight)[:, :6],
            "dataclass": lambda: Boxed(y),
            "object": lambda: types.SimpleNamespace(inner=[{"y": y}]),
            "closure": lambda: lambda: y,
            "weight": lambda: (y, self.down.bias, self.up.weight[0]),
            "hidden": lambda: y,
            "edits its input": lambda: None,
        }[self.kind]()


class OutputNet(Net):
    def forward(self, x, only_hidden=False):
        x = self.stem(x)
        for block in self.blocks:
            kind = block.kind
            if kind == "edits its input":
                x = x.clone()
                block.up.requires_grad_(False)
            out = block(Boxed(x) if kind == "dataclass" else x)
            x = {
                "view": lambda out=out: out.mul_(0.5),
                "dataclass": lambda out=out: out.value,
                "object": lambda out=out: out.inner[0]["y"],
                "closure": out,
                "weight": lambda out=out: out[0] * out[1] + out[2],
                "hidden": lambda out=out: out,
                "edits its input": lambda x=x: x,
            }[kind]()
        return self.head(x)


def outputs(kind):
    def build():
        model = OutputNet(block=Outputs)
        for block in model.blocks:
            block.kind = kind
            block.up.requires_grad_(kind != "edits its input")
        return model

    def loss(model, rank, step):
        main = plain_loss(model, rank, step)
        return sum(block.side for block in model.blocks) + (main if step % 2 else 0) if kind == "hidden" else main

    check(build, shard_blocks, loss, steps=4)


@pytest.mark.parametrize("kind", ["view", "dataclass", "object", "closure", "weight", "hidden", "edits its input"])
def test_backward_finds_a_unit_however_its_result_leaves_it(ranks, transport, kind):
    ranks(2, outputs, kind)


def casts_inside_containers():
    class Taker(nn.Linear):
        def forward(self, boxed, pair, *, named):
            assert {each.dtype for each in (boxed.value, pair[0], named["x"])} == {torch.bfloat16}
            assert pair[1].dtype == torch.int64
            return Boxed(super().forward(boxed.value))

    policy = sw.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    x = batch(0)
    result = sw.fully_shard(Taker(6, 2), mp_policy=policy)(Boxed(x), [x, x.long()], named={"x": x})
    assert result.value.dtype == torch.float32


def test_policy_casts_inside_containers(ranks):
    ranks(2, casts_inside_containers)


def direct_calls(model, rank, step):
    x = model.blocks[1].down(model.blocks[0].up(batch(rank, step)))
    return model.head(x).square().mean()


def test_submodule_can_be_called_from_outside_its_unit(ranks, transport):
    ranks(2, check, Net, shard_blocks, direct_calls)


def tied_net():
    model = Net()
    model.blocks[1].down.weight, model.blocks[1].down.bias = model.blocks[0].down.weight, None
    return model


def test_directly_called_submodule_may_hold_only_a_tied_weight(ranks, transport):
    ranks(2, check, tied_net, shard_blocks, direct_calls)


def fused_loss(model, rank, step):
    hidden = model(batch(rank, step))
    return functional.linear(hidden, model.head.weight.t()).square().mean()


def reading_a_weight():
    check(Net, shard_blocks, fused_loss)
    model, _ = twins(Net, shard_children)
    with pytest.raises(sw.UsageError, match=r"head.weight is sharded here.*unshard"):
        fused_loss(model, 0, 0)


def test_reading_a_weight_works_at_the_root_and_is_named_elsewhere(ranks, transport):
    ranks(2, reading_a_weight)


def editing(how):
    model, reference = twins()
    train_both(model, reference, steps=1)

    @torch.no_grad()
    def edit(module, args):
        if how == "in place":
            module.weight.mul_(0)
        elif how == "through data":
            module.weight.data[0].zero_()
        else:
            module.weight.data = module.weight * 0

    handle = model.blocks[1].up.register_forward_pre_hook(edit if dist.get_rank() else lambda *_: None)
    with pytest.raises(sw.ShardwiseError, match=r"blocks.1.up.weight was edited"):
        model(batch(0))
    handle.remove()
    train_both(model, reference)


@pytest.mark.parametrize("how", ["in place", "through data", "assigning data"])
def test_edit_inside_forward_is_named_and_corrupts_nothing(ranks, transport, how):
    ranks(2, editing, how)


def penalty(model, rank, step):
    x = batch(rank, step).requires_grad_()
    before = [each.grad for each in model.blocks[0].parameters()]
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    assert all(each.grad is grad for each, grad in zip(model.blocks[0].parameters(), before, strict=True))
    return slope.square().sum() + (output.mean() if step % 2 else 0)


class Forces(Net):
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)[0]


class Functional(Net):
    def forward(self, x):
        return torch.func.vmap(torch.func.jacrev(self.blocks[0]))(self.stem(x))


def twice(model, rank, step):
    output = model(batch(rank, step))
    (output.mean() * (1 if isinstance(model, sw.FSDPModule) else 0.5)).backward(retain_graph=True)
    return output.square().mean()


def two_forwards(model, rank, step):
    return (model(batch(rank, step)) * model(batch(rank, step + 9))).mean()


def parameter_gradient_penalty(model, rank, step):
    parameters = list(model.parameters())
    slopes = torch.autograd.grad(plain_loss(model, rank, step), parameters, create_graph=True)
    return sum(slope.square().sum() for slope in slopes)


def hessian(model, rank, step):
    def energy(x):
        return model(x).square().sum()

    return torch.autograd.functional.hessian(energy, batch(rank, step, (6,)), create_graph=True, vectorize=True).sum()


def only_a_captured_feature(model, rank, step):
    features = []
    with model.blocks[1].up.register_forward_hook(lambda module, args, output: features.append(output)):
        model(batch(rank, step))
    return features[0].square().mean()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, grad.t() @ ctx.x


class Stashing(Block):
    def forward(self, x):
        return self.down(Product.apply(x, self.up.weight))


def stashing_net():
    return Net(block=Stashing)


def net_with_a_layer_in_two_units():
    model = Net()
    model.blocks[2].up = model.blocks[0].up
    return model


def autocast(model, rank, step):
    with torch.autocast("cpu", torch.bfloat16):
        return plain_loss(model, rank, step)


def saved_on_cpu(model, rank, step):
    with torch.autograd.graph.save_on_cpu():
        return plain_loss(model, rank, step)


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (Net, penalty),
        (Forces, plain_loss),
        (Functional, plain_loss),
        (Net, twice),
        (Net, two_forwards),
        (Net, parameter_gradient_penalty),
        (Net, hessian),
        (Net, only_a_captured_feature),
        (stashing_net, plain_loss),
        (net_with_a_layer_in_two_units, plain_loss),
        (Net, autocast),
        (Net, saved_on_cpu),
    ],
)
def test_any_use_of_autograd(ranks, transport, build, loss):
    ranks(2, check, build, shard_blocks, loss, rtol=1e-4, atol=1e-5)


def chosen_inputs():
    model, reference = twins()
    for each, ranks in ((model, [dist.get_rank()]), (reference, range(2))):
        for rank in ranks:
            (plain_loss(each, rank, 0) / len(ranks)).backward(inputs=list(each.blocks[1].parameters()))
    assert_same_gradients(model, reference)


def test_backward_with_inputs_fills_just_those_gradients(ranks, transport):
    ranks(2, chosen_inputs)


def stale_graph():
    model, _ = twins()
    loss = plain_loss(model, 0, 0)
    with torch.no_grad():
        model.blocks[1].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_edit_between_forward_and_backward_fails_as_it_does_unsharded(ranks, transport):
    ranks(2, stale_graph)


def freezing():
    model, reference = twins()
    for each in (model, reference):
        each.requires_grad_(False)
        each(batch(0))
        each.blocks[2].up.requires_grad_()
    train_both(model, reference)
    trainable = sw.stats(model)["blocks.2"]
    assert trainable.reduce_bytes == 3 * 49 * 4 and trainable.gradient_bytes == 28 * 4
    assert sw.stats(model)["blocks.0"].reduce_bytes == sw.stats(model)["blocks.0"].gradient_bytes == 0
    for each in (model, reference):
        each.requires_grad_()
    train_both(model, reference)


def test_only_trainable_weights_cost_gradient_bytes_and_any_can_be_unfrozen(ranks, transport):
    ranks(2, freezing)


def checkpointed_bf16():
    gradients = []
    for where in (None, "around", "around reentrant", "inside"):
        model, _ = twins(Block, sw.fully_shard, mp_policy=BF16, reshard_after_forward=True)
        x = batch(dist.get_rank()).requires_grad_()
        if where == "inside":
            model.forward = lambda x, inner=model.forward: checkpoint(inner, x, use_reentrant=False)
        around = where is not None and where.startswith("around")
        (checkpoint(model, x, use_reentrant="reentrant" in where) if around else model(x)).float().sum().backward()
        gradients.append([x.grad, *(whole(each.grad) for each in model.parameters())])
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], rtol=0, atol=0)


def test_checkpointing_a_bf16_unit_changes_no_gradient(ranks, transport):
    ranks(2, checkpointed_bf16)


def batch_norm_bf16():
    model = sw.fully_shard(nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), mp_policy=BF16)
    model(batch(dist.get_rank(), 0, (4, 2, 5, 5))).float().square().mean().backward()
    assert model[1].running_mean.dtype == torch.float32 and model[1].running_mean.any()
    assert whole(model[1].weight.grad).isfinite().all()
    model.eval()(batch(0, 0, (4, 2, 5, 5)))


def test_batch_norm_under_bf16_keeps_fp32_statistics(ranks):
    ranks(2, batch_norm_bf16)


def old_weight_norm():
    with pytest.warns(FutureWarning):
        layer = nn.utils.weight_norm(nn.Linear(6, 5))
    layer.weight = layer.weight.detach()
    return layer


LAYERS = {
    "lstm": (lambda: nn.LSTM(6, 5, 2, bidirectional=True), lambda layer, x: layer(x)[0]),
    "gru cell": (lambda: nn.GRUCell(6, 5), None),
    "attention": (lambda: nn.MultiheadAttention(6, 2), lambda layer, x: layer(x, x, x)[0]),
    "transformer": (lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0), None),
    "bilinear": (lambda: nn.Bilinear(6, 6, 3), lambda layer, x: layer(x, x)),
    "sparse embedding": (lambda: nn.Embedding(9, 3, sparse=True), lambda layer, x: layer(x.abs().long())),
    "bag": (lambda: nn.EmbeddingBag(9, 3), lambda layer, x: layer(x.abs().long())),
    "prelu": (nn.PReLU, None),
    "group norm": (lambda: nn.GroupNorm(2, 6), None),
    "transposed conv": (lambda: nn.ConvTranspose1d(4, 3, 2), None),
    "adaptive softmax": (lambda: nn.AdaptiveLogSoftmaxWithLoss(6, 9, [4]), lambda layer, x: layer.log_prob(x)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(6, 5)), None),
    "old weight norm": (old_weight_norm, None),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(6, 5)), None),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(6, 5)).eval(), None),
}


def layer(name, own_unit):
    build, call = LAYERS[name]

    class Host(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = build()

        def forward(self, x):
            return call(self.layer, x) if call else self.layer(x)

    def shard(model):
        for module in [model.layer] * own_unit + [model]:
            sw.fully_shard(module, reshard_after_forward=True)

    model, reference = twins(Host, shard)
    train_both(model, reference, rtol=1e-4, atol=1e-5)
    assert all(each.gathered_bytes == 0 for each in sw.stats(model).values())


@pytest.mark.parametrize("name", LAYERS)
def test_layers_of_torch_nn(ranks, monkeypatch, name):
    for transport, own_unit in (("shared", False), ("collective", True)):
        monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
        ranks(2, layer, name, own_unit)


def edits_between_passes(policy):
    model, reference = twins(mp_policy=policy)
    for mode in (torch.inference_mode, torch.no_grad, torch.no_grad):
        with mode():
            torch.testing.assert_close(model(batch(0)).float(), reference(batch(0)))
        for each in (*model.parameters(), *reference.parameters()):
            each.data.mul_(0.9)
    train_both(model, reference)


@pytest.mark.parametrize("policy", [sw.MixedPrecisionPolicy(), sw.MixedPrecisionPolicy(torch.float64)])
def test_next_forward_sees_an_edit_of_the_shards(ranks, transport, policy):
    ranks(2, edits_between_passes, policy)


def late_additions():
    model, _ = twins()
    plain_loss(model, 0, 0).backward()
    model.blocks[0].extra = nn.Linear(2, 2)
    with pytest.raises(sw.UsageError, match=r"extra.weight of blocks.0 was added after sharding"):
        model(batch(0))
    del model.blocks[0].extra
    model.head.bias = nn.Parameter(torch.zeros(3))
    with pytest.raises(sw.UsageError, match=r"head.bias was replaced by a plain tensor"):
        model(batch(0))


def test_parameter_that_is_added_or_replaced_after_sharding_is_named(ranks):
    ranks(2, late_additions)


def gradient_hooks():
    model, reference = twins()
    seen = []
    model.head.weight.register_hook(lambda grad: grad.clamp(max=0))
    model.head.weight.register_post_accumulate_grad_hook(seen.append)
    for _ in range(2):
        plain_loss(model, dist.get_rank(), 0).backward()
        reference_backward(reference)
    reference.head.weight.grad.clamp_(max=0)
    assert_same_gradients(model, reference)
    assert len(seen) == 2 and seen[0] is model.head.weight


def test_hooks_on_a_shard_see_each_averaged_gradient(ranks, transport):
    ranks(2, gradient_hooks)


def copying():
    model, reference = twins(Tied, shard_children)
    train_both(model, reference, steps=1)
    plain_loss(model, 0, 0)
    twin, twin_reference = copy.deepcopy(model), copy.deepcopy(reference)
    train_both(model, reference)
    assert_same_weights(twin, twin_reference)
    assert twin.head.weight is twin.embed.weight
    del model
    train_both(twin, twin_reference)
    torch.testing.assert_close(twin.block.up(batch(0)), twin_reference.block.up(batch(0)))


def test_deepcopy_is_an_independent_sharded_model(ranks, transport):
    ranks(2, copying)


def gathering():
    model, reference = twins(odd_net, mp_policy=sw.MixedPrecisionPolicy(reduce_dtype=torch.float64))
    rank = dist.get_rank()
    with sw.gathered(model):
        assert type(model) is Net and type(model.head.weight) is nn.Parameter
        for _ in range(2 * rank):
            torch.testing.assert_close(model(batch(0)), reference(batch(0)))
        model.head.weight.data.zero_()
        assert type(copy.deepcopy(model).blocks[0]) is Odd
    with sw.gathered(model, writeback=True), torch.no_grad():
        model.head.bias.fill_(rank + 1)
        if rank == 2:
            model.stem.weight.mul_(2)
    with torch.no_grad():
        reference.head.bias.fill_(1)
        reference.stem.weight.mul_(2)
    train_both(model, reference, rtol=1e-4, atol=1e-5)
    with pytest.raises(sw.UsageError, match=r"head.weight belongs to a unit around"), sw.gathered(model.head):
        pass


def test_gathered_model_is_plain_and_keeps_edits_only_on_request(ranks, transport):
    ranks(3, gathering)


def initialised_after_sharding():
    def build():
        return nn.Sequential(nn.Embedding(7, 6, padding_idx=4), nn.Linear(6, 6), nn.Linear(6, 6))

    with torch.device("meta"):
        model = sw.fully_shard(build())
    reference = build()
    for each in (model.to_empty(device="cpu"), reference):
        torch.manual_seed(1)
        for module in each:
            module.reset_parameters()
        each[1].weight.data[1:5, 2].mul_(3)
    assert_same_weights(model, reference)
    for initialise in (
        nn.init.eye_,
        nn.init.orthogonal_,
        lambda weight: nn.init.trunc_normal_(weight, a=-1, b=1),
        lambda weight: nn.init.trunc_normal_(weight, a=1, b=2),
        lambda weight: nn.init.sparse_(weight, 0.5),
    ):
        for each in (model, reference):
            torch.manual_seed(2)
            initialise(each[0].weight)
        assert_same_weights(model, reference)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_initialising_shards_gives_the_unsharded_weights(ranks, world_size):
    ranks(world_size, initialised_after_sharding)


def tied_late():
    torch.manual_seed(0)
    reference = Tied()
    with torch.device("meta"):
        model = Tied()
        model.head.weight = nn.Parameter(torch.empty(11, 6))
    shard_children(model)
    model.head.weight = model.embed.weight
    model.to_empty(device="cpu").load_state_dict(reference.state_dict())
    train_both(model, reference)


def test_weights_can_be_tied_after_sharding(ranks, transport):
    ranks(2, tied_late)


def weight_penalty(model, rank, step):
    loss = plain_loss(model, rank, step)
    return loss + 0.1 * sum(whole(each.square().sum()) for each in model.parameters())


def test_penalty_on_the_parameters_adds_its_gradient(ranks, transport):
    ranks(2, check, Net, shard_blocks, weight_penalty, microbatches=2)


class Reparametrized(Block):
    """As peft adapts the weights of experts."""

    def forward(self, x):
        nn.utils.parametrize.register_parametrization(self.up, "weight", nn.Tanh())
        try:
            return super().forward(x)
        finally:
            nn.utils.parametrize.remove_parametrizations(self.up, "weight", leave_parametrized=False)


def reparametrized_net():
    return Net(block=Reparametrized)


def test_parametrization_that_lasts_one_forward_is_no_edit(ranks, transport):
    ranks(2, check, reparametrized_net)


class OverPackedRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.RNN(3, 4)

    def forward(self, rows):
        return self.recurrent(rows)[0].data.square().mean()


def packed_rows():
    def rows(rank):
        generator = torch.Generator().manual_seed(rank)
        return nn.utils.rnn.pack_sequence([torch.randn(length, 3, generator=generator) for length in (4 + rank, 2)])

    torch.manual_seed(0)
    reference = OverPackedRows()
    model = sw.shard(copy.deepcopy(reference))
    model(rows(dist.get_rank())).backward()
    (sum(reference(rows(rank)) for rank in range(2)) / 2).backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.full_tensor().cpu(), expected.grad)


def test_packed_sequence_as_input_keeps_its_batch_sizes_on_the_host(ranks):
    ranks(2, packed_rows)


def with_torchscript():
    def build():
        return nn.Sequential(Net(), torch.jit.script(nn.Tanh()))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        same_result(lambda loop: loop.train(), build, sw.shard, checkpoint_activations=True)
        for shard in (sw.shard, sw.fully_shard):
            with pytest.raises(TypeError, match="TorchScript"):
                shard(nn.Sequential(torch.jit.trace(nn.Linear(3, 3), torch.ones(3))))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no torch.jit.script")
def test_scripted_module_works_without_weights_and_is_refused_with_them(ranks):
    ranks(2, with_torchscript)
