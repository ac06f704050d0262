"""Apply a function to sharded matrices that needs each one whole, on one rank per matrix.

Matrices go in rounds of one per rank. In a round each owner receives its matrix's blocks, all owners compute at once,
and each sends the blocks of its result back. So a rank holds one whole matrix at a time, and replicas share the work.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise.optim._shards import block_at, split_axes

_Coordinate = tuple[int, ...]
_Transfer = tuple[torch.Tensor, _Coordinate]


def map_whole(
    function: Callable[[int, torch.Tensor], torch.Tensor],
    layouts: Sequence[DTensor],
    blocks: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """One round: this rank's block of `function(i, whole matrix i)`, for each `i`.

    `blocks[i]` is this rank's block of a matrix that is split as `layouts[i]` is. All lie on one mesh, which has
    at least as many ranks as there are matrices. `function` keeps shape and dtype.
    """
    mesh = layouts[0].device_mesh
    everyone = list(itertools.product(*map(range, mesh.shape)))
    me = tuple(mesh.get_coordinate() or ())
    owners = everyone[: len(layouts)]
    blocks = [block.to(mesh.device_type).contiguous() for block in blocks]
    results = [torch.empty_like(block) for block in blocks]
    foreign = [index for index, owner in enumerate(owners) if owner != me]
    to_owners = [(blocks[i], owners[i]) for i in foreign if _same_replica(layouts[i], me, owners[i])]
    from_owners = [(results[i], owners[i]) for i in foreign]

    if me not in owners:
        _exchange(mesh, to_owners, [])
        _exchange(mesh, [], from_owners)
        return results

    mine = owners.index(me)
    layout, peers = layouts[mine], [peer for peer in everyone if peer != me]
    whole = blocks[mine].new_empty(layout.shape)
    arriving = [(whole[block_at(layout, peer)].contiguous(), peer) for peer in peers if _same_replica(layout, me, peer)]
    _exchange(mesh, to_owners, arriving)
    for block, holder in [(blocks[mine], me), *arriving]:
        whole[block_at(layout, holder)] = block
    whole = function(mine, whole)
    _exchange(mesh, [(whole[block_at(layout, peer)].contiguous(), peer) for peer in peers], from_owners)
    results[mine] = whole[block_at(layout, me)]
    return results


def _same_replica(layout: DTensor, one: _Coordinate, other: _Coordinate) -> bool:
    split = split_axes(layout)
    return all(one[axis] == other[axis] for axis in range(len(one)) if axis not in split)


def _exchange(mesh: DeviceMesh, sends: Iterable[_Transfer], receives: Iterable[_Transfer]) -> None:
    group, ranks = mesh.get_group() if mesh.ndim == 1 else None, mesh.mesh
    operations = [
        dist.P2POp(operation, tensor, int(ranks[peer]), group)
        for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
        for tensor, peer in transfers
        if tensor.numel()
    ]
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()
