"""Bring a tree of units into a pass: check it, see that all ranks have the same, and bind what is not bound."""

import gc
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from shardwise import _torch
from shardwise._libc import return_free_memory
from shardwise.coordinator.meetings import Values
from shardwise.coordinator.passes import Pass, StaticPass
from shardwise.coordinator.reports import list_positions
from shardwise.engine import adoption
from shardwise.engine.bundle import Bundle, Lease
from shardwise.engine.crew import Crew
from shardwise.engine.unit import Unit, all_units
from shardwise.errors import DivergenceError


def begin_pass(crew: Crew, bundles: Sequence[Bundle], what: str, *, is_backward: bool) -> None:
    crew.coordinator.settle()
    # Binding is agreed even under a static schedule, and shared memory always needs its meetings.
    is_static = all(
        each.settings.schedule == "static" and each.route is not None and each.route.share is None for each in bundles
    )
    crew.current = (StaticPass if is_static else Pass)(crew.coordinator, crew, what)
    crew.is_backward = is_backward
    crew.coordinator.watch.activity = what


def prepare(crew: Crew, bundles: Sequence[Bundle]) -> None:
    """This rank's own part, before it meets the others and they read its shards."""
    with _torch.no_torch_function(), torch.no_grad(), _torch.unobserved():
        for bundle in bundles:
            if bundle.route is not None and (bundle.stage.is_shown or bundle.aliases):
                bundle.check_unedited()
            adoption.check_shards(bundle)
            route = crew.known_route(bundle) if bundle.route is None and bundle.number is not None else None
            if route is not None and route.share is None and not bundle.settings.regather_size:
                crew.bind(bundle)
            if bundle.route is not None:
                adoption.follow_flags(bundle)
                adoption.start_afresh(bundle)


def needs_no_peer(root: Unit, bundles: Sequence[Bundle]) -> bool:
    """Only by what all ranks know alike: the placements, and what the user has asked for."""
    if all(bundle.route is not None and bundle.is_replica for bundle in bundles):
        return True
    kept = {
        bundle
        for unit in (root, *root.inner)
        if not unit.reshards
        for bundle in unit.own
        if bundle.lease is Lease.PINNED
    }
    return all(bundle.route is not None and (bundle.is_replica or bundle in kept) for bundle in bundles)


def open_forward(crew: Crew, root: Unit, bundles: Sequence[Bundle], key: Hashable) -> None:
    assert crew.current is not None
    notes = crew.current.open((label(root, crew), key, _state(bundles)), tree_note(crew, root, bundles))
    if agree_and_bind(crew, root, bundles, notes):
        crew.current.key = (label(root, crew), key, _state(bundles))


def open_backward(crew: Crew, root: Unit, bundles: Sequence[Bundle], key: Hashable) -> None:
    """Ranks may enter a backward through different models, but on one model they must agree."""
    assert crew.current is not None
    syncing = hash(tuple((bundle.syncs, bundle.defers) for bundle in bundles))
    plan_key = (label(root, crew), key, syncing, _state(bundles), frozenset(crew.recent_forwards))
    notes = crew.current.open(plan_key, [label(root, crew), _signature(bundles), syncing])
    if len(notes) == 1 or len({note[0] for note, _ in notes}) > 1:
        return
    if len({note[1] for note, _ in notes}) > 1:
        _raise_first_difference(crew, [line for bundle in bundles for line in bundle.describe()], _BUILD_ALIKE)
    if len({note[2] for note, _ in notes}) > 1:
        lines = [f"{each.name}: gradient sync {each.syncs}, all-reduce {not each.defers}" for each in bundles]
        _raise_first_difference(crew, lines, "Enter no_sync, or set the sync flags, on all ranks alike.")


_BUILD_ALIKE = "Build, shard and freeze the model the same way on every rank."


def label(unit: Unit, crew: Crew) -> int:
    """The same on all ranks for the same tree. Before a tree is bound, only its shape and its age can tell."""
    bundles = unit.by_crew.get(crew, [])
    if all(bundle.number is not None for bundle in bundles):
        return hash(tuple(bundle.number for bundle in bundles))
    elders = [each for each in all_units if each.serial < unit.serial and each.name == unit.name and each.modules]
    rivals = sum(any(bundle.number is None for bundle in each.by_crew.get(crew, ())) for each in elders)
    return zlib.crc32(f"{unit.name} {rivals}".encode())


