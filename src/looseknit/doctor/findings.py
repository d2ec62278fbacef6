"""What `looseknit doctor` reports, of links and of hubs alike. Imports no torch."""

from typing import Any

Findings = dict[str, list[Any]]


def mbit_s(size: int, seconds: float, round_trip: float) -> float:
    """Of a burst of so many bytes, whose `seconds` include the wait for its answer."""
    return 8e-6 * size / max(seconds - round_trip, seconds / 2)
