"""Reaching one hub, or saying why that failed."""

import asyncio
import contextlib
import logging
import socket
import ssl

import nats.errors
import nkeys
from nats.aio.client import Client

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.hub import subjects
from looseknit.cluster.hub.invitation import Invitation

CERTIFIED_NAME = "hub.looseknit.invalid"
"""In every hub's certificate, so that it may be reached under any address."""

_PHASE_SECONDS, _DIALING_SECONDS, _HANGING_UP_SECONDS = 3, 10.0, 1.0
_RETRIES = 4
_NEVER = 10**6  # seconds between the client's own pings, which notice nothing for minutes

# The way in which nats-py starts TLS makes asyncio say this whenever a connection ends.
logging.getLogger("asyncio").addFilter(lambda record: "from eof_received()" not in str(record.msg))


class KeyRefusedError(CoordinatorError):
    pass


class WrongHubError(CoordinatorError):
    """What answers has another certificate than the invitation's hub."""


def key_pair(seed: bytes) -> nkeys.KeyPair:
    return nkeys.from_seed(nkeys.encode_seed(seed, nkeys.PREFIX_BYTE_USER))


async def dial(invitation: Invitation, address: str) -> Client:
    try:
        async with asyncio.timeout(_DIALING_SECONDS):
            # A hub that refuses a key hangs up, at times before the client has read why.
            for _ in range(_RETRIES):
                with contextlib.suppress(ConnectionResetError):
                    return await _connect(invitation, address)
            return await _connect(invitation, address)
    except (OSError, ValueError, nats.errors.Error) as error:
        raise _explained(error, address) from None


async def _connect(invitation: Invitation, address: str) -> Client:
    """It never reconnects by itself: a fresh client does that better."""
    client, context = Client(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=invitation.authority)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    is_dialing = True

    async def on_error(error: Exception) -> None:
        if is_dialing:  # or the client would try again, and not say why it gave up
            raise error

    try:
        await client.connect(
            f"tls://{address}",
            error_cb=on_error,
            allow_reconnect=False,
            connect_timeout=_PHASE_SECONDS,
            ping_interval=_NEVER,
            pending_size=0,  # with a limit, a publish may wait for good on a dead connection
            tls=context,
            tls_hostname=CERTIFIED_NAME,
            nkeys_seed_str=key_pair(invitation.seed).seed.decode(),
            inbox_prefix=subjects.inbox(invitation.member),
        )
    except BaseException:
        await hang_up(client)
        raise
    is_dialing = False
    return client


async def hang_up(client: Client) -> None:
    with contextlib.suppress(OSError, nats.errors.Error):
        async with asyncio.timeout(_HANGING_UP_SECONDS):
            await client.close()


def _explained(error: Exception, address: str) -> CoordinatorError:
    if "authorization violation" in str(error).lower():
        return KeyRefusedError(
            f"The hub at {address} refuses this invitation's key: it was revoked, or is not from "
            "that hub. Ask the hub's owner for a new invitation."
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return WrongHubError(
            f"What answers at {address} does not have the certificate that the invitation pins, so "
            "nothing was sent to it. It is another hub, or something in between opens connections."
        )
    if isinstance(error, socket.gaierror):
        return CoordinatorError(f"The name in {address} does not resolve: {error.strerror}.")
    if isinstance(error, ConnectionRefusedError):
        return CoordinatorError(
            f"Nothing listens at {address}. Check that `looseknit hub` runs there."
        )
    if isinstance(error, OSError):
        return CoordinatorError(
            f"No hub answers at {address}: {error.strerror or 'timed out'}. Check that it runs, "
            "and that its firewall lets that TCP port in."
        )
    return CoordinatorError(f"What answers at {address} is not a looseknit hub.")
