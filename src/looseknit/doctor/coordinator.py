"""What can be wrong on the way to the coordinator. Imports no torch."""

import os
import socket
import time

from looseknit.cluster.addresses import coordinator_address, is_loopback, is_own_address, route_to
from looseknit.errors import LooseknitError, UsageError

_ATTEMPT_SECONDS = 2.0
_REPLY_SECONDS = 0.5


def require_known_interfaces() -> None:
    known = [name for _, name in socket.if_nameindex()]
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in known:
            raise UsageError(
                f"GLOO_SOCKET_IFNAME names the interface {name}, and {socket.gethostname()} has "
                f"only {', '.join(known)}. Set it to one of those, or unset it."
            )


def await_coordinator(host: str, port: int, seconds: float) -> None:
    """Returns at once on the coordinator's own machine, unless another program has its port."""
    own, deadline = is_own_address(host), time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((host, port), _ATTEMPT_SECONDS) as connection:
                return _require_store(connection, f"{host}:{port}")
        except OSError as error:
            if own:
                return None
            if time.monotonic() > deadline:
                raise LooseknitError(_why_silent(host, port, error)) from None
        time.sleep(0.2)


def loopback_advice(host: str) -> str:
    if not is_loopback(coordinator_address(host)):
        return ""
    return f" Here {host} is loopback, so check that it is this machine's address on the others."


def _require_store(connection: socket.socket, where: str) -> None:
    """torch's store hangs up on a stranger without a word. Other programs reply, or wait."""
    connection.settimeout(_REPLY_SECONDS)
    try:
        connection.sendall(b"looseknit doctor\r\n\r\n")
        reply = connection.recv(1)
    except OSError:
        return
    if reply:
        raise UsageError(f"Another program listens at {where}. Choose another port.")


def _why_silent(host: str, port: int, error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return (
            f"{host} answers, but nothing listens on port {port}. Start the same command there, "
            "with the same --coordinator, and check that no firewall rejects that port."
        )
    return (
        f"Nothing comes back from {host}, port {port}, to {route_to(host)}: "
        f"{error.strerror or error}. Check the address, and open that port in the firewall."
    )
