"""Which of this machine's addresses to listen on.

Workers and their coordinator let in anyone who can connect. So a job listens on one address,
never on all, and not on one that the internet can route to.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from looseknit.errors import UsageError, quoted

LOOPBACK = "127.0.0.1"
_TRUSTED_VARIABLE = "LOOSEKNIT_TRUSTED_NETWORKS"
_OF_CONTAINERS = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni")


def split_address(address: str, name: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise UsageError(f"{name} is {quoted(address)}. Give HOST:PORT, such as node1:29500.")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def coordinator_address(host: str) -> str:
    """The one address at which a store of ours listens, and is called."""
    address = _resolved(host)
    if ipaddress.ip_address(address).is_unspecified:
        raise UsageError(
            f"{host} would open the job to every network. Give the coordinator's private address, "
            f"or {LOOPBACK} for a job on one machine."
        )
    if is_loopback(address) and not is_loopback(host) and "localhost" not in host.lower():
        address = _as_others_know(host, address)
    _require_private(address, host)
    return address


def listen(address: str, port: int) -> socket.socket:
    if not is_own_address(address):
        raise UsageError(
            f"Worker 0 holds the job's store, and {address} is not an address of its machine. "
            "Set MASTER_ADDR to one that is."
        )
    try:
        return socket.create_server((address, port), family=family_of(address))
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
    address = _resolved(host)
    with _reaching(host), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def reachable_address(own: str, everyones: Sequence[str]) -> str:
    """Where a worker's links listen, given the address from which each reaches the store."""
    remote = [address for address in everyones if not is_loopback(address)]
    if set(everyones) == {own} and _is_public(own):  # one machine, with a store that is not ours
        return LOOPBACK
    for address in remote:
        _require_private(address)
    own = route_to(remote[0]) if remote and is_loopback(own) else own
    if (interface := named_interface()) and not is_loopback(own):
        there = _interfaces().get(interface)
        if not there:
            raise UsageError(f"GLOO_SOCKET_IFNAME names {interface}, which has no address here.")
        own = own if own in there else min(there, key=_is_public)
    _require_private(own)
    return own


def named_interface() -> str:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]


def interface_of(address: str) -> str:
    """Empty if none has it."""
    address = LOOPBACK if is_loopback(address) else address
    return next((name for name, there in _interfaces().items() if address in there), "")


def own_addresses() -> list[str]:
    """At which other machines might reach this one."""
    real = (there for each, there in _interfaces().items() if not each.startswith(_OF_CONTAINERS))
    return [address for there in real for address in there if not is_loopback(address)]


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _resolved(host: str) -> str:
    """Of a name's several addresses, every machine chooses the same."""
    with _reaching(host):
        found = {str(each[4][0]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)}
    plain = {str(getattr(ipaddress.ip_address(x), "ipv4_mapped", None) or x) for x in found}
    return min(plain, key=lambda x: (is_loopback(x), _is_link_local(x), _is_public(x), ":" in x, x))


def _as_others_know(name: str, loopback: str) -> str:
    """Debian maps a machine's own name to 127.0.1.1, where no other machine could call it."""
    own = [address for address in own_addresses() if not _is_public(address)]
    own = [address for address in own if ":" not in address] or own
    if len(own) > 1:
        raise UsageError(
            f"Here {name} is {loopback}, which does not say on which network to listen. In its "
            f"place give one of {', '.join(own)}, or {LOOPBACK} for a job on one machine."
        )
    return own[0] if own else loopback


def _require_private(address: str, name: str = "") -> None:
    if _is_public(address):
        named = f"{name} is {address}, which" if name not in ("", address) else address
        raise UsageError(
            f"{named} can be reached from the internet, and anyone who connects to a job can read "
            "and change its model. Use a private network or a VPN. If a firewall keeps strangers "
            f"out, set {_TRUSTED_VARIABLE} to the job's networks, separated by commas."
        )


def _is_public(address: str) -> bool:
    try:
        listed = os.environ.get(_TRUSTED_VARIABLE, "").replace(",", " ").split()
        trusted = [ipaddress.ip_network(network, strict=False) for network in listed]
    except ValueError as error:
        raise UsageError(f"{_TRUSTED_VARIABLE}: {error}. Write one as ADDRESS/BITS.") from None
    parsed = ipaddress.ip_address(address)
    return parsed.is_global and not any(parsed in network for network in trusted)


def _is_link_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_link_local


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each, IPv4 first."""
    import psutil

    internet = socket.AF_INET, socket.AF_INET6
    return {
        name: [x.address for x in found if x.family in internet and "%" not in x.address]
        for name, found in psutil.net_if_addrs().items()
    }


@contextlib.contextmanager
def _reaching(host: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UsageError(f'No route to "{host}": {error}. Check the coordinator\'s name.') from None
