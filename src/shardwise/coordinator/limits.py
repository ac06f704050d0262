"""How long a rank waits for the others."""

import math
import os

DEFAULT_SECONDS = 600.0

_chosen: float | None = None


def time_limit() -> float:
    """Seconds: what `init` was given, or else `SHARDWISE_TIMEOUT`, or else ten minutes."""
    if _chosen is not None:
        return _chosen
    text = os.environ.get("SHARDWISE_TIMEOUT")
    return checked_seconds(text, "SHARDWISE_TIMEOUT") if text else DEFAULT_SECONDS


def choose_time_limit(seconds: float | None) -> None:
    global _chosen
    _chosen = seconds


def checked_seconds(value: str | float, name: str) -> float:
    problem = ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        raise problem from None
    if not 0 < seconds < math.inf:
        raise problem
    return seconds
