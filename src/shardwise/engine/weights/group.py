"""`ParamGroup`: the parameters of one unit that lie on one mesh, usually all of them. It is what a transfer moves."""

import copy
import itertools
import operator
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise._libc import return_free_memory
from shardwise.buffer.redistribution import Job, Program, merge_programs
from shardwise.coordinator.meetings import Coordinator
from shardwise.engine.mesh.comms import MeshComms
from shardwise.engine.mesh.config import Options, Settings
from shardwise.engine.mesh.meshes import DataMesh
from shardwise.engine.tensors.parameters import edit_error
from shardwise.engine.weights.bucket import Bucket, GatheredBucket, ResidentBucket, make_buckets
from shardwise.engine.weights.grads import ReduceRun
from shardwise.engine.weights.param import Param
from shardwise.engine.weights.sites import Sites
from shardwise.engine.weights.state import (
    CALL,
    LASTING,
    SHARDED,
    UNSHARDED,
    UNSHARDING,
    UNTIL_BACKWARD,
    UNTIL_WRITTEN,
    USER,
    Hold,
)
from shardwise.engine.weights.subclasses import SubclassBucket, SubclassParam, needs_gather_hooks
from shardwise.errors import UsageError
from shardwise.transport.lanes import Handle
from shardwise.transport.memory import Pool
from shardwise.transport.streams import Stopwatch, StreamSet

# After `unshard()`, the C library is asked to give back a copy of more than this.
_TRIMMED_BYTES = 2**20
# A group leads a batch of gathers in forward and another in backward, each from the master weights or from a copy.
_BATCHES_KEPT = 4
_post_accumulate_hooks = operator.attrgetter("sharded._post_accumulate_grad_hooks")
_partial, _keeps_whole = operator.attrgetter("partial"), operator.attrgetter("keeps_whole")


class GradientHooks(NamedTuple):
    """What the engine's step does when autograd or the user reaches a group's gradients."""

    on_first_gradient: Callable[["ParamGroup"], None]
    expect_gradient: Callable[["ParamGroup"], None]
    reduce_for_reading: Callable[["ParamGroup", str], None]


@dataclass
class Counters:
    gathers: int = 0
    reduces: int = 0
    gather_bytes: int = 0
    reduce_bytes: int = 0
    network_bytes: int = 0
    saved_bytes: int = 0


