"""The running backward: which units it has reached, and when it is finished with each.

Autograd runs nodes in the reverse of the order in which they were made. So when it reaches one unit, it is finished
with every other that does not enclose that one or lie within it. This only decides when to reduce and release, never
the result: reduces add up, leftover gradients are swept at the end, and a weight is gathered again if need be.
"""

import weakref
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.coordinator.plan import Kind
from shardwise.engine import adoption
from shardwise.engine.bundle import Bundle, Lease
from shardwise.engine.scopes import Scope, describe
from shardwise.engine.unit import Unit, all_units
from shardwise.errors import UsageError

_live_traces: "weakref.WeakSet[Trace]" = weakref.WeakSet()


@dataclass(eq=False)
class Trace:
    """What a forward call leaves in the graph for its backward."""

    unit: Unit
    root: Unit
    callers: tuple[Unit, ...]
    is_counted: bool = False

    def __post_init__(self) -> None:
        _live_traces.add(self)

    def is_near(self, other: Unit) -> bool:
        return other is self.unit or other in self.callers or other in self.unit.inner or self.unit in other.inner

    def reached(self, *_: object) -> None:
        if Backward.latest is not self and _torch.in_backward():
            Backward.running().enter(self)


class Backward(Scope):
    current: "ClassVar[Backward | None]" = None
    latest: ClassVar[Trace | None] = None

    def __init__(self) -> None:
        super().__init__()
        self._roots: dict[Unit, None] = {}
        self._active: dict[Unit, list[Bundle]] = {}
        # Units that were recomputed, and whose own backward is still to come.
        self._recomputed: set[Unit] = set()

    @classmethod
    def running(cls) -> "Backward":
        """Call only within autograd's backward. Reentrant checkpointing recomputes first, in the outer graph task."""
        if cls.current is None:
            cls.current = cls()
            _torch.call_after_backward(_Ending(cls.current))
        return cls.current

    @classmethod
    def give_up_if_over(cls) -> None:
        if cls.current is not None and not _torch.in_backward():
            cls.current.fail(None)

    @_torch.never_compiled
    def enter(self, trace: Trace, *, recomputing: bool = False) -> None:
        try:
            self.admit(trace.root)
            unit = trace.unit
            # Non-reentrant checkpointing recomputes in the middle of another unit's backward, under hooks of its own.
            if not recomputing or _torch.current_pack_hook() is None:
                for other in [
                    each for each in self._active if each not in self._recomputed and not trace.is_near(each)
                ]:
                    self._leave(other)
            if not recomputing:
                self._recomputed.discard(unit)
            elif unit not in self._active:
                self._recomputed.add(unit)
            held = self._active.setdefault(unit, [])
            for bundle in unit.bundles:
                bundle.crew.coordinator.watch.place = bundle.name
                if bundle not in held and bundle.route is not None and (recomputing or unit.options.gather_in_backward):
                    bundle.crew.gather(bundle)
                    bundle.users += 1
                    held.append(bundle)
                    bundle.stage.show()
                bundle.calls_ahead -= trace.is_counted
            trace.is_counted = False
            Backward.latest = trace
        except BaseException as error:
            self.fail(error)
            raise

    def admit(self, root: Unit, *, reaches_all_leaves: bool | None = None) -> None:
        if root in self._roots:
            return
        self._roots[root] = None
        with _torch.no_torch_function():
            for bundle in root.tree():
                if bundle.route is not None:
                    bundle.crew.coordinator.settle()
                    if bundle.stage.is_shown:
                        bundle.check_unedited()
                    adoption.follow_flags(bundle)
        if reaches_all_leaves is None:
            reaches_all_leaves = _torch.backward_reaches_all_leaves()
        self.admit_backward(root, (reaches_all_leaves, torch.is_grad_enabled()), reaches_all_leaves=reaches_all_leaves)

    def _leave(self, unit: Unit) -> None:
        for bundle in self._active.pop(unit):
            bundle.users -= 1
        for bundle in unit.bundles:
            if bundle.users or bundle.route is None:
                continue
            # A recomputation may be cut short before its own check.
            if bundle.aliases:
                bundle.check_unedited()
            _end_lease(bundle)
            bundle.crew.reduce(bundle)
            with _torch.no_torch_function():
                steps_early = bundle.has_hooks and bundle.syncs and not bundle.defers
            if (
                steps_early
                and bundle.crew.is_backward
                and bundle.calls_ahead <= 0
                and bundle not in bundle.crew.settled
            ):
                assert bundle.number is not None
                bundle.crew.need(Kind.SETTLE, bundle.number)

    def _bundles(self) -> list[Bundle]:
        return [
            each for each in dict.fromkeys(b for root in self._roots for b in root.tree()) if each.route is not None
        ]

    def finish(self) -> None:
        try:
            for unit in reversed(list(self._active)):
                self._leave(unit)
            for bundle in reversed(self._bundles()):
                if bundle.lease and not bundle.users:
                    _end_lease(bundle)
                if bundle.ledger.has_gradient or bundle.ledger.deferred:
                    bundle.crew.reduce(bundle)
                bundle.calls_ahead = 0
            self._count_calls_still_ahead()
            self.close()
            Backward.current = Backward.latest = None
        except BaseException as error:
            self.fail(error)
            raise

    def _count_calls_still_ahead(self) -> None:
        """Graphs that this backward has not reached may come in the next."""
        for trace in [each for each in _live_traces if each.is_counted]:
            for bundle in trace.unit.bundles if trace.root in self._roots else ():
                bundle.calls_ahead += 1

    def fail(self, error: BaseException | None) -> None:
        if Backward.current is self:
            Backward.current = Backward.latest = None
        for held in self._active.values():
            for bundle in held:
                bundle.users -= 1
        self._active.clear()
        bundles = self._bundles()
        self._roots.clear()
        for bundle in bundles:
            bundle.set_lease(Lease.NONE)
            bundle.calls_ahead = 0
            if bundle.in_pass():
                bundle.crew.touched[bundle] = None
        self.abandon(describe(error), forget=bundles)


