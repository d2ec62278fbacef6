"""`looseknit doctor`."""

import json as json_module
import logging
import sys
from typing import Annotated, Any

from cyclopts import Parameter, validators

from looseknit.cli.options.shared import LaunchOptions
from looseknit.cli.workers import needs_launcher
from looseknit.cluster.addresses import coordinator_address
from looseknit.cluster.placement import find_placement
from looseknit.doctor.coordinator import (
    await_coordinator,
    loopback_advice,
    require_known_interfaces,
)
from looseknit.errors import LooseknitError, UsageError, WorkerLostError, option
from looseknit.launching.launcher import launch
from looseknit.launching.settings import LaunchSettings

log = logging.getLogger(__name__)

Seconds = Annotated[float, Parameter(validator=validators.Number(gte=1, lte=86_400))]


def doctor(
    *,
    json: bool = False,
    timeout: Seconds = 10.0,
    patience: Seconds = 120.0,
    launching: LaunchOptions = LaunchSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Check that workers reach each other, and measure the links. Start it as you would a job.

    Args:
        json: Print the findings as one JSON object.
        timeout: Seconds after which a silent link counts as down.
        patience: Seconds to wait for the other machines to start.
    """
    for name in launching.model_fields_set & {"join", "max_restarts", "min_workers"}:
        raise UsageError(f"{option(name)} has no effect on doctor, which starts a job of its own.")
    require_known_interfaces()
    if needs_launcher(launching):
        _launch(arguments, launching, patience)
        return
    placement = find_placement()
    if placement and not placement.hosts_store:
        await_coordinator(placement.store_address(), placement.port, patience)
    from looseknit.doctor.examination import examine

    logging.getLogger("looseknit.cluster").setLevel(logging.ERROR)  # the findings say it better
    findings = examine(timeout, patience)
    if not placement or placement.local_rank == 0:
        print(json_module.dumps(findings) if json else _in_words(findings), flush=True)
    if findings["problems"]:
        raise LooseknitError("\n".join(findings["problems"]))


def _launch(arguments: list[str], launching: LaunchSettings, patience: float) -> None:
    host, port = launching.address() if launching.coordinator else ("", 0)
    if host:
        await_coordinator(coordinator_address(host), port, patience)
    try:
        launch([sys.executable, "-m", "looseknit", *arguments], launching, False, patience)
    except WorkerLostError as error:
        raise WorkerLostError(f"{error}{loopback_advice(host) if host else ''}") from None


def _in_words(findings: dict[str, list[Any]]) -> str:
    worker = "worker {rank}: {host}, {address}, {gpus} GPUs; "
    worker += "looseknit {looseknit}, torch {torch}, Python {python}"
    link = "{from} to {to}: {mbit_s:,.0f} Mbit/s, {round_trip_ms:.2f} ms there and back"
    lines = [*map(worker.format_map, findings["workers"]), *map(link.format_map, findings["links"])]
    if len(findings["workers"]) == 1:
        lines.append("There is one worker. To check links, give --workers or --coordinator.")
    elif not findings["problems"]:
        lines.append("The workers reach each other, and their versions agree.")
    return "\n".join(lines)
