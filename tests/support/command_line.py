"""Run the `shardwise` command as a user does, or more cheaply inside this process."""

import contextlib
import io
import subprocess
import sys
from unittest import mock

from shardwise.cli import main

COMMAND = [sys.executable, "-m", "shardwise"]


def shardwise(*arguments, **options):
    """Run the command in a new process. That takes seconds, and more with ranks."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def shardwise_here(*arguments):
    """Run the command in this process. On the ranks of `testing.run` it joins their job, as under torchrun."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["shardwise", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())