def _end_lease(bundle: Bundle) -> None:
    if bundle.options.reshard_after_backward:
        bundle.set_lease(Lease.NONE)
    elif bundle.stage.is_shown:
        bundle.set_lease(max(bundle.lease, Lease.HELD))
    bundle.tidy()


class _Ending:
    """Autograd calls it when a backward ends. After a failure it only drops it, and that is the sign."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    def __call__(self) -> None:
        if Backward.current is self._backward:
            self._backward.finish()

    def __del__(self) -> None:
        if Backward.current is self._backward:
            self._backward.fail(None)


def make_whole(bundle: Bundle) -> None:
    """For a weight that autograd is about to read."""
    if not bundle.in_pass():
        raise UsageError(f"a saved weight of {bundle.name} was read outside backward. Call unshard() on it first.")
    bundle.crew.gather(bundle)


def first_gradient(bundle: Bundle, parameter: Tensor) -> None:
    """A gradient can arrive by a path that no other hook sees, such as a loss that reads a weight itself."""
    if not any(parameter is slot.gathered for slot in bundle.slots):
        raise UsageError(f"parameters of {bundle.name} were moved or replaced between a forward and its backward.")
    backward = Backward.running()
    if bundle not in bundle.crew.prepared or Backward.latest is None:
        holders = [unit for unit in all_units if bundle in unit.by_crew.get(bundle.crew, ())]
        backward.admit(max(holders, key=lambda unit: (len(unit.inner), unit.serial)))


def reduce_now(root: Unit) -> None:
    """Reduce what has accumulated, outside autograd. Pipelining writes `.grad` itself, and then asks for this."""
    root.has_run = False
    backward = Backward()
    for bundle in root.tree():
        bundle.ledger.has_gradient = True
    try:
        backward.admit(root, reaches_all_leaves=True)
    except BaseException as error:
        backward.fail(error)
        raise
    backward.finish()
