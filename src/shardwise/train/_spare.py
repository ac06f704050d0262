"""The budget of spare memory that a Trainer chooses by itself, and takes back when a step runs out of memory."""

import contextlib
import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import nn

from shardwise._machine import free_at_peak, raising_when_host_is_full
from shardwise._torch.groups import collectives_on_users_groups
from shardwise.errors import DivergenceError, RankFailedError, ShardwiseError, is_out_of_memory
from shardwise.fsdp import free_kept_copies, gathers, lending, may_borrow, meet_ranks_of
from shardwise.train import _random_state
from shardwise.train._batch import cloned
from shardwise.train._buffers import KeptBuffers
from shardwise.train._peers import Peers
from shardwise.train._rounds import Round

logger = logging.getLogger("shardwise")

Result = TypeVar("Result")

_RECOVERY = "the end of Trainer's failed step"


class DefaultBudget:
    """Lends the model what the steps so far have left free, but only for a forward and backward that can run again.

    Checkpoints hold the budget. It decides in which order gradients are summed, and a resumed run must sum alike.
    """

    def __init__(self, model: nn.Module, peers: Peers, *, is_wanted: bool) -> None:
        self._model, self._peers = model, peers
        self._device = peers.world.device
        # The same on all ranks. None until it is measured.
        self._nbytes: int | None = None if is_wanted else 0
        self._has_collectives = self._is_lent = False

    def state(self) -> list[Any]:
        return [self._peers.world.size, self._nbytes, self._has_collectives]

    def resume(self, state: Sequence[Any] | None) -> None:
        if state is not None and state[0] == self._peers.world.size and self._nbytes is None:
            _, self._nbytes, self._has_collectives = state

    def measure(self, steps_done: int) -> None:
        """After a step. The first one makes the optimizer's state, so only a later one has the true peak."""
        if self._nbytes is None and steps_done > 1:
            # A rank that runs out of memory could not call its peers back from a collective of the user's.
            is_safe = may_borrow(self._model) and gathers(self._model) and not self._has_collectives
            offer = free_at_peak(self._device) if is_safe else 0
            self._nbytes = self._peers.reduce("measuring the spare memory", offer, min)
            logger.info("Each rank has %.0f MiB of spare memory to spend.", self._nbytes / 2**20)

    def run(self, attempt: Callable[[Sequence[Round]], Result], rounds: Sequence[Round]) -> Result:
        """Run a step's forwards and backwards. If any rank runs out of memory, all do it again without the budget."""
        # A budget of 0 is final, so there is no need to watch for the user's collectives.
        if self._nbytes == 0:
            self.free()
            return attempt(rounds)
        before = collectives_on_users_groups()
        result = self._run_with_retry(attempt, rounds)
        self._has_collectives |= collectives_on_users_groups() != before
        return result

    def _run_with_retry(self, attempt: Callable[[Sequence[Round]], Result], rounds: Sequence[Round]) -> Result:
        # A failed backward would lose the gradients of an earlier one.
        if not self._nbytes or not may_borrow(self._model) or self._has_gradients():
            self.free()
            return attempt(rounds)
        buffers, random_state = KeptBuffers(self._model), _random_state.capture(self._device)
        on_host = raising_when_host_is_full() if self._device.type == "cpu" else contextlib.nullcontext()
        try:
            self._is_lent = True
            # Ranks spend the lowest of their budgets, so one that has seen a collective of the user's stops them all.
            nbytes = 0 if self._has_collectives else self._nbytes
            with lending(self._model, nbytes, accumulates=len(rounds) > 1), on_host:
                # `loss_fn` may edit its batch, and a second attempt needs the batch as it was.
                result = attempt([each._replace(batch=cloned(each.batch)) for each in rounds])
            # The optimizer's step cannot run twice, so it must have its memory. It outdates these copies anyway.
            free_kept_copies(self._model, frozen_too=False)
            return result
        except Exception as error:
            if not self._ran_out_of_memory(error):
                raise
        # Only out here has the traceback let go of the failed attempt's tensors.
        self._give_up()
        buffers.restore()
        _random_state.restore(random_state, self._device)
        return attempt(rounds)

    def free(self) -> None:
        """Before work that may need the memory. The next step gathers frozen weights again."""
        if self._is_lent:
            self._is_lent = False
            free_kept_copies(self._model)

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._model.parameters())

    def _ran_out_of_memory(self, error: Exception) -> bool:
        """On any rank. Each comes here, since a rank that fails makes the next meeting of its peers fail."""
        is_own = not isinstance(error, DivergenceError | RankFailedError)
        report = [is_out_of_memory(error), f"{type(error).__name__}({str(error)[:500]!r})" if is_own else None]
        try:
            try:
                reports = meet_ranks_of(self._model, _RECOVERY, report)
            except DivergenceError:
                # This rank had failed outside a pass, so that meeting was the one which told its peers.
                reports = meet_ranks_of(self._model, _RECOVERY, report)
        except ShardwiseError:
            return False  # The job has failed for good, and the first error says why.
        if any(is_out for is_out, _ in reports):
            return True
        causes = [f"rank {rank} raised {cause}" for rank, (_, cause) in enumerate(reports) if cause]
        if causes and isinstance(error, DivergenceError):
            raise RankFailedError(f"{causes[0]} in Trainer's forward and backward.") from None
        return False

    def _give_up(self) -> None:
        self._nbytes = 0
        self._model.zero_grad()
        self.free()
        gc.collect()  # A failed pass leaves cycles that hold its tensors.
        if self._peers.world.rank == 0:
            logger.warning("A step ran out of memory. It runs again, and from now on no spare memory is spent.")
