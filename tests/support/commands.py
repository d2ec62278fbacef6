"""The command, as a user runs it."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def looseknit(*arguments, code=0, **options):
    command = [sys.executable, "-m", "looseknit", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == code, result.stderr
    return result


@contextlib.contextmanager
def in_background(*arguments, **options):
    command = [sys.executable, "-m", "looseknit", *map(str, arguments)]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # the shell may ignore it
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
