"""Tell whether another rank's process still runs. Sockets and locks cannot: forked data workers keep them open."""

import os
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    """A process id means something only within its `space`: one boot of one kernel, and one pid namespace."""

    space: str
    pid: int
    started: str

    @classmethod
    def current(cls) -> "Process":
        try:
            space = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
            return cls(space, os.getpid(), _status(os.getpid())[19])
        except OSError:
            return cls("", os.getpid(), "")

    def has_ended(self) -> bool:
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            return False
        try:
            status = _status(self.pid)
        except OSError:
            # Hidden from /proc, or gone this instant: the next look decides.
            return False
        return status[0] in "ZX" or status[19] != self.started


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on. The name before them may contain anything."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
