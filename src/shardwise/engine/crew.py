"""The crew of a coordinator: it knows the bundles on those ranks by number, and carries out their transfers."""

import collections
import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.coordinator.meetings import Coordinator
from shardwise.coordinator.passes import Pass
from shardwise.coordinator.plan import GATHERS, MERGE_BYTES, REDUCES, Facts, Kind, Transfer
from shardwise.engine import jobs
from shardwise.engine.bundle import Bundle, Phase, Reserve
from shardwise.engine.gradients import Delivery, Gradients
from shardwise.engine.routes import Route, build_route
from shardwise.errors import UsageError
from shardwise.transport.lanes import Handle


class Crew:
    # Set by the layer above, which knows units and autograd.
    first_gradient: Callable[[Bundle, Tensor], None]
    joining: Any

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self.current: Pass | None = None
        # Holds the opening meeting of a pass that began by needing nothing from other ranks.
        self.open_late: Callable[[], None] | None = None
        self.is_backward = False
        self.members: weakref.WeakSet[Bundle] = weakref.WeakSet()
        self.recent_forwards: set[int] = set()
        self._numbered: weakref.WeakValueDictionary[int, Bundle] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._routes: dict[Hashable, Route] = {}
        self._reserves: weakref.WeakValueDictionary[torch.device, Reserve] = weakref.WeakValueDictionary()
        # These last for one pass.
        self.touched: dict[Bundle, None] = {}
        self.lingering: set[Bundle] = set()
        self.prepared: set[Bundle] = set()
        self.settled: set[Bundle] = set()
        self._reduced: dict[Bundle, None] = {}
        self._reducing: collections.deque[tuple[Handle, bool, list[tuple[Gradients, Delivery]]]] = collections.deque()
        self._unflushed: dict[int, Route] = {}
        self._host_reads: dict[int, Handle] = {}

    @staticmethod
    def of(coordinator: Coordinator) -> "Crew":
        if coordinator.worker is None:
            coordinator.worker = Crew(coordinator)
        crew: Crew = coordinator.worker
        return crew

    def number(self, bundle: Bundle) -> None:
        """Numbers are given out when all ranks bind together, so a model that one rank made alone disturbs none."""
        if bundle.number is None:
            bundle.number = next(self._numbers)
            self._numbered[bundle.number] = bundle

    def known_route(self, bundle: Bundle) -> Route | None:
        return self._routes.get(_route_key(bundle))

    def bind(self, bundle: Bundle) -> None:
        device = bundle.settings.device
        route = self.known_route(bundle) or build_route(self.coordinator, bundle.mesh, device, bundle.options.wiring)
        route.number = route.number or len(self._routes) + 1
        self._routes[_route_key(bundle)] = route
        reserve = self._reserves.get(device)
        if reserve is None:
            reserve = self._reserves[device] = Reserve(device)
            weakref.finalize(reserve, self._trim).atexit = False
        with torch.no_grad(), _torch.unobserved():
            bundle.bind(route, reserve)

    def _trim(self) -> None:
        for route in self._routes.values():
            route.trim()

    # What the passes of this rank need.

    def open_now(self) -> None:
        if self.open_late is not None:
            opening, self.open_late = self.open_late, None
            opening()

    def need(self, kind: Kind, number: int) -> None:
        assert self.current is not None
        self.open_now()
        self.current.need(Transfer(kind, number))

    def gather(self, bundle: Bundle) -> None:
        """Make the bundle's weights whole."""
        self.touched[bundle] = None
        self.refuse_if_settled(bundle)
        if not bundle.moving:
            return
        self.coordinator.watch.place = bundle.name
        assert bundle.number is not None
        kind = Kind.REGATHER if self.is_backward and bundle.settings.regather_size else Kind.GATHER
        while bundle.phase is not Phase.GATHERED:
            if bundle.gathers_from_peers:
                self.need(kind, bundle.number)
            else:
                self._start_gathers([bundle], again=False)
            bundle.await_arrival()

    def reduce(self, bundle: Bundle) -> None:
        """See to whatever gradients the bundle has on this rank."""
        if not bundle.syncs:
            for gradients in bundle.gradients:
                gradients.hold()
            return
        if bundle.has_gradient and not any(slot.has_unreduced() for slot in bundle.slots if slot.trainable):
            bundle.has_gradient = False
        if bundle.has_gradient or (bundle.deferred and not bundle.defers):
            self.refuse_if_settled(bundle)
            assert bundle.number is not None
            self.coordinator.watch.place = bundle.name
            self.need(Kind.REDUCE_SHARDS if bundle.defers else Kind.REDUCE, bundle.number)

    def refuse_if_settled(self, bundle: Bundle) -> None:
        if bundle in self.settled:
            raise UsageError(
                f"{bundle.name} is used again in a backward in which its post-accumulate hooks have already run. "
                "Use non-reentrant checkpointing, or step the optimizer after backward."
            )

    # The coordinator's view: `Worker`.

    def facts(self, transfer: Transfer) -> Facts | None:
        if transfer.kind is Kind.JOIN:
            return self.joining.facts(self, transfer.unit)  # type: ignore[no-any-return]
        bundle = self._numbered.get(transfer.unit)
        if bundle is None or bundle.route is None:
            return None
        # In shared memory a transfer has no fixed cost worth sharing, and waiting for others would only hold memory.
        nbytes = MERGE_BYTES if bundle.route.share else sum(weights.nbytes for weights in bundle.weights)
        hints = bundle.options.backward_prefetch if self.is_backward else bundle.options.forward_prefetch
        return Facts(
            bundle.signature,
            nbytes,
            2 * bundle.route.number + bundle.settings.offload,
            tuple(each.number or 0 for link in hints if (each := link())),
        )

    def name(self, transfer: Transfer) -> str:
        if transfer.kind is Kind.JOIN:
            return str(self.joining.name(self, transfer.unit))
        bundle = self._numbered.get(transfer.unit)
        return "it was deleted" if bundle is None else "; ".join(bundle.describe())

    def start(self, batch: Sequence[Transfer]) -> None:
        kind = batch[0].kind
        if kind is Kind.JOIN:
            return self.joining.join(self, batch[0].unit)  # type: ignore[no-any-return]
        bundles = [self._numbered[transfer.unit] for transfer in batch]
        self.touched.update(dict.fromkeys(bundles))
        with _torch.no_torch_function():
            if kind in GATHERS:
                self._start_gathers(bundles, again=kind is Kind.REGATHER)
            elif kind in REDUCES:
                self._start_reduces(bundles, defer=kind is Kind.REDUCE_SHARDS)
            else:
                self._settle(bundles[0])

    def skipped(self, transfer: Transfer) -> None:
        bundle = self._numbered.get(transfer.unit) if transfer.kind in GATHERS else None
        if bundle is not None and bundle.phase is Phase.ARRIVING:
            bundle.await_arrival()
            bundle.tidy()

    def drain(self) -> None:
        for bundle in self.touched:
            bundle.await_arrival()
        self._finish_reduces()
        # After the pass the host may write to offloaded shards, so the device must have read them.
        while self._host_reads:
            self._host_reads.popitem()[1].wait(on_host=True)

    def _finish_reduces(self) -> None:
        self._await_reduces(keep=0)
        while self._unflushed:
            _, route = self._unflushed.popitem()
            with self.coordinator.watch.uninterrupted():
                route.reduce_lane.run(route.shard.flush).wait()

    def _start_gathers(self, bundles: list[Bundle], *, again: bool) -> None:
        # A rank that is using the weights right now still owes the others its part, and takes theirs elsewhere.
        fresh = [bundle for bundle in bundles if bundle.phase is Phase.SHARDED]
        # A backend's threads may still have held a buffer when its release was first tried.
        while self.lingering:
            self.lingering.pop().release()
        with _torch.unobserved():
            targets = [
                (weights, weights.reallocate() if bundle in fresh else weights.new_wholes())
                for bundle in bundles
                for weights in bundle.moving
            ]
        for bundle in bundles:
            bundle.tally.gathers += 1
            for weights in bundle.moving:
                size = weights.narrow.size if again else weights.transport.size
                bundle.tally.gather_bytes += weights.nbytes - weights.nbytes // size
        assert bundles[0].route is not None
        handle = _run(bundles[0].route.gather_lane.run, "gather", bundles, lambda: jobs.gather(targets, again=again))
        for bundle in fresh:
            bundle.advance(Phase.ARRIVING)
            bundle.arrival = handle
        if len(fresh) < len(bundles):
            handle.wait()
        if bundles[0].settings.offload:
            self._host_reads[id(bundles[0].route)] = handle

    def _start_reduces(self, bundles: list[Bundle], *, defer: bool) -> None:
        first, route = bundles[0], bundles[0].route
        assert route is not None
        offload = first.settings.offload and not defer
        started = time.perf_counter()
        self._await_reduces(keep=0 if offload else first.options.reduces_in_flight - 1)
        first.tally.wait_seconds += time.perf_counter() - started
        pairs, hooked = [], []
        for bundle in bundles:
            assert bundle.reserve is not None
            scale = 1 / (bundle.options.divide_factor or len(self.coordinator.ranks))
            for gradients in bundle.gradients:
                sources, used = gradients.take()
                bundle.used |= used
                bundle.tally.reduce_bytes += gradients.nbytes
                delivery = (
                    gradients.defer(sources, scale)
                    if defer
                    else gradients.deliver(sources, scale, bundle.reserve.stores)
                )
                pairs.append((gradients, delivery))
                hooked.append((delivery, None if defer else bundle.options.all_reduce_hook))
            bundle.tally.reduces += 1
            bundle.has_gradient = False
            bundle.deferred = bundle.used if defer else 0
            if not defer:
                self._reduced[bundle] = None
        handle = _run(route.reduce_lane.run, "reduce", bundles, lambda: jobs.reduce(route, hooked, offload=offload))
        self._reducing.append((handle, offload, pairs if offload else []))
        if route.share is not None:
            self._unflushed[id(route)] = route

    def _await_reduces(self, keep: int) -> None:
        while len(self._reducing) > keep:
            handle, on_host, pairs = self._reducing.popleft()
            handle.wait(on_host=on_host)
            for gradients, delivery in pairs:
                gradients.arrived(delivery)

    # From reduced gradients to `.grad`.

    def report(self) -> dict[str, str]:
        """For each reduced bundle, the trainable slots that this rank did not use; nothing if it used all."""
        masks = {bundle.number: _unused(bundle) for bundle in self._reduced}
        return {str(number): hex(mask) for number, mask in masks.items() if mask}

    def publish(self, reports: list[dict[str, str]], bundles: Sequence[Bundle] | None = None) -> None:
        hooked = []
        with torch.no_grad(), _torch.no_torch_function():
            for bundle in list(self._reduced) if bundles is None else bundles:
                unused = -1
                for report in reports:
                    unused &= int(report.get(str(bundle.number), "0"), 16)
                del self._reduced[bundle]
                bundle.used = 0
                hooked += [(bundle, each) for gradients in bundle.gradients for each in gradients.publish(unused)]
            for _, parameter in hooked:
                for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                    hook(parameter)
        for bundle in dict.fromkeys(bundle for bundle, _ in hooked):
            assert bundle.reserve is not None
            bundle.drop()
            for gradients in bundle.gradients:
                gradients.lend_store(bundle.reserve.stores)

    def _settle(self, bundle: Bundle) -> None:
        """Run a bundle's hooks before the pass ends, if no rank will read its weights or add to its gradients."""
        assert self.current is not None
        self._finish_reduces()
        finished = not (bundle.users or bundle.calls_ahead > 0 or bundle.has_gradient or self.current.is_abandoned)
        notes = [note for note, _ in self.current.confer([finished, self.report()])]
        if bundle in self._reduced and all(finished for finished, _ in notes):
            self.settled.add(bundle)
            self.publish([report for _, report in notes], [bundle])

    def end_pass(self, *, failed: bool) -> None:
        """After a failure, gradients of this pass are lost, and transfers that may never end are left alone."""
        for bundle in self._reduced:
            bundle.forget_gradients()
        for bundle in self.touched:
            if failed and bundle.arrival is not None and self.coordinator.watch.fault is not None:
                continue
            bundle.await_arrival()
            bundle.tidy()
        for collection in (
            self.touched,
            self.lingering,
            self.prepared,
            self.settled,
            self._reduced,
            self._reducing,
            self._unflushed,
        ):
            collection.clear()
        self.current = self.open_late = None
        self._host_reads.clear()
        self.coordinator.watch.activity, self.coordinator.watch.place = None, ""


