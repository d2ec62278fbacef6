"""How a launcher, and then its workers, find the coordinator: a store of torch's, or a hub."""

import errno
import socket
from typing import Protocol

from looseknit.cluster.addresses import (
    LOOPBACK,
    coordinator_address,
    interface_of,
    is_own_address,
    listen,
    route_to,
)
from looseknit.cluster.control.coordinator import Coordinator
from looseknit.cluster.hub.invitation import INVITE_VARIABLE, Invitation
from looseknit.cluster.limits import JOINING_SECONDS
from looseknit.errors import UsageError
from looseknit.launching.settings import LaunchSettings


class CoordinatorFinder(Protocol):
    where: str
    holds_it: bool
    order: str
    """Hosts get their ranks in this order."""

    def connect(self, seconds: float) -> Coordinator: ...

    def variables(self) -> dict[str, object]:
        """For its workers."""

    def defaults(self) -> dict[str, str]:
        """More of them, unless the user has set those."""

    def announce_end(self, address: str) -> None:
        """Of a worker's process, if the other hosts cannot see that for themselves."""


def coordinator_finder(settings: LaunchSettings) -> CoordinatorFinder:
    invitation = settings.invitation()
    return HubFinder(invitation) if invitation else StoreFinder(settings)


class StoreFinder:
    """The first launcher on the coordinator's machine holds the store."""

    def __init__(self, settings: LaunchSettings) -> None:
        host, self._port = settings.address() if settings.coordinator else (LOOPBACK, 0)
        self.where, self._host = settings.coordinator or LOOPBACK, coordinator_address(host)
        self._listener = None if settings.join else self._listen(settings)
        self.holds_it, self.order = bool(self._listener), "" if self._listener else "later"
        if self._listener:
            self._port = self._listener.getsockname()[1]

    def connect(self, seconds: float) -> Coordinator:
        from looseknit.cluster.control.torch_store import TorchStoreCoordinator, reach, serve

        store = serve(self._listener) if self._listener else reach(self._host, self._port, seconds)
        return TorchStoreCoordinator(store)

    def variables(self) -> dict[str, object]:
        """A script's own init_process_group then uses our store, as it would torchrun's."""
        place = {"MASTER_ADDR": self._host, "MASTER_PORT": self._port}
        return place | {"TORCHELASTIC_USE_AGENT_STORE": True}

    def defaults(self) -> dict[str, str]:
        name = interface_of(route_to(self._host))  # for the groups that a script makes itself
        return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}

    def announce_end(self, address: str) -> None:
        pass

    def _listen(self, settings: LaunchSettings) -> socket.socket | None:
        if not is_own_address(self._host):
            if settings.hosts == 1:
                raise UsageError(
                    f"{settings.address()[0]} is not this machine. Add --hosts, or --join."
                )
            return None
        try:
            return listen(self._host, self._port)
        except UsageError as error:
            taken = getattr(error.__context__, "errno", None) == errno.EADDRINUSE
            if taken and settings.hosts > 1:
                return None
            raise


class HubFinder:
    holds_it = False

    def __init__(self, invitation: Invitation) -> None:
        self.where, self.order, self._invitation = invitation.where, invitation.member, invitation

    def connect(self, seconds: float) -> Coordinator:
        from looseknit.cluster.control.nats import NatsCoordinator

        self._hub = NatsCoordinator(self._invitation, min(seconds, JOINING_SECONDS))
        return self._hub

    def variables(self) -> dict[str, object]:
        return {INVITE_VARIABLE: self._invitation.encode()}

    def defaults(self) -> dict[str, str]:
        return {}

    def announce_end(self, address: str) -> None:
        self._hub.announce_end(address)
