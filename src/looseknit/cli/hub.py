"""`looseknit hub` and `looseknit invite`."""

import contextlib
import logging
import os
import stat
import sys
from pathlib import Path

from looseknit.errors import LooseknitError

log = logging.getLogger(__name__)


def hub(
    folder: Path,
    /,
    *,
    listen: str,
    address: str | None = None,
    cluster: str | None = None,
    server: Path | None = None,
) -> None:
    """Run a hub, through which machines on different networks train. It needs one open port.

    Args:
        folder: Where it keeps its keys and its members. It is made at the first start.
        listen: HOST:PORT on this machine. 0.0.0.0 is every address.
        address: HOST:PORT as members reach it, for their invitations. Default: as before, or
            that of --listen.
        cluster: The addresses of three hubs, with commas between them, which then stand in for
            each other. Each runs on a copy of one folder, and also needs its next port.
        server: The nats-server program. Default: the one on the PATH.
    """
    from looseknit.hub.folder import HubFolder
    from looseknit.hub.service import serve

    serve(HubFolder(folder), listen, address, cluster, server)


def invite(folder: Path, name: str, /, *, revoke: bool = False) -> None:
    """Print a member's invitation to a hub. It is a secret, and the same each time.

    Args:
        folder: The folder that `looseknit hub` was given.
        name: Whom it is for, such as a person or a machine.
        revoke: Cut that member off instead. The others train on.
    """
    from looseknit.hub.folder import HubFolder, invitation_for

    keys, place = (hub_folder := HubFolder(folder)).require_hub()
    if not revoke:
        invitation = invitation_for(*hub_folder.members.invite(name), keys, place.addresses)
        _make_output_private()
        print(invitation.encode(), flush=True)
        return
    hub_folder.members.revoke(name)
    if place.cluster and not hub_folder.is_running():
        raise LooseknitError(
            f"This hub is not running, so the others do not know that {name} is revoked. Start it, "
            "or run this command at one that is."
        )
    log.info("The invitation of %s is revoked.", name)


def _make_output_private() -> None:
    """If the shell sends it to a file."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)
