"""Transfers on the user's word: `unshard`, `finalize_backward`, and `gathered`, inside which the model is plain."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.buffer.layout import chunk_range
from shardwise.engine import hooks
from shardwise.engine.backward import Backward, reduce_now
from shardwise.engine.bundle import Bundle, Lease
from shardwise.engine.opening import checksum
from shardwise.engine.scopes import Scope
from shardwise.engine.slot import Slot
from shardwise.engine.unit import Unit
from shardwise.errors import UsageError


def unshard(unit: Unit) -> None:
    hooks.clear_leftovers()
    hooks.refresh(unit)
    # Within a pass the peers leave shared memory alone, so no copy is needed there.
    lease = Lease.FOR_BACKWARD if any(bundle.in_pass() for bundle in unit.own) else Lease.PINNED
    scope = Scope()
    with scope.closing():
        scope.admit_forward(unit, f"unshard of {unit.name}", "unshard", only=unit.own)
        for bundle in unit.own:
            bundle.crew.gather(bundle)
            bundle.set_lease(max(bundle.lease, lease))
            bundle.stage.show()
            bundle.watch(True)


def show_for_split_backward(root: Unit) -> None:
    """A pipeline's split backward looks for `module.parameters()` in the graph, so the gathered twins must be there.

    The backward that follows would gather and keep every unit anyway.
    """
    if not root.has_run or any(crew.current for crew in root.by_crew):
        return
    root.has_run = False
    backward = Backward()
    with backward.closing():
        backward.admit(root, reaches_all_leaves=False)
        for bundle in root.tree():
            bundle.crew.gather(bundle)
            bundle.set_lease(max(bundle.lease, Lease.HELD))
            bundle.stage.show()


def finalize_backward(root: Unit) -> None:
    hooks.clear_leftovers()
    hooks.refresh(root)
    reduce_now(root)


@contextlib.contextmanager
def plain_parameters(units: Sequence[Unit], *, writeback: bool) -> Iterator[None]:
    """Replace the units' parameters by ordinary ones that hold private, whole copies, and take their hooks off."""
    inner = {each for unit in units for each in unit.inner}
    bundles = list(dict.fromkeys(bundle for unit in units for bundle in unit.bundles))
    copies: dict[Slot, nn.Parameter] = {}
    for unit in units:
        hooks.to_rest(unit)
    for root in [unit for unit in units if unit not in inner]:
        copies.update(_copy_tree(root, writeback))
    before = {slot: checksum(_local(copy)) for slot, copy in copies.items()} if writeback else {}
    for unit in units:
        hooks.detach(unit)
    _put(bundles, copies, suspended=True)
    try:
        yield
        edited = {
            slot: slot.sites[0][0].get(slot.sites[0][1], copy) if slot.sites else copy for slot, copy in copies.items()
        }
    finally:
        _put(bundles, {slot: slot.sharded for slot in copies}, suspended=False)
        for unit in units:
            hooks.attach(unit)
        for unit in units:
            hooks.refresh(unit)
    if writeback:
        _write_back(bundles, edited, before)


def _copy_tree(root: Unit, writeback: bool) -> dict[Slot, nn.Parameter]:
    hooks.refresh(root)
    copies = {}
    scope = Scope()
    with scope.closing(), torch.inference_mode(False):
        scope.admit_forward(root, f"gathered({root.name}, writeback={writeback})", "gathered")
        for bundle in root.tree():
            assert bundle.route is not None
            if not bundle.is_replica:
                bundle.crew.open_now()
            for weights in bundle.weights:
                wholes, fill = weights.copy_of_wholes()
                bundle.route.gather_lane.run(fill).wait(on_host=bundle.settings.offload)
                for index, slot in enumerate(weights.slots):
                    copies[slot] = slot.dress(wholes.tensor(index).clone()).requires_grad_(slot.sharded.requires_grad)
    return copies


def _put(
    bundles: Sequence[Bundle], parameters: dict[Slot, nn.Parameter] | dict[Slot, DTensor], *, suspended: bool
) -> None:
    for bundle in bundles:
        bundle.is_suspended = suspended
        for slot in bundle.slots:
            for held, name in slot.sites:
                held[name] = parameters[slot]
        bundle.stage.relist()


@torch.no_grad()
def _write_back(bundles: Sequence[Bundle], edited: dict[Slot, nn.Parameter], before: dict[Slot, int]) -> None:
    """For each parameter, the lowest rank that changed it decides."""
    for bundle in bundles:
        coordinator, mesh = bundle.crew.coordinator, bundle.mesh
        wholes = [_local(edited[slot]) for slot in bundle.slots]
        own = [
            [checksum(whole) != before[slot], list(whole.shape)]
            for slot, whole in zip(bundle.slots, wholes, strict=True)
        ]
        notes = coordinator.by_rank(coordinator.meet(f"the end of gathered({bundle.name}, writeback=True)", own))
        for index, (slot, whole) in enumerate(zip(bundle.slots, wholes, strict=True)):
            for rank, note in notes.items():
                if tuple(note[index][1]) != slot.shape:
                    raise UsageError(
                        f"rank {rank} changed the shape of {slot.name}. Resize parameters before sharding."
                    )
            author = next((rank for rank, note in notes.items() if note[index][0]), None)
            if author is None:
                continue
            whole = whole.to(bundle.settings.device, slot.sharded.dtype, copy=True).contiguous()
            _spread(whole, author, bundle)
            if slot.dim is not None:
                span = chunk_range(slot.shape[slot.dim], mesh.shard_size, mesh.shard_rank)
                whole = whole.narrow(slot.dim, span.start, len(span))
            slot.sharded._local_tensor.copy_(whole)


def _spread(whole: Tensor, author: int, bundle: Bundle) -> None:
    """Along the author's shard group, and from each of its members to that member's replicas."""
    mesh, rank = bundle.mesh, bundle.crew.coordinator.rank
    row = next(row for row in mesh.grid if author in row)
    column = next(row.index(rank) for row in mesh.grid if rank in row)
    data = whole.view(-1).view(torch.uint8)
    if mesh.shard_group is not None and rank in row:
        dist.broadcast(data, author, mesh.shard_group)
    if mesh.replica_group is not None:
        dist.broadcast(data, row[column], mesh.replica_group)


def _local(parameter: Tensor) -> Tensor:
    return parameter._local_tensor if isinstance(parameter, DTensor) else parameter.detach()
