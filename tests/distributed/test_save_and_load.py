import functools
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.storing import assert_identical, everything, net, train, trained, whole
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise as sw
from shardwise.checkpoint import saving


def _save(path, options):
    model, optimizer = trained(**options)
    before = everything(model, optimizer)
    assert sw.save(path, model, optimizer, extra={"step": 2}).result() == path
    assert_identical(everything(model, optimizer), before)
    return before


def _load(path, options):
    model, optimizer = trained(seed=1, **options)
    assert sw.load(path, model, optimizer) == {"step": 2}
    loaded = everything(model, optimizer)
    train(model, optimizer, [2])
    return loaded


HYBRID = {"strategy": "hybrid_shard", "shard_size": 2}


@pytest.mark.parametrize(("size", "options"), [(2, {}), (4, HYBRID), (2, {"strategy": "no_shard"})])
def test_checkpoint_loads_at_any_world_size_under_any_strategy(ranks, tmp_path, size, options):
    saved = ranks(size, _save, tmp_path / "saved", options)[0]
    assert len(saved["optimizer"]["state"]) == len(list(net().parameters())) - 1  # `unused` has none, and gets none.
    for other_size, other in [(1, {"steps": 0}), (3, {}), (4, HYBRID), (2, {"strategy": "no_shard", "steps": 0})]:
        for loaded in ranks(other_size, _load, tmp_path / "saved", other):
            assert_identical(loaded, saved)
    model = net(seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    sw.load(tmp_path / "saved", model, optimizer)
    assert_identical(everything(model, optimizer), saved)


OPTIMIZERS = {
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
}


def _resume(path, name, stop, blocking):
    make = OPTIMIZERS[name]
    uninterrupted = everything(*trained(steps=4, optimizer=make))
    model, optimizer = trained(steps=stop, optimizer=make)
    future = sw.save(path, model, optimizer, blocking=blocking)
    train(model, optimizer, range(stop, 4))
    future.result()
    assert_identical(everything(model, optimizer), uninterrupted)
    model, optimizer = trained(steps=1, optimizer=make)
    assert sw.load(path, model, optimizer) is None
    train(model, optimizer, range(stop, 4))
    assert_identical(everything(model, optimizer), uninterrupted)


@pytest.mark.parametrize(
    ("name", "stop", "blocking"), [*((name, 2, True) for name in OPTIMIZERS), ("SGD", 0, True), ("NAdam", 2, False)]
)
def test_saving_changes_nothing_and_a_resumed_run_is_bit_identical(ranks, tmp_path, name, stop, blocking):
    ranks(2, _resume, tmp_path / "saved", name, stop, blocking)


def _from_unsharded(path, name):
    model, optimizer = trained(seed=1, steps=0, optimizer=OPTIMIZERS[name])
    sw.load(path, model, optimizer)
    loaded = everything(model, optimizer)
    train(model, optimizer, [2])
    return loaded


@pytest.mark.parametrize("name", ["NAdam", "Adafactor"])
def test_checkpoint_of_an_unsharded_model_loads_into_a_sharded_one(ranks, tmp_path, name):
    model = net()
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
    train(model, optimizer, range(2))
    sw.save(tmp_path, model, optimizer)
    assert_identical(ranks(2, _from_unsharded, tmp_path, name)[1], everything(model, optimizer))


def _background(path):
    model, optimizer = trained()
    at_snapshot, release, write = everything(model, optimizer), threading.Event(), saving.write_share
    with mock.patch.object(saving, "write_share", lambda *args: release.wait(60) and write(*args)):
        future = sw.save(path, model, optimizer, blocking=False)
        train(model, optimizer, [2])
        assert not future.done() and not path.exists()
        dist.barrier()
        release.set()
        sw.load(path, model, optimizer)  # It waits for the save.
    assert future.done()
    assert_identical(everything(model, optimizer), at_snapshot)
    for step in range(3):
        sw.save(path, model, extra=step, blocking=False)
    assert sw.load(path, model) == 2


def test_background_saves_hold_the_snapshot_and_land_in_order(ranks, tmp_path):
    ranks(2, _background, tmp_path / "saved")


def _several(path):
    (student, optimizer), (critic, critic_optimizer) = trained(), trained(seed=1, optimizer=OPTIMIZERS["SGD"])
    models, optimizers = {"student": student, "critic": critic}, {"a": optimizer, "b": critic_optimizer}
    sw.save(path, models, optimizers)
    fresh, fresh_optimizer = trained(seed=2, steps=0, optimizer=OPTIMIZERS["SGD"], checkpoint_activations=True)
    sw.load(path, {"critic": torch.compile(fresh, backend="eager")}, {"b": fresh_optimizer})
    assert_identical(everything(fresh, fresh_optimizer), everything(critic, critic_optimizer))
    with pytest.raises(sw.CheckpointError, match="keys among 'student', 'critic'"):
        sw.load(path, fresh)
    with pytest.raises(ValueError, match=r"optimizer\.b has a parameter of shape"):
        sw.save(path, {"student": student}, optimizers)


def test_dict_of_networks_is_saved_together_and_loaded_in_part(ranks, tmp_path):
    ranks(2, _several, tmp_path / "saved")


def _by_rank(path, saves):
    model = sw.shard(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    rank = dist.get_rank()
    if saves:
        model[1].running_mean.fill_(rank + 1)
        sw.save(path, model, extra={"rank": rank, "random": torch.tensor([rank, 7])})
        model[1].running_mean.zero_()
    extra = sw.load(path, model)
    return model[1].running_mean[0].item(), extra["rank"], extra["random"].tolist()


def test_buffers_and_extra_are_each_ranks_own_at_the_same_world_size_and_else_rank_0s(ranks, tmp_path):
    assert ranks(2, _by_rank, tmp_path, True) == [(1, 0, [0, 7]), (2, 1, [1, 7])]
    assert ranks(3, _by_rank, tmp_path, False) == [(1, 0, [0, 7])] * 3


def _unsharded_weights_by_rank(path):
    sw.save(path, net(dist.get_rank()))


def test_unsharded_weight_that_differed_by_rank_is_not_silently_replaced_by_rank_0s(ranks, tmp_path):
    ranks(2, _unsharded_weights_by_rank, tmp_path)
    with pytest.raises(sw.CheckpointError, match="differed between the 2 ranks"):
        sw.load(tmp_path, net())


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.columns = nn.Parameter(torch.randn(5, 4).t())
        self.quantised = nn.Parameter(torch.randint(255, (3, 2), dtype=torch.uint8), requires_grad=False)
        self.half_precision = nn.Parameter(torch.randn(3).bfloat16())
        self.nothing = nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("mask", torch.rand(3, 2).t() > 0.5)
        self.register_buffer("phase", torch.randn(2, dtype=torch.complex64))
        self.note = {"seed": seed, "history": torch.ones(seed)}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def _odd(path):
    model = Odd(1)
    sw.fully_shard(model, shard_placement_fn=lambda p: Shard(0))
    sw.save(path, model)
    other = sw.shard(Odd(2))
    sw.load(path, other)
    assert_identical(everything(other), everything(Odd(1)))


def test_any_dtype_stride_and_extra_state_is_saved_exactly(ranks, tmp_path):
    ranks(3, _odd, tmp_path)


def _two_dimensional(path):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))

    def parallel(seed):
        return sw.shard(parallelize_module(build(seed), mesh["tp"], plan), mesh=mesh["dp"])

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model, expected = parallel(0), dict(build(0).state_dict())
    assert_identical(sw.full_state_dict(model), expected if dist.get_rank() == 0 else {})
    sw.save(path, model)
    by_columns = build(1)
    sw.fully_shard(by_columns, shard_placement_fn=lambda p: Shard(p.ndim - 1))
    for other in (build(1), parallel(1), by_columns):
        sw.load(path, other)
        assert_identical(whole(dict(other.state_dict())), expected)


