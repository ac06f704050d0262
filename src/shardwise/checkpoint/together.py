"""Make what fails on one rank fail on all."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from shardwise.coordinator import meet
from shardwise.errors import (
    CheckpointError,
    DivergenceError,
    RankFailedError,
    UsageError,
    WaitTimeoutError,
)

Meet = Callable[[str, Any], list[Any]]

_KEPT_CLASSES = (CheckpointError, UsageError, ValueError, TypeError, ImportError)


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def meet_alone(what: str, value: Any) -> list[Any]:
    """A meeting for work that involves no other rank."""
    return [value]


def digest(value: Any) -> str:
    """A short stand-in for a JSON-able value, so that ranks that agree exchange little."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@contextmanager
def together(what: str, meet: Meet = meet) -> Iterator[None]:
    """Run the body on every rank, then meet. If it raised anywhere, raise everywhere."""
    try:
        yield
    except (DivergenceError, RankFailedError, WaitTimeoutError):
        raise  # A meeting raised these, so every rank that can still hear has them.
    except OSError as cause:
        error = CheckpointError(f"{what} failed: {cause}")
        meet(what, _report(error))
        raise error from cause
    except Exception as error:
        meet(what, _report(error))
        raise
    for rank, report in enumerate(meet(what, None)):
        if report is not None:
            name, message = report
            kept = next((cls for cls in _KEPT_CLASSES if cls.__name__ == name), None)
            if kept is None:
                raise RankFailedError(f"{what} failed on rank {rank}: {name}: {message}")
            raise kept(f"on rank {rank}: {message}")


def _report(error: Exception) -> list[str]:
    cls = next((cls for cls in _KEPT_CLASSES if isinstance(error, cls)), type(error))
    return [cls.__name__, str(error)[:2000]]
