"""Questions about a model or a machine: is it right (verify, check), will it fit (plan), how fast is it (bench)."""

from shardwise.diagnose._verify import Difference, Verification, verify

__all__ = ["Difference", "Verification", "verify"]
