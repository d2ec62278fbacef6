"""`looseknit fed`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from looseknit.cli.options.dense import ReadingOptions
from looseknit.cli.options.fed import (
    DeviceOptions,
    ListenOptions,
    PoolOptions,
    PrivacyOptions,
    RoundOptions,
    SampleOptions,
    ScoreOptions,
    SiteOptions,
    SplitOptions,
    StepOptions,
    TaskOptions,
    WaitOptions,
)
from looseknit.cli.options.shared import RunOptions
from looseknit.cli.workers import show_result
from looseknit.errors import UsageError
from looseknit.federated import settings as fed
from looseknit.federated.options import values_of
from looseknit.files.paths import locate
from looseknit.files.texts import read_lines
from looseknit.runs.folder import RunFolder
from looseknit.tasks.settings import ReadingSettings, TaskSettings
from looseknit.training.settings import StepSettings

log = logging.getLogger(__name__)

Paths = Annotated[list[str] | None, Parameter(consume_multiple=True)]

_TOKEN_VARIABLE = "LOOSEKNIT_TOKEN"


app = App(name="fed", help="Federated learning: clients train, and keep their data.")


@app.command
def simulate(
    task: str,
    /,
    *data: str,
    run: RunOptions,
    val: Paths = None,
    server_data: Paths = None,
    split: SplitOptions = fed.SplitSettings(),
    rounds: RoundOptions = fed.RoundSettings(),
    of_task: TaskOptions = TaskSettings(),
    step: StepOptions = StepSettings(),
    privacy: PrivacyOptions = fed.PrivacySettings(),
    sample: SampleOptions = fed.SampleSettings(),
    pool: PoolOptions = fed.PoolSettings(),
    device: DeviceOptions = fed.DeviceSettings(),
) -> None:
    """Train a federation on this machine. The same command on an unfinished run resumes it.

    Args:
        task: image, text, lm, table, tracks, or file.py:object.
        data: The clients' data: a file or folder each, or data to split.
        val: Data to score after each round.
        server_data: The server's own data, which it trains on after each round.
    """
    if not data:
        raise UsageError("Name the clients' data after the task.")
    from looseknit import federated

    options = values_of(split, rounds, of_task, step, privacy, sample, pool, device)
    options |= dict(
        val=val,
        server_data=server_data,
        config=run.config,
        overwrite=run.overwrite,
        out=run.folder(),
    )
    federated.simulate(task, data, **options)
    show_result(run.folder(), run.json)


@app.command
def serve(
    task: str,
    /,
    *data: str,
    run: RunOptions,
    val: Paths = None,
    listen: ListenOptions = fed.ListenSettings(),
    waits: WaitOptions = fed.WaitSettings(),
    rounds: RoundOptions = fed.RoundSettings(),
    of_task: TaskOptions = TaskSettings(),
    step: StepOptions = StepSettings(),
    privacy: PrivacyOptions = fed.PrivacySettings(),
    sample: SampleOptions = fed.SampleSettings(),
    scores: ScoreOptions = fed.ScoreSettings(),
    device: DeviceOptions = fed.DeviceSettings(),
) -> None:
    """Run a federation's server. The same command on an unfinished run resumes it.

    On a finished run it hands the model to the sites that missed the end.
    The run folder also holds the clients' tokens, which --overwrite leaves.

    Args:
        task: image, text, lm, table, tracks, or file.py:object.
        data: The server's own data, if it has any, which it trains on after each round.
        val: Data to score after each round.
    """
    from looseknit import federated

    options = values_of(listen, waits, rounds, of_task, step, privacy, sample, scores, device)
    options |= dict(val=val, config=run.config, overwrite=run.overwrite, out=run.folder())
    federated.serve(task, data, **options)
    show_result(run.folder(), run.json)


@app.command
def join(
    url: str,
    /,
    *data: str,
    token: str | None = None,
    token_file: str | None = None,
    val: Paths = None,
    task: str | None = None,
    out: str | None = None,
    overwrite: bool = False,
    site: SiteOptions = fed.SiteSettings(),
    columns: ReadingOptions = ReadingSettings(),
) -> None:
    """Train as a client of a federation, until its run ends.

    Args:
        url: The server's address, such as https://hub.example.org:8470.
        data: This site's data, which never leaves it.
        token: What `fed token` printed. Others on this machine can see it: prefer LOOSEKNIT_TOKEN.
        token_file: A file that holds the token.
        val: This site's data to score each global model on. The scores stay here.
        task: This site's copy of a user's own task, as file.py:object.
        out: The folder for the final model, the scores, and the record of all that was sent.
            Default: site-NAME.
        overwrite: Replace another run that is in --out.
    """
    if token and token_file:
        raise UsageError("Give one of --token and --token-file.")
    token = "".join(read_lines(locate(token_file))) if token_file else token
    if not (token := (token or os.environ.get(_TOKEN_VARIABLE, "")).strip()):
        raise UsageError(f"Give this site's token, in {_TOKEN_VARIABLE} or --token-file.")
    if not data:
        raise UsageError("Name this site's data after the URL.")
    from looseknit import federated

    options = values_of(site, columns)
    options |= dict(val=val, task=task, out=out, overwrite=overwrite)
    show_result(RunFolder.at(federated.join(url, data, token=token, **options)), json=False)


@app.command
def token(run: str, name: str, /, *, revoke: bool = False, observer: bool = False) -> None:
    """Print a new token for a client, in place of any that it had. The server may be running.

    Args:
        run: The server's --out folder.
        name: The client's name, of letters, digits, hyphens and underscores.
        revoke: Withdraw its token, at once.
        observer: The token only reads the status.
    """
    from looseknit import federated

    if revoke and observer:
        raise UsageError("--observer has no effect with --revoke.")
    if revoke:
        federated.revoke_token(run, name)
        log.info("%s is shut out.", name)
    else:
        print(federated.create_token(run, name, observer=observer))


def resume(folder: RunFolder, config: dict[str, Any], changed: dict[str, Any], json: bool) -> None:
    """Paths are as they were given, so it goes back to where that was."""
    from looseknit import federated

    command, machine = config["command"], config["machine"]
    if command["fed"] == "join":
        raise UsageError(f"{folder.path} is a client's. To go on, run `looseknit fed join` again.")
    folder = RunFolder(folder.path.absolute(), folder.tensorboard)
    if Path(machine["directory"]).is_dir():
        os.chdir(machine["directory"])
    options = machine["options"] | changed | command["options"]
    options |= {"out": folder, "val": command["val"]}
    if command["fed"] == "serve":
        federated.serve(command["task"], command["server_data"], **options)
    else:
        options["server_data"] = command["server_data"]
        federated.simulate(command["task"], command["data"], **options)
    show_result(folder, json)
