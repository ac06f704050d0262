import copy
import math

import pytest
import torch
import torch.distributed as dist
from support.regression import gradients, joined, network, samples, squared_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw


def backward_on_both(model, reference, replica, replicas):
    batches = [samples(3, seed)[:] for seed in range(replicas)]
    model.zero_grad()
    reference.zero_grad()
    squared_error(model, batches[replica]).backward()
    squared_error(reference, joined(batches)).backward()


def clip_both(model, reference, max_norm, order):
    norm = sw.clip_grad_norm_(model, max_norm, order)
    assert type(norm) is torch.Tensor
    assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), max_norm, order))
    assert_close(gradients(model), gradients(reference))
    return norm.item()


def clip_with_empty_shards():
    reference = network()
    model = sw.shard(copy.deepcopy(reference))
    norms = []
    for max_norm, order in [(0.01, 2), (0.01, 1), (0.01, 3.5), (0.01, math.inf), (1e6, 2), (math.inf, 2)]:
        backward_on_both(model, reference, dist.get_rank(), dist.get_world_size())
        with torch.no_grad():
            model(torch.ones(1, 4))
        norms.append(clip_both(model, reference, max_norm, order))
    return norms


@pytest.mark.parametrize("world_size", [1, 3])
def test_norm_and_clipped_gradients_are_the_unsharded_ones(ranks, world_size):
    first, *others = ranks(world_size, clip_with_empty_shards)
    assert all(other == first for other in others)


def clip_mixed_meshes():
    grid, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
    reference = network()
    model = copy.deepcopy(reference)
    sw.fully_shard(model[1], mesh=grid)
    sw.replicate(model[2], mesh=line)
    sw.fully_shard(model, mesh=line, ignored_params={model[3].bias})
    norms = []
    for order in (2, math.inf):
        backward_on_both(model, reference, dist.get_rank(), 4)
        model[3].bias.grad = reference[3].bias.grad.clone()
        norms.append(clip_both(model, reference, 0.01, order))
    return norms


def clip_tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Linear(4, 1))
    model = parallelize_module(copy.deepcopy(reference), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    sw.fully_shard(model, mesh=mesh["dp"])
    backward_on_both(model, reference, mesh["dp"].get_local_rank(), 2)
    return clip_both(model, reference, 0.01, 2)


@pytest.mark.parametrize("scenario", [clip_mixed_meshes, clip_tensor_parallel])
def test_each_element_counts_once_on_a_two_by_two_mesh(ranks, scenario):
    first, *others = ranks(4, scenario)
    assert others == [first] * 3


def clip_unusual_gradients():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    model = nn.ParameterDict(
        {"summed": distribute_tensor(torch.zeros(1), mesh, [Replicate()]), "plain": torch.zeros(1)}
    )
    model["summed"].grad = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Partial()])
    model["plain"].grad = torch.tensor([4.0]) if rank else None
    norm = sw.clip_grad_norm_(model, 1)
    clipped = model["summed"].grad.full_tensor().item()
    model["plain"].grad = torch.tensor([math.nan if rank else 1.0])
    return norm.item(), clipped, sw.clip_grad_norm_(model, 1, math.inf).item()


def test_unreduced_unequal_and_nan_gradients_give_one_norm_on_all_ranks(ranks):
    assert ranks(2, clip_unusual_gradients) == [pytest.approx((5, 0.6, math.nan), rel=1e-5, nan_ok=True)] * 2


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= {str(func), *(kind.__name__ for kind in types)}
        return func(*args, **(kwargs or {}))


def operations_of_a_clip():
    model = sw.shard(network())
    squared_error(model, samples(3)[:]).backward()
    with Recorder() as recorder:
        sw.clip_grad_norm_(model, 0.01)
    return recorder.seen


def test_clip_reads_no_value_on_the_host_and_dispatches_no_dtensor(ranks):
    for seen in ranks(2, operations_of_a_clip):
        assert "aten._foreach_mul_.Tensor" in seen
        assert not seen & {"aten._local_scalar_dense.default", "DTensor"}


def clip_on_one_rank():
    model = sw.shard(network())
    squared_error(model, samples(3)[:]).backward()
    with pytest.raises(sw.DivergenceError, match="clip_grad_norm_"):
        sw.clip_grad_norm_(model, 1) if dist.get_rank() == 0 else model(torch.ones(1, 4))


def test_clip_on_one_rank_raises_on_all():
    sw.testing.run(clip_on_one_rank, 2, timeout=60)


def test_low_precision_and_sparse_gradients_are_measured_in_float32():
    model = nn.ModuleList([nn.Linear(4, 1, bias=False).half(), nn.Embedding(3, 1, sparse=True)])
    model[0].weight.grad = torch.full((1, 4), 40000.0, dtype=torch.float16)
    (model[1](torch.tensor([1, 1])).sum() * 30000).backward()
    assert_close(sw.clip_grad_norm_(model, 1e4), torch.tensor(1e5))
    assert_close(model[1].weight.grad.to_dense(), torch.tensor([[0.0], [6000.0], [0.0]]))


@pytest.mark.parametrize(("arguments", "name"), [((-1,), "max_norm"), ((math.nan,), "max_norm"), ((1, 0), "norm_type")])
def test_wrong_argument_is_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        sw.clip_grad_norm_(network(), *arguments)
