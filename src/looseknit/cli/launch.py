"""`looseknit launch`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from looseknit.cli.options.shared import LaunchOptions
from looseknit.cluster.hub.invitation import SCHEME
from looseknit.errors import UsageError
from looseknit.launching import launcher
from looseknit.launching.settings import LaunchSettings

log = logging.getLogger(__name__)

_TAKE_A_VALUE = {
    f"--{name.replace('_', '-')}"
    for name, field in LaunchSettings.model_fields.items()
    if field.annotation is not bool
}


def launch(
    script: Path,
    /,
    *args: Annotated[str, Parameter(allow_leading_hyphen=True)],
    launching: LaunchOptions = LaunchSettings(),
) -> None:
    """Run your own script on several workers, which `looseknit.distribute` then finds.

    Args:
        script: A Python file.
        args: Passed to the script as they are, so give looseknit's options before it.
    """
    if not script.is_file():
        raise UsageError(f"{script} is not a file. Name a Python script.")
    if launching.workers is None and any(argument.startswith("--workers") for argument in args):
        log.warning("Starting one worker: a --workers after %s is the script's own.", script)
    if any(SCHEME in argument for argument in args):
        raise UsageError(
            f"An invitation after {script} would be on every worker's command line. Give --invite "
            "before the script."
        )
    launcher.launch([sys.executable, str(script), *args], launching)


def protect_script_arguments(arguments: list[str]) -> list[str]:
    """All that follows the script is the script's, even --help or --workers."""
    for index in range(1, len(arguments)):
        if arguments[index] == "--":
            break
        if not arguments[index].startswith("-") and arguments[index - 1] not in _TAKE_A_VALUE:
            return [*arguments[:index], "--", *arguments[index:]]
    return arguments
