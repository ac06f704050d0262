"""Test distributed code on real ranks: `run` calls a function on each, `requires_gpus` skips without devices."""

from shardwise.testing._api import requires_gpus, run

__all__ = ["requires_gpus", "run"]