class ParamGroup:
    """Owns the buckets, their state and the holds on them. A `Context` tells it when to gather and reduce."""

    def __init__(
        self,
        params: list[Param],
        mesh: DataMesh,
        coordinator: Coordinator,
        settings: Settings,
        options: Options,
        hooks: GradientHooks,
    ) -> None:
        self.name = ""
        self.params, self.mesh, self.coordinator = params, mesh, coordinator
        self.settings, self.options, self._hooks = settings, options, hooks
        self.sites = Sites()
        self.counters, self.waiting = Counters(), Stopwatch(settings.device)
        # It stands for this group on all ranks, from when they first bind it together.
        self.number: int | None = None
        # Equal on ranks that can exchange the group's data.
        self.signature = 0
        # The name of the block that the model is in and that allows no pass or step: "gathered" or "asleep".
        self.suspended_by: str | None = None
        # Forward calls whose backward has not begun.
        self.calls_ahead = 0
        # Whether the running backward has been told of a gradient since the last reduce.
        self.is_announced = False
        self._arrival: Handle | None = None
        self.second_half: Handle | None = None
        # The streams that have read the weights, and those on which autograd has made gradients.
        self._readers, self.grad_streams = StreamSet(settings.device), StreamSet(settings.device)
        self._use(None, None, [])

    def _use(self, comms: MeshComms | None, pool: Pool | None, buckets: list[Bucket]) -> None:
        self.comms, self.pool, self.buckets = comms, pool, buckets
        self.state = SHARDED
        # `CALL` once for each call, and each lasting hold at most once.
        self.holds: list[Hold] = []
        self.gathered = [each for each in buckets if isinstance(each, GatheredBucket)]
        self._resident = [each for each in buckets if isinstance(each, ResidentBucket)]
        self.addresses = {address: each for each in buckets for address in each.addresses}
        self.nbytes = sum(each.nbytes for each in buckets)
        self.is_replica = comms is not None and all(each.is_replica for each in buckets)
        self.needs_no_meetings = comms is not None and not any(each.is_shared for each in self._resident)
        self.gathers_from_peers = any(each.needs_peers for each in self.gathered)
        # Buckets whose copies are stale, and of which the other ranks have not been told. With each: whether weights
        # that are held whole must go too.
        self.stale: dict[int, bool] = {}
        self._jobs: dict[tuple[Program, ...], list[Job]] = {}
        self.sites.note_replaced(None)
        self._plan_reduces()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParamGroup":
        options = copy.deepcopy(self.options, memo)
        twin = memo[id(self)] = ParamGroup([], self.mesh, self.coordinator, self.settings, options, self._hooks)
        twin.name, twin.params = self.name, copy.deepcopy(self.params, memo)
        return twin

    # Unsharding and resharding.

    def begin_unshard(self, is_pooled: bool) -> list[Program]:
        """Allocate for a gather, and return what the lane must run. A rank that has the weights still owes its part."""
        self._readers.add_current()
        options = self.options
        pool = self.pool if is_pooled and options.reshard_after_backward and not options.keeps_memory else None
        # Readers outlast a release where a copy is kept, and the memory must go back to the one that waits for all.
        with self._readers.on_owner():
            return [bucket.begin_gather(pool) for bucket in self.gathered]

    def jobs_for(self, programs: tuple[Program, ...]) -> list[Job]:
        """For a batch of gathers that this group leads. They are worked out once."""
        if (jobs := self._jobs.get(programs)) is None:
            if len(self._jobs) == _BATCHES_KEPT:
                del self._jobs[next(iter(self._jobs))]
            jobs = self._jobs[programs] = merge_programs(programs)
        return jobs

    def unshard_started(self, arrival: Handle | None) -> None:
        counters, received, saved = self.counters, 0, 0
        for bucket in self.gathered:
            received += (own := bucket.end_gather())
            saved += max(bucket.received_bytes - own, 0)
        # A gather that a kept copy has made needless counts only as saved bytes.
        counters.gathers += bool(received or not saved)
        counters.gather_bytes += received
        counters.saved_bytes += saved
        self._arrival = arrival or self._arrival
        if self.state is SHARDED:
            self.state = UNSHARDING
        elif self.state is UNSHARDED:
            self._arrive()

    def wait_for_unshard(self) -> None:
        """Weights that need no gather are whole at once."""
        if not self.gathered:
            self.state = UNSHARDED
        elif self.state is UNSHARDING:
            self._readers.add_current()
            self._arrive()
            self.state = UNSHARDED

    def _arrive(self) -> None:
        self._wait()
        for bucket in self.gathered:
            bucket.arrive()

    def _wait(self) -> None:
        if self._arrival is not None:
            self.waiting.wait_for(self._arrival)

    def acquire(self, hold: Hold) -> None:
        """Keep the weights whole, and in their modules, until the hold is released."""
        assert self.state is UNSHARDED
        if hold is CALL or hold not in self.holds:
            self.holds.append(hold)
        # A stream that has not read these weights yet must wait for their gather too.
        if self._readers.add_current():
            self._wait()
        if hold is USER:
            self._make_private(True)
        if not self.sites.are_unsharded:
            self.sites.to_unsharded()

    def release(self, *holds: Hold) -> bool:
        """End these holds, and reshard if no other is left. Returns False if the memory is then still referred to."""
        was_users = USER in holds and USER in self.holds
        for hold in holds:
            if hold is CALL or hold in self.holds:
                self.holds.remove(hold)
        is_free = True
        if not self.holds and self.state is not UNSHARDING:
            # Mark the group as sharded even if its memory cannot be freed. Whether it can differs by rank, and all
            # ranks must agree on the next all-gather.
            self.state = SHARDED
            if self.sites.are_unsharded:
                self.sites.to_sharded()
            is_free = not self.gathered or self.options.keeps_memory or self._free()
        if was_users:
            self._make_private(False)
            if self.nbytes > _TRIMMED_BYTES and self.settings.device.type == "cpu":
                return_free_memory()
        return is_free

    def _free(self) -> bool:
        is_free = True
        for bucket in self.gathered:
            if not (bucket.whole.is_released or bucket.keeps_whole):
                self._readers.order_before_owner()
                is_free &= bucket.free()
        if self._arrival is not None and is_free and not any([bucket.has_copy for bucket in self.gathered]):
            self._readers.members, self._arrival = [], None
        return is_free

    def reshard(self) -> None:
        """End all lasting holds, so that the next use gathers afresh."""
        if self.state is UNSHARDING:
            self.wait_for_unshard()
        self.release(*LASTING)

    def _make_private(self, is_private: bool) -> None:
        for bucket in self._resident:
            bucket.make_private(is_private)

    def give_back_kept(self, *, frozen_too: bool = True) -> None:
        """Free the copies that `spare_memory` keeps. The next opening meeting tells the other ranks."""
        self._readers.order_before_owner()
        for bucket in self.gathered:
            if bucket.keeps_whole and (frozen_too or bucket.grads) and self.state is SHARDED and bucket.free():
                bucket.outdate()
                self.stale[self.buckets.index(bucket)] = False

    def end_step(self) -> None:
        self._readers.order_before_owner()
        for bucket in self.gathered:
            bucket.end_step()

    # Gradients, from autograd's first sign of one until `.grad` is set.

    def _plan_reduces(self) -> None:
        self.grads = [bucket.grads for bucket in self.buckets if bucket.grads is not None]
        gradients = [(param.gradient, param.trainable) for param in self.params]
        waiting = [trainable for each, trainable in gradients if each.is_unreduced() or each.marked is not None]
        # The gradient of a parameter that was frozen before its reduce waits until it is trainable again.
        self._may_have_gradient, self._has_stranded = any(waiting), not all(waiting)

    @property
    def syncs(self) -> bool:
        return self.options.gradient_sync and (self.mesh.shards or self.options.all_reduce)

    @property
    def defers(self) -> bool:
        """Whether a reduce puts off its second half: the sum over replicas, and the way to the host."""
        return self.options.holds_shards or (not self.options.all_reduce and self.mesh.replicates)

    @property
    def held_back_bytes(self) -> int:
        """What it costs to send gradients once in a step: whole ones, or under offload the shards on the device."""
        shards = 1 if self.settings.rests_on_device else self.mesh.shard_size
        return sum(each.whole_bytes for each in self.grads) // shards

    def is_partly_reduced(self) -> bool:
        return list(map(type, map(_partial, self.grads))).count(Tensor) > 0

    def may_be_unreduced(self) -> bool:
        return self._may_have_gradient or self._has_stranded or self.is_partly_reduced()

    def has_gradient(self) -> bool:
        """Autograd also calls a parameter's hook when it has no gradient for it."""
        self._may_have_gradient = self._may_have_gradient and any([each.has_gradient() for each in self.grads])
        return self._may_have_gradient

    def is_accumulated(self) -> bool:
        return self._may_have_gradient and any([each.is_accumulated() for each in self.grads])

    def has_hooks(self) -> bool:
        with _torch.no_torch_function():
            return any(map(_post_accumulate_hooks, self.params))

    def announce(self, unsharded: Tensor) -> None:
        """Autograd, or code in backward, has given that weight a gradient."""
        if id(unsharded) not in [id(param.unsharded) for param in self.params]:
            raise UsageError(f"parameters of {self.name} were moved or replaced between a forward and its backward.")
        self._hooks.on_first_gradient(self)
        self.note_gradient()
        self.is_announced = True

    def note_gradient(self) -> None:
        self._may_have_gradient, self.is_announced = True, False
        self.grad_streams.add_current()

    def expect_gradient(self) -> None:
        self._hooks.expect_gradient(self)

    def reduce_for_reading(self, name: str) -> None:
        self._hooks.reduce_for_reading(self, name)

    def hold_gradients(self) -> None:
        """In place of a reduce, while sync is off."""
        self.is_announced = False
        if self._may_have_gradient:
            with _torch.no_torch_function(), self.grad_streams.on_owner():
                for each in self.grads:
                    each.hold()

    def mark_earlier_gradients(self) -> None:
        """After a backward with sync off, an earlier `.grad` lacks the peers' terms even if this rank has none."""
        with _torch.no_torch_function():
            earlier = [_torch.get_grad(param.sharded) is not None for param in self.params]
        self.mark_gradients(sum([has_one << index for index, has_one in enumerate(earlier)]))

    def marked_gradients(self) -> int:
        """A bit for each parameter whose `.grad` has an unreduced part."""
        return sum([1 << index for index, param in enumerate(self.params) if param.gradient.marked is not None])

    def mark_gradients(self, mask: int) -> None:
        with _torch.no_torch_function():
            for index, param in enumerate(self.params):
                if mask >> index & 1 and _torch.requires_grad(param.sharded):
                    param.gradient.mark()

    def begin_reduce(self, defer: bool, is_accumulated: bool) -> list[ReduceRun]:
        assert self.pool is not None
        # A unit that is reduced twice in a pass may add into memory that its last all-reduce is still working on.
        if self.second_half is not None:
            self.second_half.wait()
        self.is_announced = self._may_have_gradient = False
        scale, runs = 1 / (self.options.divide_factor or len(self.coordinator.ranks)), []
        self.counters.reduces += 1
        for each in self.grads:
            runs.append(each.begin_reduce(scale, self.options.all_reduce_hook, self.pool, defer, is_accumulated))
            self.counters.reduce_bytes += each.sent_bytes(runs[-1])
        return runs

    def publish(self, reports: Sequence[Sequence[str] | None]) -> list[DTensor]:
        """Set `.grad`, given each rank's masks of what it did not use. Returns the parameters that have hooks."""
        hooked, self.second_half = [], None
        for index, each in enumerate(self.grads):
            unused = -1
            for report in reports:
                unused &= int(report[index], 16) if report else 0
            hooked += each.publish(unused)
        return hooked

    def after_hooks(self) -> None:
        """They may have stepped an optimizer, and consumed the gradients."""
        assert self.pool is not None
        self.reshard()
        for each in self.grads:
            each.give_back(self.pool)

    def forget_gradients(self) -> None:
        with _torch.no_torch_function():
            for each in self.grads:
                each.forget()
        self.is_announced = self._may_have_gradient = False

    # Binding: from shards that lie anywhere, to buckets on a mesh's transports.

    def bind(self, comms: MeshComms, pool: Pool) -> None:
        """Collective if the transports share memory."""
        self.unbind()
        settings, hooked = self.settings, [each for each in self.params if isinstance(each, SubclassParam)]
        buckets = make_buckets([each for each in self.params if each not in hooked], comms, settings)
        buckets += [SubclassBucket([each], comms, settings) for each in hooked]
        for bucket in buckets:
            bucket.bind(self)
        self.sites.collect(self.params)
        self._use(comms, pool, buckets)
        self.sign()
        self._cast_shards()

    def unbind(self) -> None:
        """The shards stay where they are, and so does whatever else still refers to the old buffers."""
        if self.comms is None:
            return
        self._check_no_partial_sum()
        self.reshard()
        for param in self.params:
            param.unbind()
        self._use(None, None, [])

    def sign(self) -> None:
        self.signature = zlib.crc32("\n".join(self.describe()).encode())

    def describe(self) -> list[str]:
        """Everything that must be the same on all ranks."""
        settings, policy = self.settings, self.settings.precision
        offload = "optimizer" if settings.keeps_shards else settings.offload
        return [
            *map(Param.describe, self.params),
            f"{self.name}: transport {self.options.comm_config.transport}, schedule {settings.schedule}, computed in "
            f"{policy.param_dtype}, reduced in {policy.reduce_dtype}, offload {offload}, "
            f"regathered among {settings.regather_size}, divide factor {self.options.divide_factor}",
        ]

    def plan_state(self) -> Hashable:
        """What decides which transfers a pass will need, apart from the path that it takes."""
        return self.signature, *sorted(self.holds), self.options.reshard_after_forward, len(self.gathered)

    def info_state(self) -> Hashable:
        """What a plan's timing depends on."""
        prefetch = self.options.forward_prefetch, self.options.backward_prefetch
        return self.number, self.signature, id(self.comms), prefetch, *map(_keeps_whole, self.gathered)

    # What the user has done since the last pass. These expect `__torch_function__` to be off.

    def sync_user_edits(self, *, may_rebind: bool) -> None:
        """Follow changes of flags and versions. Before a forward, unbind the group if a shard has left its bucket."""
        if self.suspended_by is not None:
            raise UsageError(f"{self.name} was run inside shardwise.{self.suspended_by}. Leave the block first.")
        changed = self.params
        if self.comms is not None:
            self.check_unedited()
            if self.may_be_unreduced():
                for param in self.params:
                    param.gradient.follow()
            suspects = [each.params for each in self.buckets if each.may_have_changed()]
            if not suspects and self.sites.cover_all:
                return
            changed = list(itertools.filterfalse(Param.is_unchanged, itertools.chain(*suspects)))
        if may_rebind and (not self.sites.cover_all or any(param.has_moved() for param in changed)):
            self.unbind()
            # The user may have tied some to other weights, or deleted them.
            self.params = [param for param in self.params if param.sites]
            for param in self.params:
                param.claim(param.sharded)
                if not isinstance(param, SubclassParam) and needs_gather_hooks(param.sharded):
                    SubclassParam.adopt(param)
                param.check_bindable(self.settings.rest_device)
            self.sign()
        elif changed and self.comms is not None:
            self._follow(changed)

    def _follow(self, changed: Sequence[Param]) -> None:
        flips = any(param.has_flipped() for param in changed)
        if flips:
            self._check_no_partial_sum()
        self.sites.note_replaced(next((param.name for param in changed if param.has_moved()), None))
        for param in changed:
            param.follow_edits()
        for bucket in self.buckets:
            bucket.note_versions()
            if flips:
                bucket.plan_reduce()
        if flips:
            self._plan_reduces()
            self.sign()

    def _check_no_partial_sum(self) -> None:
        if self.is_partly_reduced() and any(param.gradient.partial is not None for param in self.params):
            raise UsageError(
                f"parameters beside {self.params[0].name} were frozen, unfrozen or replaced while "
                "set_requires_all_reduce(False) held back their gradients. Finish the accumulation first."
            )

    def check_unedited(self, sums: Mapping[Bucket, Tensor] = {}) -> None:
        """An edit of the unsharded weights would be lost."""
        if names := [name for bucket in self.buckets if (name := bucket.find_edit(sums.get(bucket)))]:
            self.reshard()
            raise edit_error(names[0])

    def drop_stale_copies(self, *, is_backward: bool, is_run: bool) -> None:
        """Before any pass on its ranks, which `is_run` if it is this group's forward.

        | Since the last pass, a bucket's shards | Its copies are stale | Weights that are held whole go |
        |---|---|---|
        | were written or handed out | always | always |
        | were not, but an older alias may be alive | before a forward | before its own forward |

        The user's own copy from `unshard()` goes only after a certain write, since a rank may be using it alone.
        """
        for index, bucket in enumerate(self.buckets):
            edits = bucket.edits
            if not (edits.may_be_written or (edits.is_exposed and not is_backward)):
                continue
            if edits.written and USER in self.holds:
                self.release(USER)
            ends_holds, edits.written, edits.may_be_written = edits.may_be_written or is_run, None, False
            if is_run and edits.is_exposed:
                bucket.look_for_aliases()
            is_reused = not self.options.reshard_after_backward
            if is_backward or (isinstance(bucket, GatheredBucket) and (is_reused or bucket.has_copy)):
                self.stale[index] = ends_holds or self.stale.get(index, False)
                # A replica's forward holds no meeting, and its copy concerns no other rank.
                if isinstance(bucket, GatheredBucket) and not bucket.needs_peers:
                    bucket.outdate()
                if isinstance(bucket, ResidentBucket):
                    bucket.refresh()
            if ends_holds and self.holds:
                self.release(UNTIL_BACKWARD, UNTIL_WRITTEN)

    def start_afresh(self) -> None:
        """Before a forward: no weights of an earlier pass are used again, unless they are kept on purpose."""
        # The root's stream will own `.grad`. A tower's own stream is not the one on which the optimizer reads it.
        if not self._may_have_gradient:
            self.grad_streams.members = []
            self.grad_streams.add_current()
        self.drop_stale_copies(is_backward=False, is_run=True)
        if UNTIL_BACKWARD in self.holds:
            self.release(UNTIL_BACKWARD)
        self._cast_shards()

    def outdate(self, stale: Sequence[tuple[int, bool]]) -> None:
        """Some rank may have written to these buckets' master weights, and all have now been told."""
        for index, ends_holds in stale:
            self.stale.pop(index, None)
            if index < len(self.buckets) and isinstance(bucket := self.buckets[index], GatheredBucket):
                bucket.outdate()
                if ends_holds and self.holds:
                    self.release(UNTIL_BACKWARD, UNTIL_WRITTEN)

    def _cast_shards(self) -> None:
        for bucket in self._resident:
            bucket.refresh()
