"""The transfers of one pass that are under way: starting them on their lanes, and waiting for them."""

import collections
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardwise import _torch
from shardwise.coordinator.watch import Watch
from shardwise.engine import jobs
from shardwise.engine.bundle import Bundle, Phase
from shardwise.engine.gradients import Delivery, Gradients
from shardwise.engine.routes import Route
from shardwise.transport.lanes import Handle, Lane


class _Reducing(NamedTuple):
    handle: Handle
    # Deliveries into host memory, which the host must wait for itself.
    offloaded: list[tuple[Gradients, Delivery]]


class Traffic:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        # Bundles whose memory was still referred to at its release, as it can be by a backend's threads.
        self.lingering: set[Bundle] = set()
        self._reducing: collections.deque[_Reducing] = collections.deque()
        self._unflushed: dict[int, Route] = {}
        self._reading_host: dict[int, Handle] = {}

    def start_gathers(self, bundles: Sequence[Bundle], *, again: bool) -> None:
        """All on one route. `again` is the gather in backward, within the smaller group that kept the weights."""
        route = _route_of(bundles)
        while self.lingering:
            self.lingering.pop().release()
        # A rank that is using the weights right now still owes the others its part, and takes theirs elsewhere.
        fresh = [bundle for bundle in bundles if bundle.phase is Phase.SHARDED]
        with _torch.unobserved():
            targets = [
                (bundle, weights, weights.reallocate() if bundle in fresh else weights.new_wholes())
                for bundle in bundles
                for weights in bundle.moving
            ]
        # A recomputation may need a unit that no forward has gathered, so that nothing of it was kept.
        fills = [jobs.Fill(weights, target, again and weights.has_kept) for _, weights, target in targets]
        for bundle in bundles:
            bundle.tally.gathers += 1
        for (bundle, weights, _), fill in zip(targets, fills, strict=True):
            size = weights.narrow.size if fill.again else weights.transport.size
            bundle.tally.gather_bytes += weights.nbytes - weights.nbytes // size
        handle = self._run(route.gather_lane, "gather", bundles, lambda: jobs.gather(route, fills))
        for fill in fills:
            fill.weights.note_gather()
        for bundle in fresh:
            bundle.advance(Phase.ARRIVING)
            bundle.arrival = handle
        if len(fresh) < len(bundles):
            handle.wait()
        if bundles[0].settings.offload:
            self._reading_host[route.number] = handle

    def start_reduces(self, bundles: Sequence[Bundle], *, defer: bool) -> None:
        """All on one route. `defer` leaves the sum over replicas for a later reduce."""
        first, route = bundles[0], _route_of(bundles)
        offload = first.settings.offload and not defer
        started = time.perf_counter()
        self._await_reduces(keep=0 if offload else first.options.reduces_in_flight - 1)
        first.tally.wait_seconds += time.perf_counter() - started
        pairs, hooked = [], []
        with _torch.unobserved():
            for bundle in bundles:
                bundle.tally.reduces += 1
                scale = 1 / (bundle.options.divide_factor or len(bundle.crew.coordinator.ranks))
                for gradients, delivery in bundle.ledger.hand_over(scale, defer=defer):
                    bundle.tally.reduce_bytes += gradients.nbytes
                    pairs.append((gradients, delivery))
                    hooked.append((delivery, None if defer else bundle.options.all_reduce_hook))
        handle = self._run(route.reduce_lane, "reduce", bundles, lambda: jobs.reduce(route, hooked, offload=offload))
        self._reducing.append(_Reducing(handle, pairs if offload else []))
        if route.share is not None:
            self._unflushed[route.number] = route

    def finish_reduces(self) -> None:
        self._await_reduces(keep=0)
        while self._unflushed:
            _, route = self._unflushed.popitem()
            with self._watch.uninterrupted():
                route.reduce_lane.run(route.shard.flush).wait()

    def finish(self, bundles: Iterable[Bundle]) -> None:
        for bundle in bundles:
            bundle.await_arrival()
        self.finish_reduces()
        # After the pass the host may write to offloaded shards, so the device must have read them.
        while self._reading_host:
            self._reading_host.popitem()[1].wait(on_host=True)

    def _await_reduces(self, keep: int) -> None:
        while len(self._reducing) > keep:
            handle, offloaded = self._reducing.popleft()
            handle.wait(on_host=bool(offloaded))
            for gradients, delivery in offloaded:
                gradients.arrived(delivery)

    def _run(self, lane: Lane, verb: str, bundles: Sequence[Bundle], job: Callable[[], None]) -> Handle:
        """Start a job, and share out its network bytes by the bundles' sizes."""
        route = _route_of(bundles)
        shares = [(bundle.tally, bundle.nbytes) for bundle in bundles]

        def counted() -> None:
            before = route.network_bytes
            job()
            left, weight = route.network_bytes - before, sum(size for _, size in shares)
            for tally, size in shares:
                share = left * size // weight if weight else left
                tally.network_bytes += share
                left, weight = left - share, weight - size

        started = time.perf_counter()
        label = jobs.label(verb, lambda: ", ".join(bundle.name for bundle in bundles))
        with label, _torch.unobserved(), self._watch.uninterrupted():
            handle = lane.run(counted)
        bundles[0].tally.wait_seconds += time.perf_counter() - started
        return handle


def _route_of(bundles: Sequence[Bundle]) -> Route:
    assert bundles[0].route is not None
    return bundles[0].route
