"""How many peers a worker sends to in each step, by epoch."""

import re
from collections.abc import Mapping

from looseknit.errors import UsageError

Peers = int | str | Mapping[int, int]
_MOST_PEERS = 1024


def parse_peers(peers: Peers) -> dict[int, int]:
    """From `2`, `"0:1,30:2"` or `{0: 1, 30: 2}`: the count that begins at each epoch."""
    if isinstance(peers, Mapping):
        peers = ",".join(f"{epoch}:{count}" for epoch, count in peers.items())
    entries = [re.fullmatch(r"\s*(?:(\d+)\s*:)?\s*(\d+)\s*", e) for e in str(peers).split(",")]
    schedule = {int(entry[1] or 0): int(entry[2]) for entry in entries if entry}
    counts_fit = all(1 <= count <= _MOST_PEERS for count in schedule.values())
    if len(schedule) < len(entries) or 0 not in schedule or not counts_fit:
        raise UsageError(
            f'peers is "{peers}". Give a count from 1 to {_MOST_PEERS}, or EPOCH:COUNT pairs '
            "that begin with epoch 0, such as 0:1,30:2."
        )
    return dict(sorted(schedule.items()))
