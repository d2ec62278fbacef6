"""`looseknit generate`."""

import os
import sys

from looseknit.cli.options.dense import SamplingOptions
from looseknit.errors import UsageError
from looseknit.runs.folder import RunFolder
from looseknit.tasks.lm.settings import Sampling
from looseknit.training.settings import MachineSettings


def generate(
    run: str, prompt: str, /, *, sampling: SamplingOptions = Sampling(), device: str = "auto"
) -> None:
    """Print the text with which a run's language model goes on from a prompt.

    Args:
        run: The folder that `train lm` wrote.
        prompt: The text to go on from. It may be empty, and is not printed.
        device: cpu, cuda or cuda:N. auto is cuda where there is one.
    """
    folder = RunFolder.at(run)
    if folder.read_config()["task"].get("name") != "lm":
        raise UsageError(f"{run} is not a language model. Name a folder that `train lm` wrote.")
    from looseknit.training.trained import Trained

    try:
        for piece in Trained(folder, MachineSettings(device=device)).generate(prompt, sampling):
            print(piece, end="", flush=True)
        print(flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