def _state(bundles: Sequence[Bundle]) -> int:
    """What decides which transfers a pass will need, apart from the path that it takes."""
    return hash(
        tuple((each.signature, each.lease, each.options.reshard_after_forward, len(each.moving)) for each in bundles)
    )


def _signature(bundles: Sequence[Bundle]) -> int:
    return hash(tuple(bundle.signature for bundle in bundles))


def tree_note(crew: Crew, root: Unit, bundles: Sequence[Bundle]) -> list[Any]:
    unbound = [index for index, bundle in enumerate(bundles) if bundle.route is None]
    return [label(root, crew), _signature(bundles), unbound]


def agree_and_bind(crew: Crew, root: Unit, bundles: Sequence[Bundle], notes: Values) -> bool:
    """Returns whether anything was bound, which changes the tree's label."""
    assert crew.current is not None
    if len({note[1] for note, _ in notes}) > 1:
        _raise_first_difference(crew, [line for bundle in bundles for line in bundle.describe()], _BUILD_ALIKE)
    if len({note[0] for note, _ in notes}) > 1:
        # One rank may merely not have collected a discarded model yet.
        gc.collect()
        lines = [f"{root.name}, with the mark {label(root, crew) % 10**6}"]
        _raise_first_difference(crew, lines, "These are different models of the same shape. Run the same on all ranks.")
    for bundle in bundles:
        for weights in bundle.moving:
            weights.has_kept = False
    unbound = [bundles[index] for index in sorted({index for note, _ in notes for index in note[2]})]
    if not unbound:
        return False
    first_time = [bundle for bundle in unbound if bundle.number is None]
    for bundle in unbound:
        crew.number(bundle)
    with _torch.no_torch_function(), torch.no_grad():
        for bundle in unbound:
            crew.coordinator.watch.place = bundle.name
            crew.bind(bundle)
            bundle.refresh()
        return_free_memory()
        # This meeting also ends the writes into shared memory before anyone reads it.
        _compare_replicas(crew, first_time)
    return True


def _compare_replicas(crew: Crew, bundles: Sequence[Bundle]) -> None:
    assert crew.current is not None
    copied = [
        (slot, bundle.mesh.shard_rank if slot.dim is not None else 0)
        for bundle in bundles
        for slot in bundle.slots
        if slot.dim is None or len(bundle.mesh.grid) > 1
    ]
    sums = [[piece, checksum(slot.sharded._local_tensor)] for slot, piece in copied]
    notes = crew.coordinator.by_rank(crew.current.meet(sums, about=", under way"))
    for index, (slot, _) in enumerate(copied):
        first: dict[int, tuple[int, int]] = {}
        for rank, note in notes.items():
            piece, total = note[index]
            if first.setdefault(piece, (rank, total))[1] != total:
                for bundle in bundles:
                    bundle.unbind()
                    bundle.number = None
                raise crew.current.end_with(
                    DivergenceError(
                        f"replicas start from different weights: {slot.name} differs between rank {first[piece][0]} "
                        f"and rank {rank}. Seed all ranks alike or load the same weights before the first forward, or "
                        "use shardwise.shard, which starts every rank from rank 0's."
                    )
                )


def checksum(tensor: torch.Tensor) -> int:
    return (
        zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0
    )


def _raise_first_difference(crew: Crew, lines: list[str], remedy: str) -> None:
    assert crew.current is not None
    notes = crew.coordinator.by_rank(crew.current.meet(lines, about=", under way"))
    for index in range(max(map(len, notes.values()))):
        found = {rank: note[index] if index < len(note) else "nothing more" for rank, note in notes.items()}
        if len(set(found.values())) > 1:
            message = f"in {crew.current.what}, the ranks' models differ.\n{list_positions(found.items())}{remedy}"
            raise crew.current.end_with(DivergenceError(message))
