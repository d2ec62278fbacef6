"""One machine's way to each hub of an invitation. It disturbs no job. Imports no torch."""

import asyncio
import statistics
import time
import uuid
from typing import Any

import nats.errors
from nats.aio.client import Client

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.hub import subjects
from looseknit.cluster.hub.dialing import dial, hang_up
from looseknit.cluster.hub.invitation import Invitation
from looseknit.doctor.findings import Findings, mbit_s

_PINGS, _PIECE = 9, 1 << 15
_LEAST_SECONDS, _MOST_PIECES, _LONGEST_WAIT = 1.0, 1024, 30
_NEW_KEY_SECONDS = 1.0


def examine_hubs(invitation: Invitation) -> Findings:
    findings: Findings = {"hubs": [], "problems": []}
    for address in invitation.addresses:
        try:
            findings["hubs"].append(asyncio.run(_examine(invitation, address)))
        except CoordinatorError as error:
            findings["problems"].append(str(error))
        except (OSError, nats.errors.Error):
            findings["problems"].append(f"The hub at {address} let us in, and then fell silent.")
    return findings


async def _examine(invitation: Invitation, address: str) -> dict[str, Any]:
    try:
        client = await dial(invitation, address)
    except CoordinatorError:  # a new key takes a moment to reach the server
        await asyncio.sleep(_NEW_KEY_SECONDS)
        client = await dial(invitation, address)
    try:
        own = f"{uuid.uuid4().hex[:12]}.{invitation.member}"
        echo = _Echo(client, subjects.packets(own, own))
        await echo.listen()
        trip, pieces = statistics.median([await echo.time(1, 1) for _ in range(_PINGS)]), 1
        while (seconds := await echo.time(pieces, _PIECE)) < max(_LEAST_SECONDS, 10 * trip):
            if pieces >= _MOST_PIECES:
                break
            pieces *= 2
    finally:
        await hang_up(client)
    mbit = mbit_s(pieces * _PIECE, seconds, trip)
    return {"address": address, "round_trip_ms": round(1000 * trip, 2), "mbit_s": round(mbit, 2)}


class _Echo:
    """Messages to itself go up and come down at once, so the slower way sets their rate."""

    def __init__(self, client: Client, subject: str) -> None:
        self._client, self._subject = client, subject

    async def listen(self) -> None:
        self._subscription = await self._client.subscribe(self._subject)

    async def time(self, count: int, size: int) -> float:
        began = time.perf_counter()
        async with asyncio.timeout(_LONGEST_WAIT):
            for _ in range(count):
                await self._client.publish(self._subject, bytes(size))
            for _ in range(count):
                await self._subscription.next_msg(_LONGEST_WAIT)
        return time.perf_counter() - began
