"""The server's socket, and uvicorn on a thread of its own."""

import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette

from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.serving.bounded_listener import BoundedListener, room_for_connections
from looseknit.federated.settings import ListenSettings

_PARTING_SECONDS = 2


@contextmanager
def bound(settings: ListenSettings) -> Iterator[BoundedListener]:
    """It does not listen yet. Mistakes are found before the model is built."""
    if settings.key and not settings.cert:
        raise UsageError("--key needs --cert.")
    if settings.cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.cert, settings.key, "")
        except OSError as error:
            raise UsageError(
                f"--cert {settings.cert} cannot be used with its key: {error.strerror}. "
                "Both must be PEM files that match, with no password."
            ) from None
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4 first
        is_exposed = not ipaddress.ip_address(address[0]).is_loopback
        if is_exposed and not settings.cert and not settings.behind_proxy:
            raise UsageError(
                f"Other machines can reach {settings.host}, so it needs TLS. Give --cert and "
                "--key, or --behind-proxy if a proxy provides it."
            )
        listener = BoundedListener(family, kind, protocol, room_for_connections())
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        where = f"{settings.host}:{settings.port}"
        raise UsageError(f"Cannot listen on {where}: {error}. Change --host or --port.") from None
    with listener:
        yield listener


@contextmanager
def serving(app: Starlette, listener: socket.socket, settings: ListenSettings) -> Iterator[str]:
    """Gives the URL."""
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.cert,
        ssl_keyfile=settings.key,
        log_level="critical",
        access_log=False,
        server_header=False,
        ws="none",
        loop="asyncio",  # uvloop would go round the listener's `accept`
        proxy_headers=False,  # which knows connections by their true addresses
        timeout_graceful_shutdown=_PARTING_SECONDS,
    )
    server, port = uvicorn.Server(config), listener.getsockname()[1]
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise LooseknitError(f"The server could not start on port {port}.")
            time.sleep(0.01)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield f"{'https' if settings.cert else 'http'}://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join(2 * _PARTING_SECONDS)
