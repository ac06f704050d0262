"""The crew of a coordinator: it knows the bundles on those ranks by number, and does what a pass asks of them."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.coordinator.meetings import Coordinator
from shardwise.coordinator.passes import Pass
from shardwise.coordinator.plan import GATHERS, REDUCES, Facts, Kind, Transfer
from shardwise.engine.bundle import Bundle, Phase, Reserve
from shardwise.engine.routes import Route, build_route
from shardwise.engine.traffic import Traffic
from shardwise.errors import UsageError


class Joiner(Protocol):
    """Brings a model into a pass that another has opened. `mark` stands for the model on all ranks."""

    def facts(self, crew: "Crew", mark: int) -> Facts | None: ...

    def name(self, crew: "Crew", mark: int) -> str: ...

    def join(self, crew: "Crew", mark: int) -> None: ...


class Crew:
    def __init__(
        self, coordinator: Coordinator, joining: Joiner, first_gradient: Callable[[Bundle, Tensor], None]
    ) -> None:
        """`joining` and `first_gradient` come from the modules above, which know units and autograd."""
        self.coordinator = coordinator
        self.first_gradient = first_gradient
        self._joining = joining
        self.current: Pass | None = None
        # Holds the opening meeting of a pass that began by needing nothing from other ranks.
        self.open_late: Callable[[], None] | None = None
        self.is_backward = False
        self.runs_hooks = False
        self.recent_forwards: set[int] = set()
        self._numbered: weakref.WeakValueDictionary[int, Bundle] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._routes: dict[Hashable, Route] = {}
        self._reserves: weakref.WeakValueDictionary[torch.device, Reserve] = weakref.WeakValueDictionary()
        # These last for one pass.
        self.touched: dict[Bundle, None] = {}
        self.prepared: set[Bundle] = set()
        self.settled: set[Bundle] = set()
        self._reduced: dict[Bundle, None] = {}
        self.traffic = Traffic(coordinator.watch)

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

    def is_in_forward(self, bundle: Bundle) -> bool:
        return bundle in self.prepared and not self.is_backward and not self.runs_hooks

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
                self.traffic.start_gathers([bundle], again=False)
            bundle.await_arrival()

    def reduce(self, bundle: Bundle) -> None:
        """See to whatever gradients the bundle has on this rank."""
        ledger = bundle.ledger
        if not bundle.syncs:
            ledger.hold()
        elif ledger.check_for_gradient() or (ledger.deferred and not bundle.defers):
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
            return self._joining.facts(self, transfer.unit)
        bundle = self._numbered.get(transfer.unit)
        if bundle is None or bundle.route is None:
            return None
        hints = bundle.options.backward_prefetch if self.is_backward else bundle.options.forward_prefetch
        return Facts(
            bundle.signature,
            bundle.nbytes,
            2 * bundle.route.number + bundle.settings.offload,
            tuple(each.number or 0 for link in hints if (each := link())),
        )

    def name(self, transfer: Transfer) -> str:
        if transfer.kind is Kind.JOIN:
            return self._joining.name(self, transfer.unit)
        bundle = self._numbered.get(transfer.unit)
        return "it was deleted" if bundle is None else "; ".join(bundle.describe())

    def start(self, batch: Sequence[Transfer]) -> None:
        kind = batch[0].kind
        if kind is Kind.JOIN:
            return self._joining.join(self, batch[0].unit)
        bundles = [self._numbered[transfer.unit] for transfer in batch]
        self.touched.update(dict.fromkeys(bundles))
        with _torch.no_torch_function():
            if kind in GATHERS:
                self.traffic.start_gathers(bundles, again=kind is Kind.REGATHER)
            elif kind in REDUCES:
                self._reduced.update(dict.fromkeys(bundles if kind is Kind.REDUCE else ()))
                self.traffic.start_reduces(bundles, defer=kind is Kind.REDUCE_SHARDS)
            else:
                self._settle(bundles[0])

    def skipped(self, transfer: Transfer) -> None:
        bundle = self._numbered.get(transfer.unit) if transfer.kind in GATHERS else None
        if bundle is not None and bundle.phase is Phase.ARRIVING:
            bundle.await_arrival()
            bundle.tidy()

    def drain(self) -> None:
        self.traffic.finish(self.touched)

    # From reduced gradients to `.grad`.

    def report(self) -> dict[str, str]:
        """For each reduced bundle, the trainable slots that this rank did not use; nothing if it used all."""
        masks = {bundle.number: bundle.ledger.unused for bundle in self._reduced}
        return {str(number): hex(mask) for number, mask in masks.items() if mask}

    def publish(self, reports: list[dict[str, str]], bundles: Sequence[Bundle] | None = None) -> None:
        hooked = []
        with torch.no_grad(), _torch.no_torch_function():
            for bundle in list(self._reduced) if bundles is None else bundles:
                unused = -1
                for report in reports:
                    unused &= int(report.get(str(bundle.number), "0"), 16)
                del self._reduced[bundle]
                hooked += [(bundle, each) for each in bundle.ledger.publish(unused)]
            self._run_hooks([parameter for _, parameter in hooked])
        for bundle in dict.fromkeys(bundle for bundle, _ in hooked):
            bundle.drop()
            bundle.ledger.lend_stores()

    def _run_hooks(self, parameters: Sequence[Tensor]) -> None:
        self.runs_hooks = True
        try:
            for parameter in parameters:
                for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                    hook(parameter)
        finally:
            self.runs_hooks = False

    def _settle(self, bundle: Bundle) -> None:
        """Run a bundle's hooks before the pass ends, if no rank will read its weights or add to its gradients."""
        assert self.current is not None
        self.traffic.finish_reduces()
        is_busy = bundle.users or bundle.calls_ahead > 0 or bundle.ledger.has_gradient
        finished = not (is_busy or self.current.is_abandoned)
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
            if bundle.moving or bundle.stage.is_shown:
                bundle.await_arrival()
                bundle.tidy()
        for collection in (self.touched, self.prepared, self.settled, self._reduced):
            collection.clear()
        self.current = self.open_late = None
        self.traffic = Traffic(self.coordinator.watch)
        self.coordinator.watch.activity, self.coordinator.watch.place = None, ""


def _route_key(bundle: Bundle) -> Hashable:
    return bundle.mesh.grid, bundle.mesh.shards, bundle.settings.device, bundle.options.wiring
