"""DBuffer against DTensor's own redistributions."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from support.parity import mesh_2d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardwise as sw

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial("sum"), Partial("avg")]


def against_dtensor(axes):
    mesh = mesh_2d() if axes == 2 else init_device_mesh("cpu", (dist.get_world_size(),))
    options = [each for each in itertools.product(PLACEMENTS, repeat=axes) if sum(p.is_shard() for p in each) < 2]
    pairs = [
        (source, target)
        for source, target in itertools.product(options, repeat=2)
        if all(now == wanted or not wanted.is_partial() for now, wanted in zip(source, target, strict=True))
    ]
    choices = random.Random(axes)
    for source, target in choices.sample(pairs, min(len(pairs), 40)):
        shapes = [(choices.randint(1, 7), choices.randint(1, 5)) for _ in range(choices.randint(1, 3))]
        # Ranks hold different terms only along the partial axes.
        seed = sum(10**axis * at for axis, at in enumerate(mesh.get_coordinate()) if source[axis].is_partial())
        wholes = [torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for shape in shapes]
        result = sw.DBuffer.from_tensors(wholes, mesh, source).redistribute(target)
        for index, whole in enumerate(wholes):
            terms = DTensor.from_local(whole, mesh, [each if each.is_partial() else Replicate() for each in source])
            summed = terms.redistribute(mesh, [each if each.is_partial() else Replicate() for each in target])
            cut = [each if each.is_shard() else Replicate() for each in target]
            expected = distribute_tensor(summed.to_local(), mesh, cut, src_data_rank=None).to_local()
            torch.testing.assert_close(result.local(index), expected, msg=f"{source} to {target}")
            assert result.dtensor(index).placements == target and result.dtensor(index).shape == whole.shape


@pytest.mark.parametrize(("world_size", "axes"), [(1, 1), (3, 1), (4, 2)])
def test_redistribution_equals_dtensors(ranks, world_size, axes):
    ranks(world_size, against_dtensor, axes)


def life_cycle():
    mesh = init_device_mesh("cpu", (2,))
    wholes = [torch.arange(15.0).view(5, 3), torch.ones(1), torch.ones(0, 2)]
    shards = sw.DBuffer.from_tensors(wholes, mesh, [Shard(0)]).cast(torch.bfloat16)
    full = shards.redistribute([Replicate()])
    view = full.local(0).t()
    full.release()
    assert view.untyped_storage().nbytes() == 0
    with pytest.raises(sw.UsageError, match="released"):
        full.local(0)
    assert shards.redistribute([Replicate()], out=full) is full
    assert torch.equal(view, wholes[0].t().bfloat16())
    with pytest.raises(ValueError, match="out must have"):
        shards.cast(torch.float32, out=full)
    with pytest.raises(ValueError, match="nothing becomes Partial"):
        shards.redistribute([Partial()])


def test_views_survive_release_and_reallocation(ranks):
    ranks(2, life_cycle)
