"""Which of this machine's addresses to listen on."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable

from looseknit.errors import UsageError


def listen(host: str, port: int) -> socket.socket:
    """The store's socket: on loopback alone if `host` says so, else on every interface."""
    # Not by what the name resolves to: Debian maps a machine's own name to 127.0.1.1.
    address = host if host == "localhost" or is_loopback(host) else ""
    try:
        if not address and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Choose another.") from None


def is_own_address(host: str) -> bool:
    route_to(host)  # a misspelt name is an error, and not some other machine
    for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            return True
    return False


def route_to(host: str) -> str:
    """The local address from which packets to `host` leave. Sends nothing."""
    try:
        family, *_, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UsageError(f'No route to "{host}": {error}. Check the coordinator\'s name.') from None


def reachable_address(own: str, everyones: Iterable[str]) -> str:
    """`own`, unless it is loopback while some worker is on another machine."""
    remote = next((address for address in everyones if not is_loopback(address)), None)
    return route_to(remote) if remote and is_loopback(own) else own


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
