"""Where a hub listens, where others reach it, and which hubs stand with it."""

import ipaddress
import logging
from typing import NamedTuple

from looseknit.cluster.addresses import LOOPBACK, join_address, own_addresses, split_address
from looseknit.errors import UsageError

log = logging.getLogger(__name__)

_CLUSTER_SIZES = (3, 5)


class HubPlace(NamedTuple):
    listen: str
    address: str
    cluster: tuple[str, ...] = ()
    """The addresses of all, this one's too; or none."""

    @property
    def addresses(self) -> tuple[str, ...]:
        return self.cluster or (self.address,)

    @property
    def others(self) -> list[str]:
        return [address for address in self.cluster if address != self.address]

    @property
    def from_here(self) -> str:
        host, port = split_address(self.listen, "--listen")
        loopback = "::1" if ":" in host else LOOPBACK
        return join_address(loopback, port) if _is_everywhere(host) else self.listen


def route_address(address: str) -> str:
    """Hubs reach each other on the next port."""
    host, port = split_address(address, "--cluster")
    return join_address(host, port + 1)


def choose_place(
    listen: str, address: str | None, cluster: str | None, old: HubPlace | None
) -> HubPlace:
    """What is left out is as it was. But a cluster's folder is a copy, of another hub's address."""
    host, port = split_address(listen, "--listen")
    others = _cluster(cluster) if cluster is not None else old.cluster if old else ()
    if address is None and old and old.listen == listen and not others:
        address = old.address
    if address is None:
        address = join_address(_only_address(listen), port) if _is_everywhere(host) else listen
    if _is_everywhere(split_address(address, "--address")[0]):
        raise UsageError(f"--address is {address}. Give the name by which members reach this hub.")
    if others and address not in others:
        raise UsageError(
            f"This hub's address is {address}, and not one of its cluster's: {', '.join(others)}. "
            "Say which it is with --address."
        )
    return HubPlace(listen, address, others)


def _cluster(text: str) -> tuple[str, ...]:
    addresses = tuple(sorted(set(text.replace(",", " ").split())))
    if len(addresses) not in _CLUSTER_SIZES:
        raise UsageError(
            f"--cluster names {len(addresses)} hubs. Name three or five, this one included, so "
            "that most are left when one is lost."
        )
    for address in addresses:
        if route_address(address) in addresses:
            raise UsageError(f"The hub at {address} also needs the next port. Leave that one free.")
    return addresses


def _only_address(listen: str) -> str:
    own = [address for address in own_addresses() if ":" not in address] or [LOOPBACK]
    if len(own) > 1:
        raise UsageError(
            f"--listen {listen} does not say how members reach this machine, which has the "
            f"addresses {', '.join(own)}. Add --address HOST:PORT."
        )
    log.info("Invitations will name %s. If members know it as another, give --address.", own[0])
    return own[0]


def _is_everywhere(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
