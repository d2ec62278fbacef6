"""`looseknit resume`."""

import logging
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from pydantic import ValidationError

from looseknit.cli import fed
from looseknit.cli.dense import DenseTraining
from looseknit.cli.fm import run_fm
from looseknit.cli.options.dense import MachineOptions
from looseknit.cli.options.fm import ResourceOptions
from looseknit.cli.options.shared import FaultOptions, LaunchOptions, OutputOptions, Outputs, refuse
from looseknit.cli.workers import own_placement, run_training, show_result
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.cluster.reports import briefing
from looseknit.errors import UsageError
from looseknit.federated.options import values_of
from looseknit.fm.command import is_fm, read_run
from looseknit.fm.settings import ResourceSettings
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.settings import BUILT_IN, TaskSettings
from looseknit.training.config_file import over
from looseknit.training.settings import LoopSettings, MachineSettings, StrategySettings

log = logging.getLogger(__name__)


def resume(
    run: str,
    /,
    *,
    outputs: OutputOptions = Outputs(),
    launching: LaunchOptions = LaunchSettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    resources: ResourceOptions = ResourceSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Go on with an unfinished run from its last checkpoint, with any number of workers.

    Args:
        run: The folder that training wrote. Options that are left out are as they were then.
    """
    json, logged = outputs.json, RunFolder.at(run).latest().events.exists()
    folder = RunFolder.at(run, tensorboard=outputs.tensorboard or logged)
    config = folder.latest().read_config()
    if not config["command"]:
        raise UsageError(f"{run} is from your own loop. To resume it, run that script again.")
    refuse(run, is_fm(config), machine if is_fm(config) else resources)
    if not briefing() and folder.latest() == folder and folder.has_whole_model():
        log.info("This run has finished.")
        show_result(folder, json)
        return
    if config["command"].get("task", "image") not in (*BUILT_IN, "fm"):  # a folder runs no code
        raise UsageError(f"{run} is of your own task. To resume it, run the same command again.")
    if "fed" in config["command"]:
        fed.resume(folder, config, values_of(launching, faults, machine), json)
        return
    before = config.get("machine", {})
    try:
        faults, machine, resources = (
            over(before, faults),
            over(before, machine),
            over(before, resources),
        )
        if "hosts" in before and launching.invitation() and not launching.join:
            launching = over({"hosts": before["hosts"]}, launching)  # or each would go on alone
        if launching.workers is None and not own_placement(launching):
            as_before = {
                "workers": before.get("workers"),
                "replica_size": before.get("replica_size", 1),
            }
            launching = over(as_before, launching)
        for kind in () if is_fm(config) else (TaskSettings(), LoopSettings(), StrategySettings()):
            over(config["command"], kind)
    except ValidationError as error:
        raise UsageError(f"{folder.config} is damaged at {error.errors()[0]['loc']}.") from None
    directory = Path(before.get("directory", ""))
    if is_fm(config):
        command = read_run(folder.latest())[0]
        run_fm(folder, command, resources, faults, launching, arguments, json, directory=directory)
    else:
        training = DenseTraining(launching, faults, machine, directory)
        run_training(training.work, Session(folder, config["command"]), launching, arguments, json)
