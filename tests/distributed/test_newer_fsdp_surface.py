"""What FSDP2 has gained since torch 2.13. The methods work on every release; the policy's fields come with torch."""

import pytest
import torch
import torch.distributed as dist
from support.parity import (
    Block,
    Net,
    assert_same_gradients,
    batch,
    mesh_2d,
    plain_loss,
    reference_backward,
    sgd,
    shard_blocks,
    train_both,
    twins,
)
from torch import nn

import shardwise as sw

both = pytest.mark.parametrize("apply", [sw.fully_shard, sw.replicate])


def finalized_by_hand(apply):
    model, reference = twins(apply=apply)
    assert model.finalize_backward() is None
    assert all(parameter.grad is None for parameter in model.parameters())
    optimizers = [sgd(each.parameters()) for each in (model, reference)]
    model.set_manual_backward_finalization(True)
    for step in range(4):
        model.set_reshard_after_backward(step % 2 == 0)
        # In the last step backward has reduced already, and nothing may be counted twice.
        model.set_requires_gradient_sync(step == 3)
        for micro in (2 * step, 2 * step + 1):
            plain_loss(model, dist.get_rank(), micro).backward()
            reference_backward(reference, plain_loss, micro)
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)
        model.finalize_backward(async_op=True).wait()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    loss = plain_loss(model, dist.get_rank(), 0)
    loss.register_hook(lambda _: model.finalize_backward())
    with pytest.raises(sw.UsageError, match="inside a backward"):
        loss.backward()


@both
def test_finalize_backward_reduces_what_has_accumulated(ranks, transport, apply):
    ranks(2, finalized_by_hand, apply)


def kept_storage():
    model, reference = twins(transport="collective")
    addresses = set()
    model.blocks[1].up.register_forward_hook(lambda module, *_: addresses.add(module.weight.data_ptr()))
    model.set_keep_unsharded_storage(True)
    train_both(model, reference)
    assert len(addresses) == 1
    assert all(unit.gathered_bytes for unit in sw.stats(model).values())
    model.set_keep_unsharded_storage(False)
    train_both(model, reference, steps=1)
    assert not any(unit.gathered_bytes for unit in sw.stats(model).values())


def test_kept_storage_stays_in_place_and_gets_fresh_values(ranks):
    ranks(2, kept_storage)


def custom_all_reduce(apply):
    calls = []

    class Comm:
        allocate = None

        def __call__(self, tensor, group, op, async_op=False):
            calls.append(op)
            return dist.all_reduce(tensor, op, group, async_op)

    model, reference = twins(apply=apply, mesh=mesh_2d() if apply is sw.fully_shard else None)
    model.blocks[1].set_custom_all_reduce(Comm())
    train_both(model, reference, steps=2)
    model.blocks[1].set_custom_all_reduce(None)
    train_both(model, reference, steps=1)
    assert calls == [dist.ReduceOp.SUM] * 2
    with pytest.raises(ValueError, match="replica axis"):
        twins()[0].set_custom_all_reduce(Comm())


@both
def test_custom_all_reduce_sums_over_replicas(ranks, apply):
    ranks(4, custom_all_reduce, apply)


def streams_and_private_state():
    model, reference = twins()
    with pytest.raises(sw.UsageError, match="first forward"):
        model.get_all_gather_copy_in_stream()
    train_both(model, reference, steps=1)
    assert model.get_all_gather_copy_in_stream() is torch.cpu.current_stream()
    with pytest.raises(sw.UsageError, match="_fsdp_param_groups"):
        _ = model._get_fsdp_state()._fsdp_param_groups


def test_what_does_not_exist_is_named(ranks):
    ranks(2, streams_and_private_state)


def own_grad_dtype():
    model = Net().bfloat16()
    model.head.weight.grad_dtype = torch.float32
    for shard in (sw.shard, sw.fully_shard):
        with pytest.raises(TypeError, match=r"head\.weight cannot have a grad_dtype"):
            shard(model)
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    model, reference = twins()
    with pytest.raises(sw.UsageError, match=r"head\.weight cannot have a grad_dtype"):
        model.head.weight.grad_dtype = torch.float64
    model.head.weight.grad_dtype = torch.float32
    train_both(model, reference)


def test_grad_dtype_is_refused_and_not_ignored(ranks):
    ranks(2, own_grad_dtype)


class Scaled(Block):
    """Its scale is so close to one that bf16 would lose the difference."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((6, 1, 1), 1.001))

    def forward(self, x):
        return super().forward(x) * (self.scale.view(6) - 1)


def overridden_dtype():
    def policy(override):
        return sw.MixedPrecisionPolicy(torch.bfloat16, torch.float32, param_dtype_override_fn=override)

    exempt = policy(lambda parameter: torch.float32 if parameter.dim() == 3 else None)
    model, reference = twins(Scaled, sw.fully_shard, mp_policy=exempt)
    for layer in (reference.up, reference.down):
        layer.bfloat16()
    model(batch(dist.get_rank())).sum().backward()
    reference_backward(reference, lambda model, rank, step: model(batch(rank).bfloat16()).sum())
    torch.testing.assert_close(model.scale.grad.full_tensor(), reference.scale.grad)
    expected = reference.up.weight.grad.float()
    torch.testing.assert_close(model.up.weight.grad.full_tensor(), expected, rtol=0.02, atol=2e-5)

    with pytest.raises(ValueError, match=r"param_dtype_override_fn .* torch\.float16 for scale"):
        sw.fully_shard(Scaled(), mp_policy=policy(lambda _: torch.float16))


@pytest.mark.skipif(not hasattr(sw.MixedPrecisionPolicy, "param_dtype_override_fn"), reason="torch lacks the field")
def test_policy_can_exempt_a_parameter_from_casting(ranks, transport):
    ranks(2, overridden_dtype)


def default_reduce_dtype():
    seen = []
    model = shard_blocks(Net(), mp_policy=sw.MixedPrecisionPolicy(torch.bfloat16))
    model.set_all_reduce_hook(lambda flat: seen.append(flat.dtype))
    plain_loss(model, dist.get_rank(), 0).backward()
    assert seen == [torch.float32 if torch.__version__ >= "2.15" else torch.bfloat16]


def test_default_reduce_dtype_is_that_of_the_installed_torch(ranks):
    ranks(2, default_reduce_dtype)
