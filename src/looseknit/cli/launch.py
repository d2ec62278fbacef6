"""`looseknit launch`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from looseknit.cluster import launcher
from looseknit.errors import UsageError

log = logging.getLogger(__name__)


def launch(
    script: Path, /, *args: Annotated[str, Parameter(allow_leading_hyphen=True)], workers: int = 1
) -> None:
    """Run your own script on several workers, which `looseknit.distribute` then finds.

    Args:
        script: A Python file.
        args: Passed to the script as they are.
        workers: How many to start. Give it before the script.
    """
    if not script.is_file():
        raise UsageError(f"{script} is not a file. Name a Python script.")
    if workers == 1 and any(argument.startswith("--workers") for argument in args):
        log.warning("Starting one worker: a --workers after %s is the script's own.", script)
    launcher.launch([sys.executable, str(script), *args], workers)


def protect_script_arguments(arguments: list[str]) -> list[str]:
    """All that follows the script is the script's, even --help or --workers."""
    if arguments[:1] == ["launch"]:
        for index in range(1, len(arguments)):
            if arguments[index] == "--":
                break
            if not arguments[index].startswith("-") and arguments[index - 1] != "--workers":
                return [*arguments[:index], "--", *arguments[index:]]
    return arguments
