"""The `looseknit` command: parse, call, print. torch is imported only once it is needed."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from looseknit.cli import dense, difacto, doctor, fed, fm, launch, options, report, resume, use
from looseknit.cli.logs import log_to_stderr
from looseknit.cluster.reports import report_error
from looseknit.errors import LooseknitError, UsageError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    log_to_stderr()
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
    try:
        command, bound, unparsed = _app().parse_args(
            launch.protect_script_arguments(arguments), exit_on_error=False, print_error=False
        )
    except CycloptsError as error:
        raise UsageError(options.explain(error)) from None
    command(*bound.args, **bound.kwargs, **dict.fromkeys(unparsed, arguments))


def _app() -> App:
    app = App(
        name="looseknit",
        help="Train one model on machines that are slow to reach, unreliable or private.",
        default_parameter=Parameter(negative=()),
    )
    training = App(name="train", help="Train a model for a task, and write a run folder.")
    training.command(dense.image)
    training.command(dense.text)
    training.command(dense.tracks)
    training.default(dense.own)
    training.command(fm.fm)
    app.command(training)
    app.command(resume.resume)
    app.command(use.evaluate)
    app.command(use.predict)
    app.command(use.export)
    app.command(report.report)
    app.command(launch.launch)
    app.command(doctor.doctor)
    federation = App(name="fed", help="Federated learning: clients train, and keep their data.")
    for command in (fed.simulate, fed.serve, fed.join, fed.token):
        federation.command(command)
    app.command(federation)
    app.command(difacto.difacto)
    return app
