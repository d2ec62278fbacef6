"""What a strategy declares about itself. The job treats it accordingly, and never by its name."""

from typing import NamedTuple


class Policy(NamedTuple):
    spares_members: bool
    """Whether the job goes on without a member, and lets new ones in."""
    keeps_own_pace: bool
    """Whether workers may drift any number of steps apart, and faster ones take more batches."""
    aligns_checkpoints: bool
    """Whether all save at one point of their loops, so that a resume repeats the run exactly."""
    mixes_every_step: bool
    """If not, it mixes only at barriers."""
    shares_gradients: bool = False
    """If so, all workers hold the same weights, and each backward pass waits for them all."""


LOCK_STEP = Policy(
    spares_members=False, keeps_own_pace=False, aligns_checkpoints=True, mixes_every_step=True
)
PERIODIC = Policy(
    spares_members=True, keeps_own_pace=False, aligns_checkpoints=True, mixes_every_step=False
)
FREE_RUNNING = Policy(
    spares_members=True, keeps_own_pace=True, aligns_checkpoints=False, mixes_every_step=True
)
