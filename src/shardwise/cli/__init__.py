"""The `shardwise` command: flags, launch, progress and printing."""

import sys


def main() -> None:
    """Run the command line in `sys.argv`."""
    from shardwise.cli.app import build_app
    from shardwise.cli.failure import reporting_failure

    with reporting_failure():
        build_app(sys.argv[1:])(prog_name="shardwise")
