"""`Context`: the parameter groups on one set of ranks, and the pass that they are in.

A pass opens with a meeting. From then on `unshard` and `reduce` name the transfer that this rank needs next. The plan
says what to start at that moment, which is how gathers are prefetched and small units travel together.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import torch

from shardwise import _torch
from shardwise.coordinator.meetings import Coordinator
from shardwise.coordinator.passes import Answer, Pass, StaticPass
from shardwise.coordinator.plan import GATHER, REDUCE, REDUCE_SHARDS, REDUCES, Kind, Plans, Transfer
from shardwise.coordinator.turns import Turns
from shardwise.engine.setup.agreement import TreeNote, agree_and_bind, agree_on_backward, raise_first_difference
from shardwise.engine.setup.binding import Bindings
from shardwise.engine.setup.registry import Registry
from shardwise.engine.setup.scan import scan_modules
from shardwise.engine.step.transfers import Transfers
from shardwise.engine.weights.group import ParamGroup
from shardwise.engine.weights.references import StuckWeights
from shardwise.engine.weights.state import CALL, SHARDED, UNSHARDED, UNSHARDING, USER, Hold
from shardwise.engine.weights.unit import Unit
from shardwise.errors import ShardwiseError, UsageError

# What a rank tells the opening meeting of a group: its number, its stale buckets, and whether it holds gradients that
# were added up in a wider dtype.
GroupNote = tuple[int | None, list[tuple[int, bool]], bool]


class Context:
    def __init__(self, coordinator: Coordinator, registry: Registry, turns: Turns) -> None:
        self.coordinator = coordinator
        self.runs_hooks = False
        self._registry, self._turns = registry, turns
        self._bindings = Bindings(coordinator, registry)
        self._stuck = StuckWeights()
        self._plans, self._planned_for = Plans(), 0
        # Which models a backward goes through depends on the forwards before it, and so does its plan.
        self._recent_forwards: set[int] = set()
        self._steps = 0
        self._reset(Pass(coordinator, ""), in_pass=False, is_backward=False)

    def _reset(self, current: Pass, *, in_pass: bool, is_backward: bool) -> None:
        """All of this lasts for one pass."""
        self._pass, self.in_pass, self._is_backward = current, in_pass, is_backward
        self._transfers = Transfers(self.coordinator.watchdog)
        # Holds the opening meeting, until that is needed.
        self._open: Callable[[], None] | None = None
        # From that meeting: the key under which the plan is remembered, and the numbers of the groups of which some
        # rank holds gradients in a wider dtype.
        self._key: Hashable = None
        self._accumulated: set[int | None] = set()
        self.prepared: dict[ParamGroup, None] = {}
        self._touched: dict[ParamGroup, None] = {}
        self._reduced: dict[ParamGroup, None] = {}
        # Groups whose post-accumulate hooks have run.
        self.finished: set[ParamGroup] = set()
        # Groups that were resharded while something, if only a backend's thread, still referred to their memory.
        self._lingering: list[ParamGroup] = []
        self._is_failing = self._may_reduce = False

    def note_forward(self, root: Unit) -> None:
        self._recent_forwards.add(self._bindings.label(root))

    def count_optimizer_step(self) -> None:
        self._steps += 1
        self.coordinator.count_optimizer_step()

    # Beginning a pass, or bringing another model into the running one.

    def begin_forward(self, root: Unit, groups: Sequence[ParamGroup], what: str, kind: Hashable) -> None:
        self._begin(root, groups, what, kind, is_backward=False)
        self._prepare(groups)
        if not _needs_no_peer(root, groups):
            self.take_turn()

    def begin_backward(self, root: Unit, groups: Sequence[ParamGroup], kind: Hashable, *, may_reduce: bool) -> None:
        self._begin(root, groups, "backward", kind, is_backward=True)
        self._may_reduce = may_reduce
        self.admit_to_backward(groups)
        # A rank that has no gradient of its own must still come, if the others may have one.
        if (may_reduce and any(each.syncs and each.grads for each in groups)) or not _needs_no_peer(root, groups):
            self.take_turn()

    def _begin(self, root: Unit, groups: Sequence[ParamGroup], what: str, kind: Hashable, *, is_backward: bool) -> None:
        # Binding is agreed even under a static schedule, and shared memory always needs its meetings.
        is_static = all(each.settings.schedule == "static" and each.needs_no_meetings for each in groups)
        # So is a budget, which each rank may have measured or been given for itself.
        is_static = is_static and (is_backward or root.spare is None or root.spare.is_settled(self.coordinator))
        self._reset((StaticPass if is_static else Pass)(self.coordinator, what), in_pass=True, is_backward=is_backward)
        self._open = functools.partial(self._meet_at_opening, root, groups, kind)
        self.coordinator.watchdog.enter(what)
        self.coordinator.check_current(what)

    def _prepare(self, groups: Sequence[ParamGroup]) -> None:
        """This rank's own part before a forward, before it meets the others and they read its shards."""
        with _torch.no_torch_function(), torch.no_grad(), _torch.unobserved():
            for group in groups:
                group.sync_user_edits(may_rebind=True)
                if group.comms is None:
                    self._bindings.rebind_alone(group)
                group.start_afresh()
        self.prepared.update(dict.fromkeys(groups))

    def admit_to_forward(self, root: Unit, groups: Sequence[ParamGroup]) -> None:
        """For a model that is called within another's pass, without being a part of it."""
        missing = [group for group in groups if group not in self.prepared]
        if missing and all(group.is_replica for group in missing):
            self._prepare(missing)
        elif missing:
            self._need(Transfer(Kind.JOIN, self._bindings.label(root)))

    def admit_to_backward(self, groups: Sequence[ParamGroup]) -> None:
        with _torch.no_torch_function():
            for group in groups:
                if group.comms is not None and group not in self.prepared:
                    group.sync_user_edits(may_rebind=False)
                    self.prepared[group] = None

    def take_turn(self) -> None:
        """Call before anything that waits for other ranks. It holds the opening meeting, if that is still to come."""
        self._turns.take(self)
        if self._open is not None:
            opening, self._open = self._open, None
            opening()

    def _meet_at_opening(self, root: Unit, groups: Sequence[ParamGroup], kind: Hashable) -> None:
        """Passes of one `kind` through one tree share a plan."""
        current, bindings, is_backward = self._pass, self._bindings, self._is_backward
        is_whole_forward = not is_backward and groups is root.by_ranks[self.coordinator]
        spare = root.spare if is_whole_forward and not isinstance(current, StaticPass) else None

        def key_for(tree: TreeNote) -> Hashable:
            of_backward = is_backward and (tree.detail, frozenset(self._recent_forwards))
            return tree.label, kind, of_backward, hash(tuple(map(ParamGroup.plan_state, groups)))

        own_notes = self._notes_on_groups(() if is_backward else set(groups))
        tree = TreeNote.of(root, groups, bindings, is_backward=is_backward)
        self._key, offer = key_for(tree), spare.offer(groups, self._steps) if spare else 0
        plan = self._plans.recall(self._key, functools.partial(bindings.info, is_backward=is_backward))
        with self._meeting():
            answers = current.open(plan, [tree, own_notes, offer])
        trees, notes, offers = zip(*(answer for answer, _ in answers), strict=True)
        self._accumulated = self._follow_notes(notes)
        if is_backward:
            agree_on_backward(current, groups, [TreeNote(*each) for each in trees])
        elif agree_and_bind(current, root, groups, bindings, [TreeNote(*each) for each in trees]):
            self._key = key_for(TreeNote.of(root, groups, bindings, is_backward=False))
        # A plan gathers all kept units at its start. If they are no longer kept, that is memory which a rank lacks.
        if spare and spare.spend(groups, min(offers)):
            current.drop_plan()

    def _notes_on_groups(self, prepared: Container[ParamGroup]) -> list[GroupNote]:
        """Those of every model on these ranks, since any may join the pass."""
        notes, groups = [], list(self._bindings.groups.values())
        with _torch.no_torch_function(), torch.no_grad(), _torch.unobserved():
            for group in groups:
                if group not in prepared:
                    group.drop_stale_copies(is_backward=self._is_backward, is_run=False)
                if (is_accumulated := group.is_accumulated()) or group.stale:
                    notes.append((group.number, list(group.stale.items()), is_accumulated))
        if self._planned_for != (digest := hash(tuple(map(ParamGroup.info_state, groups)))):
            self._planned_for = digest
            self._plans.outdate()
        return notes

    def _follow_notes(self, notes: Sequence[Sequence[GroupNote]]) -> set[int | None]:
        """Drop what is stale on any rank. Returns the numbers of the groups whose gradients any has added up."""
        accumulated = set()
        for number, stale, is_accumulated in (each for own in notes for each in own):
            if (group := self._bindings.groups.get(number or 0)) is not None:
                group.outdate(stale)
                if is_accumulated:
                    accumulated.add(number)
        return accumulated

    def _meeting(self) -> contextlib.AbstractContextManager[None]:
        """The time that a meeting takes counts as a wait of the pass's first group."""
        return next(iter(self.prepared)).waiting if self.prepared else contextlib.nullcontext()

    # What this rank needs.

    def unshard(self, group: ParamGroup, is_pooled: bool = True) -> None:
        """Make the group's weights whole."""
        self._touched[group] = None
        self._note_use(group)
        while group.gathered and group.state is not UNSHARDED:
            if group.gathers_from_peers:
                self._need(_transfer((GATHER, group.number)), is_pooled)
            else:
                self._transfers.start_gathers([group], is_pooled)
            # A gather that was started early is given up again if the plan goes past it.
            if group.state is not SHARDED:
                break
        group.wait_for_unshard()

    def release(self, group: ParamGroup, *holds: Hold) -> None:
        if not group.release(*holds) and self.in_pass:
            self._lingering.append(group)

    def reduce(self, group: ParamGroup, is_done: bool = False) -> None:
        """See to whatever gradients the group has on this rank.

        A unit whose backward `is_done` is reduced now even if this rank has no gradient for it. Its peers may have one,
        and all then reach the reduce on the same side of any collective of the user's.
        """
        if not group.syncs:
            return group.hold_gradients()
        defers = group.defers
        is_owed = is_done and self._may_reduce and bool(group.grads) and group not in self._reduced
        if (
            group.has_gradient()
            or (is_owed and group not in self.finished)
            or (not defers and group.is_partly_reduced())
        ):
            self._note_use(group)
            self._need(_transfer((REDUCE_SHARDS if defers else REDUCE, group.number)))

    def run_hooks_early(self, group: ParamGroup) -> None:
        """Ask for the group's post-accumulate hooks to run now, which lets an optimizer step in backward."""
        if self._is_backward and group not in self.finished:
            self._need(_transfer((Kind.RUN_HOOKS, group.number)))

    def _note_use(self, group: ParamGroup) -> None:
        self.coordinator.watchdog.place = group.name
        if group in self.finished:
            raise UsageError(
                f"{group.name} is used again in a backward in which its post-accumulate hooks have already run. "
                "Use non-reentrant checkpointing, or step the optimizer after backward."
            )

    def _need(self, transfer: Transfer, is_pooled: bool = True) -> None:
        """On return the transfer has started, or it is a reduce that will start with the rest of its batch."""
        self.take_turn()
        current = self._pass
        if transfer in current.waiting:
            return
        while not current.take(transfer):
            self._serve_until(transfer)
            if current.take(transfer):
                break
            self._ask(transfer)
        if current.due:
            self._start_due(is_pooled)

    # Following the plan.

    def _serve_until(self, transfer: Transfer | None) -> None:
        """Run the plan's steps that only other ranks need: with this rank's shard, or with zeros."""
        for skipped in self._pass.skip_to(transfer):
            self._start_due()
            group = self._bindings.groups.get(skipped.group) if skipped.kind is GATHER else None
            if group is not None and group.state is UNSHARDING:
                group.wait_for_unshard()
                self.release(group)

    def _start_due(self, is_pooled: bool = True) -> None:
        """A transfer whose start raises stays due, since the other ranks are still owed it."""
        due, by_number = self._pass.due, self._bindings.groups
        while due:
            batch = due[0]
            kind = batch[0].kind
            self._pass.waiting.difference_update(batch)
            if kind is Kind.JOIN:
                self._join(due.popleft()[0].group)
                continue
            groups = [by_number[transfer.group] for transfer in batch]
            self._touched.update(dict.fromkeys(groups))
            with _torch.no_torch_function():
                if kind is GATHER:
                    while self._lingering:
                        self._lingering.pop().release()
                    self._transfers.start_gathers(groups, is_pooled)
                elif kind in REDUCES:
                    self._reduced.update(dict.fromkeys(groups))
                    self._transfers.start_reduces(groups, self._accumulated, kind is REDUCE_SHARDS)
                due.popleft()
                if kind is Kind.RUN_HOOKS:
                    self._run_hooks_if_final(groups[0])

    def _ask(self, wanted: Transfer | None, report: Any = None) -> Answer:
        info = wanted and self._bindings.info(wanted, is_backward=self._is_backward)
        with self._meeting():
            answer = self._pass.ask(wanted, info.signature if info else None, report)
        if not answer.is_unanimous:
            about = "a rank needs a unit that is not the same on every rank"
            remedy = "Build, shard, freeze and delete models alike on all ranks."
            raise_first_difference(self._pass, list(map(self._bindings.describe, answer.asked)), remedy, about)
        self._start_due()
        return answer

    def _join(self, label: int) -> None:
        """All ranks bring a model into the running pass. That may have written to it, as to a moving average."""
        root = self._bindings.unit_labelled(label)
        assert root is not None
        # A gather that the plan began early may be reading the shards.
        self._drain()
        try:
            scan_modules(root, self._registry)
            groups = root.by_ranks[self.coordinator]
            self._prepare([group for group in groups if group not in self.prepared])
        except Exception as error:
            self._pass.fail_at_meeting(f"raised {error!r} in the forward of {root.name}.")
            raise
        tree = TreeNote.of(root, groups, self._bindings, is_backward=False)
        own_notes = [(group.number, list(group.stale.items()), False) for group in groups if group.stale]
        offer = root.spare.offer(groups, self._steps) if root.spare else 0
        trees, notes, offers = zip(*(answer for answer, _ in self._pass.meet([tree, own_notes, offer])), strict=True)
        self._follow_notes(notes)
        agree_and_bind(self._pass, root, groups, self._bindings, [TreeNote(*each) for each in trees])
        if root.spare:
            root.spare.spend(groups, min(offers))

    def _run_hooks_if_final(self, group: ParamGroup) -> None:
        """They may step an optimizer, so no rank may still read the weights, or add to the gradients."""
        self._transfers.finish()
        is_final = not (CALL in group.holds or group.calls_ahead > 0 or group.has_gradient() or self._is_failing)
        notes = [note for note, _ in self._pass.confer([is_final, self._report()])]
        if group in self._reduced and all(is_final for is_final, _ in notes):
            self.finished.add(group)
            self._publish([group], [report for _, report in notes])

    # Ending a pass.

    def end_turn(self, *, is_done: bool) -> bool:
        """Serve the other ranks until none asks. Returns whether all were done, which has ended the pass."""
        while True:
            self._serve_until(None)
            if is_done:
                self._drain()
            if not (answer := self._ask(None, self._report() | self._report_held() if is_done else None)).asked:
                break
        if answer.reports is None:
            return False
        self._plans.remember(self._key, self._pass.needed())
        self._publish(list(self._reduced), answer.reports)
        if self._is_backward:
            self._follow_held(answer.reports)
            self._bindings.trim_pools()
            for group in self._bindings.groups.values():
                if group.settings.regather_size:
                    group.end_step()
        self._end()
        return True

    def end_unopened(self) -> None:
        """For a pass that has needed nothing from other ranks."""
        if self._open is not None:
            self._drain()
            self._end()

    def wind_up(self, failure: str) -> None:
        """Gradients that this pass has reduced are lost. Transfers that may never end are left alone."""
        if not self.in_pass:
            return
        watchdog, self._is_failing = self.coordinator.watchdog, True
        try:
            if self._open is None and not self._pass.has_ended:
                with watchdog.uninterrupted():
                    self._serve_to_failure(f"{failure} in {watchdog.position()}.")
            if watchdog.fault is None:
                self._drain()
        except Exception:
            # The caller is raising the first cause. The watchdog keeps this one, for the peers and the next call.
            assert self._pass.has_ended
        finally:
            for group in self._reduced | (self.prepared if self._is_backward else {}):
                group.forget_gradients()
            self._end()

    def _serve_to_failure(self, failure: str) -> None:
        try:
            self._start_due()
            self._serve_until(None)
        except ShardwiseError:
            # Another rank's failure, told at a meeting within the plan, has ended the pass for all.
            if not self._pass.has_ended:
                raise
        if not self._pass.has_ended:
            self._drain()
            self._pass.fail_at_meeting(failure)

    def _drain(self) -> None:
        for group in self._touched:
            if group.state is UNSHARDING:
                group.wait_for_unshard()
        self._transfers.finish()

    def _report(self) -> dict[str, list[str]]:
        """For each group in which this rank left a parameter unused: a mask of those, for each bucket."""
        partly_used = {group: None for group in self._reduced for each in group.grads if each.unused}
        return {str(group.number): [hex(each.unused) for each in group.grads] for group in partly_used}

    def _report_held(self) -> dict[str, list[str]]:
        """For each group whose sync is off: a mask of the parameters that have a `.grad` on this rank."""
        held = [group for group in self.prepared if not group.syncs and group.grads] if self._is_backward else []
        return {f"held {group.number}": [hex(group.marked_gradients())] for group in held}

    def _follow_held(self, reports: list[dict[str, list[str]]]) -> None:
        """A parameter that any rank has used gets a `.grad` on all, so that a loop over gradients is alike on all."""
        for group in self.prepared if len(reports) > 1 else ():
            masks = [int(mask, 16) for report in reports for mask in report.get(f"held {group.number}", ())]
            if masks:
                group.mark_gradients(functools.reduce(operator.or_, masks))

    def _publish(self, groups: Sequence[ParamGroup], reports: list[dict[str, list[str]]]) -> None:
        """From reduced gradients to `.grad`, and then to the parameters' hooks."""
        hooked, creates_graph = {}, torch.is_grad_enabled() and _torch.in_backward()
        with torch.no_grad(), _torch.no_torch_function():
            for group in groups:
                del self._reduced[group]
                number = str(group.number)
                hooked[group] = group.publish([report.get(number) for report in reports])
                for param in group.params if creates_graph else ():
                    param.gradient.refuse_derivative()
        self.runs_hooks = True
        try:
            with torch.no_grad(), _torch.with_torch_function():
                for parameter in (each for parameters in hooked.values() for each in parameters):
                    for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                        hook(parameter)
        finally:
            self.runs_hooks = False
        for group, parameters in hooked.items():
            if parameters:
                group.after_hooks()

    def _end(self) -> None:
        stuck = [group for group in self._touched if not group.release() and not _is_kept_for_a_graph(group)]
        # A backward that keeps its graph keeps the root's weights too, and rightly. So does a failure's traceback.
        if not self._is_failing and (not self._is_backward or torch.is_grad_enabled()):
            self._stuck.note({each.number or 0: (each.name, each.nbytes) for each in stuck})
        if self._is_backward:
            self._recent_forwards.clear()
        self._reset(self._pass, in_pass=False, is_backward=False)
        self.coordinator.watchdog.leave()


# A named tuple's own constructor is a Python function.
_transfer: Callable[[tuple[Kind, int | None]], Transfer] = functools.partial(tuple.__new__, Transfer)


def _needs_no_peer(root: Unit, groups: Sequence[ParamGroup]) -> bool:
    """Judged only by what all ranks know alike: the placements, and what the user has asked for."""
    sharded = [group for group in groups if not group.is_replica]
    if not all(USER in group.holds for group in sharded):
        return False
    return set(sharded) <= {group for unit in (root, *root.inner) if not unit.reshards for group in unit.own}


def _is_kept_for_a_graph(group: ParamGroup) -> bool:
    """The graph of an earlier forward may be retained, or waiting for its backward, with weights kept on purpose."""
    return group.options.reshard_after_forward is False or (group.calls_ahead != 0 and not torch.is_grad_enabled())
