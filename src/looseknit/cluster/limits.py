"""Nothing waits forever: these are the bounds, in seconds."""

START_SECONDS = 600.0
"""For every worker to arrive."""

SILENCE_SECONDS = 30.0
"""For a worker's heartbeat, by default."""

STALL_SECONDS = 1800.0
"""For a live worker that makes no progress, as in a long evaluation or compile."""
