"""A program that outlives its launcher just long enough to kill the workers that it left.

It reads process groups to watch (`12`) and to forget (`-12`), until its input closes.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        groups = groups | {group} if group > 0 else groups - {-group}
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
