"""A program that outlives its parent just long enough to kill the processes that it left.

It reads process groups to watch (`12`) and to forget (`-12`), until its input closes.
"""

import contextlib
import os
import signal
import subprocess
import sys

_ENDING_SECONDS = 5.0


class Guard:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def watch(self, group: int) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % group)

    def forget(self, group: int) -> None:
        self.watch(-group)

    def close(self) -> None:
        self._process.communicate(timeout=_ENDING_SECONDS)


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