def _unused(bundle: Bundle) -> int:
    return sum(sum(gradients.bits) for gradients in bundle.gradients) & ~bundle.used


def _route_key(bundle: Bundle) -> Hashable:
    return bundle.mesh.grid, bundle.mesh.shards, bundle.settings.device, bundle.options.wiring


def _run(
    run: Callable[[Callable[[], None]], Handle], verb: str, bundles: list[Bundle], job: Callable[[], None]
) -> Handle:
    """Start a job, and share out its network bytes by the bundles' sizes."""
    route = bundles[0].route
    assert route is not None
    shares = [(bundle.tally, sum(weights.nbytes for weights in bundle.weights)) for bundle in bundles]

    def counted() -> None:
        before = route.network_bytes
        job()
        left, weight = route.network_bytes - before, sum(size for _, size in shares)
        for tally, size in shares:
            share = left * size // weight if weight else left
            tally.network_bytes += share
            left, weight = left - share, weight - size

    started = time.perf_counter()
    with (
        jobs.label(verb, lambda: ", ".join(bundle.name for bundle in bundles)),
        _torch.unobserved(),
        bundles[0].crew.coordinator.watch.uninterrupted(),
    ):
        handle = run(counted)
    bundles[0].tally.wait_seconds += time.perf_counter() - started
    return handle
