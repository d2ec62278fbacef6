"""Where a worker's loop stands."""

from dataclasses import dataclass, field


@dataclass
class Position:
    """All that a loop needs to go on from where another stood."""

    epoch: int = 0
    """How many are complete, over every `job.epochs` so far."""
    in_epochs: bool = False
    done: int = 0
    """Examples of this epoch, over all workers, that come before the current batch."""
    step_size: int = 0
    """How many examples all workers then took in one step."""
    steps: int = 0
    fraction: float = 0.0
    """Of the current `job.epochs` or `job.steps`."""
    number: int = 0
    """Of the step that it is in or comes to, over every `job.steps` so far."""
    reading: dict[int, list[int]] = field(default_factory=dict)
    """By loader, outside `job.epochs`: its pass, and the examples before the batch it gave last."""
