"""A bundle's account of its gradients: which this rank still has to reduce, and which it has used."""

from collections.abc import Hashable, Sequence

from torch.distributed.tensor import DTensor

from shardwise.engine.gradients import Delivery, Gradients, Store
from shardwise.engine.routes import Route
from shardwise.engine.settings import Settings
from shardwise.engine.slot import Slot
from shardwise.engine.weights import SOLO, Weights
from shardwise.errors import UsageError


class Ledger:
    def __init__(self) -> None:
        self.groups: list[Gradients] = []
        # Whether autograd may have left a gradient since the last reduce.
        self.has_gradient = False
        # Masks over the slots: used on this rank since the last publication; summed over the shard group only.
        self._used = 0
        self.deferred = 0
        self._bits: dict[Slot, int] = {}
        # Slots that were frozen before their gradient was reduced. It waits until they are trainable again.
        self._stranded: list[Slot] = []
        # Stores that no bundle is using. All bundles on a device share them.
        self._spare: dict[Hashable, Store] = {}

    def check_regroupable(self) -> None:
        if self.deferred:
            raise UsageError(
                f"parameters beside {next(iter(self._bits)).name} were frozen, unfrozen or replaced while "
                "set_requires_all_reduce(False) held back their gradients. Finish the accumulation first."
            )

    def regroup(
        self, weights: Sequence[Weights], route: Route, settings: Settings, spare: dict[Hashable, Store]
    ) -> None:
        """One group for each set of weights that has trainable ones."""
        self.check_regroupable()
        self.groups, self._bits, self._stranded, self._spare = [], {}, [], spare
        for index, slot in enumerate(slot for each in weights for slot in each.slots):
            if slot.trainable:
                self._bits[slot] = 1 << index
                self.has_gradient |= slot.has_unreduced()
            elif slot.has_unreduced():
                self._stranded.append(slot)
        for each in weights:
            if slots := [slot for slot in each.slots if slot.trainable]:
                axes = [SOLO] * (slots[0].dim is None) + [route.shard, route.replica]
                self.groups.append(Gradients(slots, [self._bits[slot] for slot in slots], axes, settings))

    @property
    def held_bytes(self) -> int:
        return sum(group.held_bytes for group in self.groups)

    @property
    def unused(self) -> int:
        return sum(self._bits.values()) & ~self._used

    @property
    def may_be_unfinished(self) -> bool:
        return bool(self.has_gradient or self.deferred or self._stranded)

    def is_deferred(self, slot: Slot) -> bool:
        return bool(self.deferred & self._bits.get(slot, 0))

    def check_for_gradient(self) -> bool:
        """Autograd also calls a parameter's hook when it has no gradient for it."""
        self.has_gradient = self.has_gradient and any(map(Slot.has_unreduced, self._bits))
        return self.has_gradient

    def hold(self) -> None:
        for group in self.groups:
            group.hold()

    def hand_over(self, scale: float, *, defer: bool) -> list[tuple[Gradients, Delivery]]:
        """Take all gradients that this rank has now, for a reduce."""
        deliveries = []
        for group in self.groups:
            sources, used = group.take()
            self._used |= used
            delivery = group.defer(sources, scale) if defer else group.deliver(sources, scale, self._spare)
            deliveries.append((group, delivery))
        self.has_gradient = False
        self.deferred = self._used if defer else 0
        return deliveries

    def publish(self, unused: int) -> list[DTensor]:
        """Set `.grad`, except where no rank used the slot. Returns the parameters that have hooks."""
        self._used = 0
        return [parameter for group in self.groups for parameter in group.publish(unused)]

    def lend_stores(self) -> None:
        for group in self.groups:
            group.lend_store(self._spare)

    def forget_deferred(self, slot: Slot) -> None:
        kept = ~self._bits.get(slot, 0)
        self._used &= kept
        self.deferred &= kept
        # Also on a rank that used nothing: it holds its share of the others' sums.
        for group in self.groups:
            group.forget_deferred(slot)

    def forget(self) -> None:
        for group in self.groups:
            group.abandon()
        self._used = self.deferred = 0
        self.has_gradient = False

    def clear(self) -> None:
        """The groups' memory goes. What is known of unreduced gradients stays, for the next groups."""
        self.groups, self._spare = [], {}
