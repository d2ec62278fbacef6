"""The command, as a user runs it."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def looseknit(*arguments, code=0, **options):
    command = [sys.executable, "-m", "looseknit", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == code, result.stderr
    return result
