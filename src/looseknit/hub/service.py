"""A running hub: it keeps its server's list of members current, and its store in being."""

import asyncio
import contextlib
import json
import logging
import signal
import time
from pathlib import Path

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.hub import subjects
from looseknit.cluster.hub.connection import HubConnection
from looseknit.cluster.hub.dialing import WrongHubError, dial, hang_up
from looseknit.errors import UsageError
from looseknit.hub.folder import OWN_NAME, HubFolder, HubKeys, invitation_for
from looseknit.hub.members import Members
from looseknit.hub.place import HubPlace, choose_place, route_address
from looseknit.hub.server import NatsServer, Program, require_free

log = logging.getLogger(__name__)

_LOOKING_SECONDS, _TELLING_SECONDS, _STARTING_SECONDS = 0.2, 2.0, 120.0
_NEWS_SECONDS = 60.0  # for which a revocation is repeated, for workers that were away
_STORE_BYTES = 1 << 28


def serve(
    folder: HubFolder, listen: str, address: str | None, cluster: str | None, server: Path | None
) -> None:
    """Until SIGINT or SIGTERM."""
    place, program = choose_place(listen, address, cluster, folder.place()), Program(server)
    with folder.locked():
        for port in [listen, *[route_address(listen)] * bool(place.cluster)]:
            require_free(port)
        keys = folder.keys()
        asyncio.run(_require_same_keys(keys or HubKeys(bytes(32), bytes(32)), place))
        keys = keys or folder.create_keys()
        folder.remember(place)
        nats_server = NatsServer(program, folder.server, keys, place)
        with nats_server.running(folder.members.seeds()):
            asyncio.run(_Service(folder.members, nats_server, keys, place).run())
    log.info("The hub has stopped.")


async def _require_same_keys(keys: HubKeys, place: HubPlace) -> None:
    async def check(other: str) -> None:
        try:
            await hang_up(await dial(invitation_for(OWN_NAME, keys.own, keys, (other,)), other))
        except WrongHubError:
            raise UsageError(
                f"The hub at {other} has other keys than this folder. Start a cluster's hubs on "
                "copies of one folder."
            ) from None
        except CoordinatorError:
            pass

    await asyncio.gather(*map(check, place.others))


class _Service:
    def __init__(
        self, members: Members, server: NatsServer, keys: HubKeys, place: HubPlace
    ) -> None:
        self._members, self._server, self._place = members, server, place
        self._connection = HubConnection(
            invitation_for(OWN_NAME, keys.own, keys, (place.from_here,))
        )

    async def run(self) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        tasks = [asyncio.create_task(work) for work in (stop.wait(), self._watch(), self._serve())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await self._connection.close()
        done.pop().result()

    async def _watch(self) -> None:
        while True:
            self._server.require_alive()
            await asyncio.sleep(_LOOKING_SECONDS)

    async def _serve(self) -> None:
        await self._connection.subscribe(subjects.MEMBERS, self._hear_other_hub)
        await self._connection.open(_STARTING_SECONDS)  # until then, a SIGHUP would end the server
        await asyncio.gather(self._create_store(), self._follow_members())

    async def _create_store(self) -> None:
        stream = {"name": subjects.STREAM, "subjects": [f"{subjects.STORE}.>"], "storage": "file"}
        limits = {"max_msgs_per_subject": 1, "max_bytes": _STORE_BYTES, "allow_direct": False}
        request = json.dumps(stream | limits | {"num_replicas": len(self._place.addresses)})
        if self._place.cluster:
            log.info("Waiting for the other hubs: %s.", ", ".join(self._place.others))
        while True:
            with contextlib.suppress(CoordinatorError):
                if "error" not in await self._ask("INFO"):
                    break
                error = (await self._ask("CREATE", request)).get("error")
                if error and not self._place.cluster:
                    raise UsageError(f"The hub's store cannot be made: {error}.")
            await asyncio.sleep(_LOOKING_SECONDS)
        log.info("The hub is ready at %s.", self._place.address)

    async def _ask(self, verb: str, request: str = "") -> dict[str, object]:
        subject = f"$JS.API.STREAM.{verb}.{subjects.STREAM}"
        return dict(json.loads(await self._connection.request(subject, request.encode(), None)))

    async def _follow_members(self) -> None:
        told_at = 0.0
        while True:
            has_changed = self._server.admit(self._members.seeds())
            if has_changed or time.monotonic() - told_at > _TELLING_SECONDS:
                told_at = time.monotonic()
                if self._place.cluster:
                    files = json.dumps(self._members.files()).encode()
                    self._connection.publish(subjects.MEMBERS, [files])
                for member in self._members.revoked_within(_NEWS_SECONDS):
                    self._connection.publish(subjects.REVOKED, [member.encode()])
            await asyncio.sleep(_LOOKING_SECONDS)

    def _hear_other_hub(self, subject: str, message: memoryview | None) -> None:
        if message is not None:
            self._members.merge(json.loads(bytes(message)))
