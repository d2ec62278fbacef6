"""The `looseknit` command: parse, call, print. A module is imported only once it is needed."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Sequence
from inspect import BoundArguments
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from looseknit.cli.logs import log_to_stderr
from looseknit.cluster.reports import report_error
from looseknit.errors import LooseknitError, UsageError

_COMMANDS = {
    "train": ("train:app", "Train a model for a task, and write a run folder."),
    "resume": ("resume:resume", "Go on with an unfinished run."),
    "evaluate": ("use:evaluate", "Score a run's model on labelled data."),
    "predict": ("use:predict", "Write a run's predictions."),
    "generate": ("generate:generate", "Write text with a run's language model."),
    "export": ("use:export", "Write a run's model in another format."),
    "report": ("report:report", "Write one HTML page on runs, finished or not."),
    "launch": ("launch:launch", "Run your own script on several workers."),
    "hub": ("hub:hub", "Run a hub, through which machines on different networks train."),
    "invite": ("hub:invite", "Print a member's invitation to a hub, or revoke it."),
    "status": ("status:status", "Show how a job's workers and links are doing."),
    "doctor": ("doctor:doctor", "Check that workers reach each other, and measure the links."),
    "fed": ("fed:app", "Federated learning: clients train, and keep their data."),
    "difacto": ("difacto:difacto", "Run one of DiFacto's command lines or config files."),
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    log_to_stderr()
    gc.set_threshold(*gc.get_threshold()[:2], 100)  # full collections slow imports by a tenth
    atexit.register(gc.freeze)  # or Python spends a tenth of a second collecting as it exits
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we explain a lost store ourselves
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except LooseknitError as error:
        if not report_error(error):
            print(f"looseknit: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(arguments: list[str]) -> None:
    command, bound, unparsed = _parse(arguments)
    command(*bound.args, **bound.kwargs, **dict.fromkeys(unparsed, arguments))


def create_app(arguments: list[str]) -> App:
    """It loads only what those arguments need."""
    app = App(
        name="looseknit",
        help="Train one model on machines that are slow to reach, unreliable or private.",
        default_parameter=Parameter(negative=()),
    )
    for name, (place, summary) in _COMMANDS.items():
        chosen = arguments[:1] == [name]  # then its own, longer help is at hand
        if chosen and arguments[:2] == ["train", "fm"]:
            place = "fm:train"  # a small job would spend a tenth of its time on the other tasks
        app.command(f"{__name__}.{place}", name=name, help=None if chosen else summary)
    if set(app.help_flags) & set(arguments):
        from looseknit.cli.help import TrueDefaults

        words = app.parse_commands(arguments)[0]
        app.help_formatter = TrueDefaults(tuple(w for w in words if w not in app.help_flags))
    return app


def _parse(arguments: list[str]) -> tuple[Callable[..., None], BoundArguments, dict[str, Any]]:
    if arguments[:1] == ["launch"]:
        from looseknit.cli.launch import protect_script_arguments

        arguments = protect_script_arguments(arguments)
    try:
        return create_app(arguments).parse_args(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        from looseknit.cli.options.shared import explain

        raise UsageError(explain(error)) from None
