"""Find the fastest settings that fit a rank's memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardwise.diagnose.plan.estimate import Setup, memory
from shardwise.diagnose.plan.footprint import Footprint

USABLE = 0.85  # Of a rank's memory. The rest is for the estimate's error, fragmentation and the runtime itself.


def recommend(footprint: Callable[[str], Footprint], asked: Setup, budget: int | None) -> Setup | None:
    """Return the fastest strategy among those that fit with the fewest concessions, if any fits.

    `footprint` gives the model's sizes at a precision. With no budget, return the strategy that needs least memory.
    """
    if budget is None:
        return min(_strategies(asked), key=lambda setup: memory(footprint(asked.precision), setup).total)
    for concession in _concessions(asked):
        model = footprint(concession.precision)
        for setup in _strategies(concession):
            if memory(model, setup).total <= USABLE * budget:
                return setup
    return None


def _strategies(setup: Setup) -> list[Setup]:
    """Return the strategies worth choosing, fastest first."""
    if setup.shared or setup.world_size == 1:  # Gathering costs nothing there, so holding more gains nothing.
        return [replace(setup, strategy="full_shard")]
    # hybrid_shard sends more than shard_grad_op, but most of it stays on the fast links inside a host.
    hybrid = ["hybrid_shard"] if 1 < setup.shard_size < setup.world_size else []
    return [replace(setup, strategy=strategy) for strategy in ("no_shard", *hybrid, "shard_grad_op", "full_shard")]


def _concessions(setup: Setup) -> Iterator[Setup]:
    """Yield ever more frugal setups: first what keeps the numbers, then what changes them, then what is slow."""
    yield setup
    while setup.micro_batch_size > 1:
        yield (setup := replace(setup, micro_batch_size=setup.micro_batch_size // 2))
    yield (setup := replace(setup, checkpoint_activations=True))
    yield (setup := replace(setup, precision="bf16"))
    if not setup.shared:
        yield replace(setup, offload=True)
