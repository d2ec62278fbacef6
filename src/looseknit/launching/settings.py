"""The options that say which workers to start. Imports no torch."""

from pydantic import Field

from looseknit.cluster.addresses import split_address
from looseknit.cluster.hub.invitation import Invitation, find_invitation
from looseknit.errors import UsageError
from looseknit.settings import Settings


class LaunchSettings(Settings):
    workers: int | None = Field(None, ge=1, le=256)
    """How many workers to start on this machine. Default: 1."""
    replica_size: int = Field(1, ge=1, le=256)
    """How many of a machine's workers hold one copy of the model together, and live and die as
    one. It must be the same on all machines."""
    coordinator: str | None = None
    """HOST:PORT of one of the machines, the same on all. That one holds the job together."""
    invite: str | None = Field(None, repr=False)
    """An invitation to a hub, or a file that holds one: the way for machines that cannot reach
    each other. Default: the variable LOOSEKNIT_INVITE, unless --coordinator is given."""
    hosts: int = Field(1, ge=1, le=4096)
    """How many machines start the job. One that comes with --join is not among them."""
    join: bool = False
    """Add this machine's workers to a job that is running."""
    max_restarts: int = Field(0, ge=0)
    """How many times in all to restart this machine's workers when they die."""
    min_workers: int | None = Field(None, ge=1)
    """Save and stop when fewer than this are left, over all machines. Default: 1."""

    def check(self) -> None:
        if (self.workers or 1) % self.replica_size:
            raise UsageError(
                f"--replica-size is {self.replica_size}, so give --workers a multiple of that."
            )
        if self.coordinator is not None and self.invite is not None:
            raise UsageError("Give --coordinator or --invite, not both: a hub is a coordinator.")
        if self.coordinator is not None:
            self.address()
        elif not self.invitation() and (self.join or self.hosts > 1):
            option = "--join" if self.join else "--hosts"
            raise UsageError(f"{option} needs --coordinator HOST:PORT, or --invite.")

    def address(self) -> tuple[str, int]:
        return split_address(self.coordinator or "", "--coordinator")

    def invitation(self) -> Invitation | None:
        return None if self.coordinator is not None else find_invitation(self.invite)