def test_tensor_parallel_shards_are_saved_and_loaded_under_other_layouts(ranks, tmp_path):
    ranks(4, _two_dimensional, tmp_path)


def _stages(path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))

    def stage(seed, name):
        model = nn.Sequential()
        model.add_module(name, net(seed).blocks[mesh.get_local_rank("stage")])
        return sw.shard(model, mesh=mesh["data"])

    name = str(mesh.get_local_rank("stage"))
    sw.save(path, stage(0, name))
    sw.load(path, other := stage(1, name))
    assert_identical(everything(other), everything(stage(0, name)))
    with pytest.raises(sw.CheckpointError, match="give each part its own key"):
        sw.save(path, stage(0, "same name"))


def test_pipeline_stages_make_one_checkpoint_of_the_whole_model(ranks, tmp_path):
    ranks(4, _stages, tmp_path)
    sw.load(tmp_path, blocks := net(1).blocks)
    assert_identical(everything(blocks), everything(net(0).blocks))


def _plain_dcp(path):
    model = sw.shard(net(1))
    dcp.load({"model": model.state_dict()}, checkpoint_id=path)
    return everything(model)["model"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_dcp_reads_the_tensors(ranks, tmp_path):
    saved = ranks(2, _save, tmp_path / "saved", {})[0]
    assert_identical(ranks(3, _plain_dcp, tmp_path / "saved")[0], saved["model"])
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "all.pt")
    converted = torch.load(tmp_path / "all.pt")
    assert_identical(converted["model"], saved["model"])
    assert_identical(converted["optimizer"]["state"]["scale"], saved["optimizer"]["state"][0])
