"""Tensor parallelism, pipelining, torch.compile and torch.distributed.checkpoint around sharded modules."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.parity import (
    Block,
    Net,
    assert_same_gradients,
    assert_same_weights,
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
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise as sw

since_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="the reference is torch 2.13's behaviour")


def split_blocks(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def tensor_parallel(apply):
    mesh = mesh_2d(("dp", "tp"))
    model, reference = twins(
        lambda: Net(hidden=12), lambda model: shard_blocks(split_blocks(model, mesh["tp"]), apply, mesh=mesh["dp"])
    )
    if apply is sw.fully_shard:
        theirs = split_blocks(copy.deepcopy(reference), mesh["tp"])
        shard_blocks(theirs, torch.distributed.fsdp.fully_shard, mesh=mesh["dp"])
        for ours, expected in zip(model.parameters(), theirs.parameters(), strict=True):
            assert (ours.placements, ours.device_mesh) == (expected.placements, expected.device_mesh)
    for step in range(3):
        loss = plain_loss(model, mesh["dp"].get_local_rank(), step)
        assert all(each.gathered_bytes == 0 for name, each in sw.stats(model).items() if name != "Net")
        loss.backward()
        reference_backward(reference, plain_loss, step, range(2))
        assert_same_gradients(model, reference)
        for each in (model, reference):
            sgd(each.parameters()).step()
            each.zero_grad()
    with sw.gathered(model):
        torch.testing.assert_close(model(batch(0)), reference(batch(0)))


@pytest.mark.parametrize("apply", [sw.fully_shard, sw.replicate])
def test_tensor_parallel_blocks_get_torchs_placements_and_reference_gradients(ranks, transport, apply):
    ranks(4, tensor_parallel, apply)


def named_axes(dims):
    mesh = mesh_2d(("a", "b"))
    model, reference = twins(
        Net, lambda model: shard_blocks(distribute_module(model, mesh), mesh=mesh, dp_mesh_dims=dims)
    )
    for step in range(2):
        x = DTensor.from_local(batch(dist.get_rank(), step), mesh, [Shard(0), Shard(0)])
        model(x).to_local().square().mean().backward()
        reference_backward(reference, plain_loss, step)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("dims", [{"shard": "b", "replicate": "a"}, {"shard": ("a", "b")}, {"replicate": ("a", "b")}])
def test_data_parallel_axes_can_be_named_on_a_larger_mesh(ranks, dims):
    ranks(4, named_axes, sw.DataParallelMeshDims(**dims))


def mesh_per_parameter():
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    pair = FSDPMeshInfo(mesh_2d()["shard"], shard_mesh_dim=0)
    model, reference = twins(
        shard_placement_fn=lambda p: ShardPlacementResult(Shard(0), pair) if p.dim() == 1 else None
    )
    neighbours = dist.get_process_group_ranks(pair.mesh.get_group())
    local_reference = copy.deepcopy(reference)
    for step in range(2):
        plain_loss(model, dist.get_rank(), step).backward()
        reference_backward(reference, plain_loss, step)
        reference_backward(local_reference, plain_loss, step, neighbours)
    for each, local in zip(reference.parameters(), local_reference.parameters(), strict=True):
        each.grad = local.grad if each.dim() == 1 else each.grad
    assert_same_gradients(model, reference)


@since_2_13
def test_parameters_of_one_unit_can_lie_on_different_meshes(ranks, transport):
    ranks(4, mesh_per_parameter)


def pipelined(schedule_name, per_rank, apply, accumulate=False, **options):
    mesh = mesh_2d(("pp", "dp"))
    position, replica, count = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank(), 2 * per_rank
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(count)))
    mine = list(range(position, count, 2))
    parts = [copy.deepcopy(reference[index]) for index in mine]
    for part in parts:
        for module in (*part, part):
            apply(module, mesh=mesh["dp"])
    stages = [
        pipelining.PipelineStage(part, index, count, torch.device("cpu"), group=mesh["pp"].get_group())
        for part, index in zip(parts, mine, strict=True)
    ]
    schedule = getattr(pipelining, schedule_name)(
        stages if per_rank > 1 else stages[0], 4, nn.functional.mse_loss, **options
    )
    for step in range(4 if accumulate else 2):
        x = batch(replica, step, (8, 6))
        goes_on = {"finalize_gradients": False} if accumulate and step % 2 == 0 else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch")
            schedule.step(x, **goes_on) if position == 0 else schedule.step(target=x.flip(0), **goes_on)
        for rank in range(2):
            x = batch(rank, step, (8, 6))
            (nn.functional.mse_loss(reference(x), x.flip(0)) / 2).backward()
        if goes_on:
            continue
        for part, index in zip(parts, mine, strict=True):
            assert_same_gradients(part, reference[index], rtol=1e-4, atol=1e-5)
        for each in (*parts, reference):
            sgd(each.parameters()).step()
            each.zero_grad()


@pytest.mark.parametrize("apply", [sw.fully_shard, sw.replicate])
@pytest.mark.parametrize(
    ("schedule", "per_rank"),
    [("ScheduleGPipe", 1), ("Schedule1F1B", 1), ("ScheduleInterleaved1F1B", 2), ("ScheduleInterleavedZeroBubble", 2)],
)
@pytest.mark.takes_turns
def test_pipeline_stages_get_reference_gradients(ranks, transport, schedule, per_rank, apply):
    ranks(4, pipelined, schedule, per_rank, apply)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older schedules lack these options")
@pytest.mark.parametrize(
    ("schedule", "per_rank", "options"),
    [
        ("Schedule1F1B", 1, {"accumulate": True}),
        ("ScheduleInterleavedZeroBubble", 2, {"accumulate": True}),
        ("ScheduleInterleaved1F1B", 2, {"defer_reduce_grad_wait": True}),
    ],
)
def test_pipeline_can_put_off_its_reduces(ranks, transport, schedule, per_rank, options):
    ranks(4, pipelined, schedule, per_rank, sw.fully_shard, **options)


def compiled(how):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def shard(model):
        for index, block in enumerate(model.blocks):
            if how == "in place":
                block.compile(backend=counter)
            elif how == "wrapped":
                model.blocks[index] = torch.compile(block, backend=counter, fullgraph=True)
        shard_blocks(model)

    model, reference = twins(Net, shard)
    runner = torch.compile(model, backend=counter) if how == "whole" else model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        train_both(runner, reference, steps=1)
        warmed_up = counter.frame_count
        train_both(runner, reference)
    assert 0 < warmed_up == counter.frame_count
    assert all(each.gathered_bytes == 0 for each in sw.stats(model).values())


@pytest.mark.parametrize("how", ["in place", "wrapped", "whole"])
def test_compiled_blocks_are_not_recompiled_after_warm_up(ranks, monkeypatch, how):
    for transport in ("shared", "collective"):
        monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
        ranks(2, compiled, how)


def stored(folder):
    def adam(parameters):
        return torch.optim.Adam(parameters, lr=0.01)

    def step(model, optimizer, reference, reference_optimizer):
        optimizers = iter([optimizer, reference_optimizer])
        train_both(model, reference, steps=1, optimizer=lambda _: next(optimizers), rtol=1e-4, atol=1e-5)

    model, reference = twins()
    optimizer, reference_optimizer = adam(model.parameters()), adam(reference.parameters())
    step(model, optimizer, reference, reference_optimizer)
    dcp.save(
        dict(zip(("model", "optimizer"), helpers.get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )

    model, _ = twins(mesh=init_device_mesh("cpu", (1, 2), mesh_dim_names=("replica", "shard")))
    optimizer = adam(model.parameters())
    state = dict(zip(("model", "optimizer"), helpers.get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    helpers.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(model, optimizer, reference, reference_optimizer)

    whole = helpers.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, moments = helpers.get_state_dict(model, optimizer, options=whole)
    with torch.device("meta"):
        model = shard_blocks(Net())
    spread = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    warnings.filterwarnings("ignore", "`_get_pg_default_device` will be deprecated|Multiple backends are registered")
    helpers.set_model_state_dict(model, weights, options=spread)
    optimizer = adam(model.parameters())
    helpers.set_optimizer_state_dict(model, optimizer, moments, options=spread)
    step(model, optimizer, reference, reference_optimizer)
    assert_same_weights(model, reference, rtol=1e-4, atol=1e-5)


def test_dcp_and_its_helpers_save_and_restore_training(ranks, transport, tmp_path):
    ranks(2, stored, tmp_path)
