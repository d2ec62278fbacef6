"""One process's connection to the hub, or to any of a cluster's. It is made anew when it fails."""

import asyncio
import contextlib
import random
from collections import deque
from collections.abc import Callable, Sequence

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.hub.dialing import KeyRefusedError, WrongHubError, dial, hang_up
from looseknit.cluster.hub.framing import framed, unframed
from looseknit.cluster.hub.invitation import Invitation
from looseknit.errors import UsageError

Handler = Callable[[str, memoryview | None], None]
"""Of a subject and a message, which is None if it was not framed as ours are."""

_LOOKING_SECONDS = 0.25
_IDLE_SECONDS, _PING_SECONDS = 1.0, 3  # a NAT that has forgotten a connection says nothing
_STAGGER_SECONDS = 0.5
_REFUSING_SECONDS = 2.0  # a new key takes a moment to reach every hub
_REQUEST_SECONDS = 5.0
_FAILURES = (OSError, nats.errors.Error)


class HubConnection:
    """Its methods run on one event loop. What is published while it is down is lost."""

    def __init__(self, invitation: Invitation) -> None:
        self.invitation, self.refusal = invitation, ""
        self.on_change: Callable[[], None] = lambda: None
        self._client: Client | None = None
        self._addresses = random.Random().sample(invitation.addresses, len(invitation.addresses))
        self._handlers: dict[str, Handler] = {}
        self._outbox: deque[tuple[str, bytes]] = deque()
        self._has_mail = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_up(self) -> bool:
        return bool(self._client and self._client.is_connected)

    async def open(self, seconds: float) -> None:
        await self._connect(asyncio.get_running_loop().time() + seconds)
        self._tasks |= {asyncio.create_task(self._watch()), asyncio.create_task(self._send())}

    async def subscribe(self, subject: str, handler: Handler) -> None:
        self._handlers[subject] = handler
        if self._client:
            with contextlib.suppress(*_FAILURES):
                await _subscribe(self._client, subject, handler)

    def publish(self, subject: str, pieces: Sequence[bytes | memoryview] = ()) -> None:
        if self.is_up:
            self._outbox.append((subject, framed(subject, pieces)))
            self._has_mail.set()

    async def request(self, subject: str, data: bytes, headers: dict[str, str] | None) -> bytes:
        with contextlib.suppress(*_FAILURES):
            if self._client:
                reply = await self._client.request(subject, data, _REQUEST_SECONDS, headers=headers)
                return reply.data
        raise CoordinatorError(self.refusal or "The hub cannot be reached.")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if client := self._client:
            with contextlib.suppress(*_FAILURES):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._empty_outbox()
                    await client.flush()
            self._client = None
            await hang_up(client)

    async def _send(self) -> None:
        while await self._has_mail.wait():
            self._has_mail.clear()
            with contextlib.suppress(*_FAILURES):
                await self._empty_outbox()

    async def _empty_outbox(self) -> None:
        while self._outbox and self._client:
            await self._client.publish(*self._outbox.popleft())

    async def _watch(self) -> None:
        while client := self._client:
            await _until_dead(client)
            self._client = None
            self._outbox.clear()
            self._tasks.add(hanging_up := asyncio.create_task(hang_up(client)))
            hanging_up.add_done_callback(self._tasks.discard)
            self._addresses = [*self._addresses[1:], self._addresses[0]]
            self.on_change()
            try:
                await self._connect(deadline=None)
            except UsageError as error:
                self.refusal = str(error)
            self.on_change()

    async def _connect(self, deadline: float | None) -> None:
        """Without a deadline only a refused key ends it: a hotel's login page is no cause to."""
        now, refused_at = asyncio.get_running_loop().time, None
        while errors := await self._dial_any():
            refusals = [error for error in errors if isinstance(error, KeyRefusedError)]
            refused_at = (refused_at or now()) if refusals else None
            if refused_at and now() - refused_at > _REFUSING_SECONDS:
                raise UsageError(str(refusals[0]))
            if deadline and all(isinstance(error, WrongHubError) for error in errors):
                raise UsageError("\n".join(map(str, errors)))
            if deadline and now() > deadline and not refusals:
                raise CoordinatorError("\n".join(map(str, errors)))
            await asyncio.sleep(_LOOKING_SECONDS)

    async def _dial_any(self) -> list[BaseException]:
        """A dead hub may be silent, so the next is tried beside it. Returns why none would do."""

        async def attempt(index: int, address: str) -> None:
            await asyncio.sleep(index * _STAGGER_SECONDS)
            client = await dial(self.invitation, address)
            for other in set(attempts) - {asyncio.current_task()}:
                other.cancel()
            self._client = client
            self._addresses.sort(key=lambda each: each != address)
            for subject, handler in list(self._handlers.items()):
                with contextlib.suppress(*_FAILURES):
                    await _subscribe(client, subject, handler)

        attempts = [asyncio.create_task(attempt(*each)) for each in enumerate(self._addresses)]
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
        return [] if self._client else list(filter(None, outcomes))


async def _until_dead(client: Client) -> None:
    idle = 0.0
    while client.is_connected:
        heard = client.stats["in_msgs"]
        await asyncio.sleep(_LOOKING_SECONDS)
        idle = idle + _LOOKING_SECONDS if heard == client.stats["in_msgs"] else 0
        if idle >= _IDLE_SECONDS:
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await client.flush(_PING_SECONDS)
            except _FAILURES:
                if heard == client.stats["in_msgs"]:
                    return
            idle = 0


async def _subscribe(client: Client, subject: str, handler: Handler) -> None:
    async def receive(message: Msg) -> None:
        handler(message.subject, unframed(message.subject, message.data))

    await client.subscribe(subject, cb=receive)
