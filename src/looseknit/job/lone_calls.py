"""Telling a call that one worker makes alone from one that the others have yet to come to.

A caller says where in the loop it stands. A worker that passes that place without calling will not
call, so it comes to the barrier only to assist, and then trains on.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from looseknit.cluster.group import Group

NEVER = sys.maxsize


class Mark(NamedTuple):
    """A place in the loop. Later ones sort higher."""

    epoch: int
    number: int
    """Of the step in `job.steps`."""
    stage: int
    """Before, in or after the epoch's batches."""
    steps: int
    """Since the last barrier that was not the strategy's."""


class Call(NamedTuple):
    passed_after: Mark | None
    is_guess: bool = False
    """Where the job does not count the loop, a worker with many more batches looks the same."""


BY_ALL = Call(None)


def announce(group: Group, mark: Sequence[int]) -> None:
    """For the next barrier."""
    group.own.call = [group.barriers + 1, *mark]
    if group.is_leader:
        group.hurry()


def waiting_calls(group: Group) -> Iterator[Mark]:
    calls = (status.call for status in group.others() if status.call)
    return (Mark(*mark) for barrier, *mark in calls if barrier == group.barriers + 1)


def others_train_on(group: Group, rounds: int) -> bool:
    """Where gradients are shared, nobody can assist: the others are in their next backward pass."""
    group.own.call = ours = [group.barriers + 1, rounds]

    def has_been_passed() -> bool:
        return any(other.rounds > rounds for other in group.others())

    def all_have_come() -> bool:
        return all(o.call == ours or o.barrier > group.barriers for o in group.others())

    group.own.waiting = True
    group.hurry()
    try:
        group.await_members(lambda: all_have_come() or has_been_passed())
    finally:
        group.own.waiting = False
    if is_alone := has_been_passed():
        group.own.call = ()
    return is_alone
