"""`looseknit doctor`."""

import json as json_module
import logging
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter, validators

from looseknit.cli.options.shared import LaunchOptions
from looseknit.cli.workers import needs_launcher, own_placement, worker_command
from looseknit.cluster.addresses import coordinator_address
from looseknit.cluster.placement import find_placement
from looseknit.doctor.coordinator import (
    await_coordinator,
    loopback_advice,
    require_known_interfaces,
)
from looseknit.doctor.findings import Findings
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

    With --invite and no --hosts, it checks only this machine's way to the hub.

    Args:
        json: Print the findings as one JSON object.
        timeout: Seconds after which a silent link counts as down.
        patience: Seconds to wait for the other machines to start.
    """
    for name in launching.model_fields_set & {"join", "max_restarts", "min_workers"}:
        raise UsageError(f"{option(name)} has no effect on doctor, which starts a job of its own.")
    require_known_interfaces()
    launching.check()
    invitation, is_one = launching.invitation(), launching.hosts == (launching.workers or 1) == 1
    if invitation and is_one and not own_placement(launching):
        from looseknit.doctor.hub import examine_hubs

        return _conclude(examine_hubs(invitation), _hubs_in_words, json)
    if needs_launcher(launching):
        _launch(arguments, launching, patience)
        return
    placement = find_placement()
    if placement and not placement.hosts_store and not invitation:
        await_coordinator(placement.store_address(), placement.port, patience)
    from looseknit.doctor.examination import examine

    logging.getLogger("looseknit.cluster").setLevel(logging.ERROR)  # the findings say it better
    findings = examine(timeout, patience)
    _conclude(findings, _in_words, json, prints=not placement or placement.local_rank == 0)


def _conclude(
    findings: Findings, in_words: Callable[[Findings], str], json: bool, prints: bool = True
) -> None:
    if prints and (text := json_module.dumps(findings) if json else in_words(findings)):
        print(text, flush=True)
    if findings["problems"]:
        raise LooseknitError("\n".join(findings["problems"]))


def _launch(arguments: list[str], launching: LaunchSettings, patience: float) -> None:
    host, port = launching.address() if launching.coordinator else ("", 0)
    if host:
        await_coordinator(coordinator_address(host), port, patience)
    try:
        launch(worker_command(arguments), launching, False, patience)
    except WorkerLostError as error:
        raise WorkerLostError(f"{error}{loopback_advice(host) if host else ''}") from None


def _hubs_in_words(findings: Findings) -> str:
    hub = "The hub at {address} has the right certificate, and accepts this key: "
    hub += "{mbit_s:,.1f} Mbit/s, {round_trip_ms:.2f} ms there and back"
    return "\n".join(map(hub.format_map, findings["hubs"]))


def _in_words(findings: Findings) -> str:
    worker = "worker {rank}: {host}, {address}, {gpus} GPUs; "
    worker += "looseknit {looseknit}, torch {torch}, Python {python}"
    link = "{from} to {to}: {mbit_s:,.0f} Mbit/s, {round_trip_ms:.2f} ms there and back"
    lines = [*map(worker.format_map, findings["workers"]), *map(link.format_map, findings["links"])]
    if len(findings["workers"]) == 1:
        lines.append("There is one worker. To check links, give --workers or --coordinator.")
    elif not findings["problems"]:
        lines.append("The workers reach each other, and their versions agree.")
        if findings["workers"][0]["nccl"]:
            lines.append("NCCL works between their GPUs.")
    return "\n".join(lines)
