"""The options that say which workers to start. Imports no torch."""

from urllib.parse import urlsplit

from pydantic import Field

from looseknit.errors import UsageError
from looseknit.settings import Settings


class LaunchSettings(Settings):
    workers: int | None = Field(None, ge=1, le=256)
    """How many to start on this machine. Default: 1, or for `resume` as many as before."""
    coordinator: str | None = None
    """HOST:PORT of one of the machines, the same on all. That one holds the job together."""
    hosts: int = Field(1, ge=1, le=4096)
    """How many machines start the job. One that comes with --join is not among them."""
    join: bool = False
    """Add this machine's workers to a job that is running."""
    max_restarts: int = Field(0, ge=0)
    """How many times in all to restart this machine's workers when they die."""
    min_workers: int | None = Field(None, ge=1)
    """Save and stop when fewer than this are left, over all machines. Default: 1."""

    def check(self) -> None:
        if self.coordinator is not None:
            self.address()
        elif self.join or self.hosts > 1:
            option = "--join" if self.join else "--hosts"
            raise UsageError(f"{option} needs --coordinator HOST:PORT.")

    def address(self) -> tuple[str, int]:
        try:
            parts = urlsplit(f"//{self.coordinator}")
            if parts.hostname and parts.port and parts.netloc == self.coordinator:
                return parts.hostname, parts.port
        except ValueError:
            pass
        raise UsageError(
            f'--coordinator is "{self.coordinator}". Give HOST:PORT, such as node1:29500.'
        )
