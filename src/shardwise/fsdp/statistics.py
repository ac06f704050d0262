"""What each unit holds and has moved."""

import dataclasses
from collections import Counter

from torch import nn

from shardwise.engine.unit import Unit, unit_of


@dataclasses.dataclass(frozen=True)
class UnitStats:
    """One unit on this rank. The counters run from when the unit was made."""

    transport: str
    """What moves its bytes. Until the first pass has settled that, what was asked for."""
    parameters: int = 0
    """Elements in the whole unit."""
    shard_bytes: int = 0
    """Weights that this rank holds at rest."""
    gradient_bytes: int = 0
    """Gradient memory that it holds now."""
    gathered_bytes: int = 0
    """Private memory that it holds now for whole weights. Shared memory needs none."""
    gathers: int = 0
    reduces: int = 0
    gather_bytes: int = 0
    """Weights that it has received."""
    reduce_bytes: int = 0
    """Gradients that it has put into reduces."""
    network_bytes: int = 0
    """What it has sent by other means than shared memory."""
    wait_seconds: float = 0.0
    """Time for which the computation was held up by its transfers, as the host sees it."""


def stats(model: nn.Module) -> dict[str, UnitStats]:
    """By the unit's name in `model`; the class name for `model` itself. It does not communicate."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    names: dict[Unit, str] = {}
    for name, module in model.named_modules():
        if (unit := unit_of(module)) is not None:
            names.setdefault(unit, name or unit.name)
    return {name: _of(unit) for unit, name in names.items()}


def _of(unit: Unit) -> UnitStats:
    totals: Counter[str] = Counter()
    for bundle in unit.own:
        totals.update(dataclasses.asdict(bundle.tally))
        totals.update(bundle.holdings())
    routes = [bundle.route.name for each in (unit, *unit.inner) for bundle in each.own if bundle.route is not None]
    return UnitStats(routes[0] if routes else unit.options.wiring.transport, **totals)
