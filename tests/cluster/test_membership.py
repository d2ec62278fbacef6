"""The pure parts of the protocol, each against its rule."""

import itertools
import math
import random

import pytest

from looseknit.cluster.control.events import Admit, Confirm, Elect, Join, Lose, Save
from looseknit.cluster.control.failure_detector import FailureDetector
from looseknit.cluster.control.membership import NOBODY, Membership
from looseknit.cluster.control.membership_log import LogEntry, MembershipLog
from looseknit.cluster.control.quorum import Electorate


def after(*events, founders="abc", replica_size=1):
    membership = Membership.founded_by(founders, replica_size)
    for event in events:
        assert membership.allows(event), event
        membership = membership.after(event)
    return membership


def test_a_worker_that_returns_has_a_new_id_and_its_old_rank_and_is_the_most_junior():
    membership = after(Join("a", 0, replaces=0, reason="thawed"), Admit(1, 4, barriers=0))
    assert (membership.members, membership.ranks[4], membership.leader) == ((1, 2, 4), 0, 1)
    assert [view.workers for view in membership.views] == [(0, 1, 2), (1, 2), (4, 1, 2)]
    assert membership.views[-1].fewest == 3
    assert membership.has_quorum


def test_a_replica_goes_and_comes_as_one_each_worker_beside_its_counterpart():
    events = [Lose(1, "died", abstains=True), Join("f", 1, NOBODY, ""), Join("e", 0, NOBODY, "")]
    membership = after(*events[:1], founders="abcd", replica_size=2)
    assert (membership.members, membership.has_quorum) == ((2, 3), True)
    assert not after(*events[:2], founders="abcd", replica_size=2).allows(Admit(2, 6, 0))
    membership = after(*events, Admit(2, 7, 9), founders="abcd", replica_size=2)
    assert membership.members == (2, 3, 7, 6)
    assert membership.admissions == {7: Admit(2, 7, 9), 6: Admit(3, 6, 9)}


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_events_leaves_part_of_a_replica(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 3])
    membership = Membership.founded_by([f"p{rank}" for rank in range(3 * size)], size)
    for number in range(150):
        one, other = (chance.choice(membership.present or [0]) for _ in range(2))
        events = [Join(f"q{number}", chance.randrange(4 * size), NOBODY, "")] * 3
        events += [Admit(by, new, 0) for by in membership.members for new in membership.candidates]
        events += [Join(membership.addresses[one], membership.ranks[one], one, ""), Lose(other, "")]
        if allowed := list(filter(membership.allows, events)):
            membership = membership.after(chance.choice(allowed))
        ranks = sorted(membership.ranks[worker] for worker in membership.members)
        assert ranks == [r for first in ranks[::size] for r in range(first, first + size)]
        assert not any(first % size for first in ranks[::size])


def test_what_is_asked_for_twice_happens_once():
    for event in (Join("d", 3, NOBODY, ""), Lose(1, "died"), Save(1), Save(1, signal=15)):
        assert not after(event).allows(event)


def test_a_rank_is_held_once_and_the_last_member_stays():
    assert not after(Join("d", 1, NOBODY, "")).allows(Admit(0, 4, 0))
    assert not after(founders="a").allows(Join("a", 0, 0, ""))


def test_a_silent_worker_keeps_its_vote_until_the_rest_have_elected_themselves():
    silent = Lose(2, "was silent")
    quorums = [after(*[silent, Elect(), Confirm()][:n]).has_quorum for n in (1, 2, 3)]
    assert quorums == [False, False, True]
    assert after(Lose(2, "died", abstains=True), Lose(1, "died", abstains=True)).has_quorum


@pytest.mark.parametrize("size", range(1, 7))
def test_of_two_sides_exactly_one_has_a_quorum_once_a_tie_is_broken(size):
    electorate = Electorate.of(0, voters := set("abcdef"[:size]))
    for count in range(size + 1):
        for side in map(frozenset, itertools.combinations(voters, count)):
            ties, sides = {electorate.name: side}, (side, voters - side)
            assert sum(electorate.has_quorum(each, ties) for each in sides) == 1
            assert sum(electorate.has_quorum(each, {}) for each in sides) == (2 * count != size)


def test_logs_that_fork_share_only_their_beginning():
    log = MembershipLog.founded_by("abc").extended([LogEntry(Save(1), 0, 0)])
    ours, theirs = (log.extended([LogEntry(Lose(worker, ""), 0, 2)]) for worker in (0, 1))
    assert ours.begins_with(log.head) and not ours.begins_with(theirs.head)
    assert ours.until(1).head == log.head
    assert [ours.members_in_epoch(epoch) for epoch in (1, 2)] == [(0, 1, 2), (1, 2)]


@pytest.mark.parametrize(("lag", "allowed"), [(0, 10), (0.2, 10), (2, 18), (10, 30)])
def test_silence_is_forgiven_for_longer_behind_a_full_link(lag, allowed):
    detector = FailureDetector(timeout=10)
    detector.hear("a", 100, 100)
    detector.lag = lag
    assert [detector.is_silent("a", 100 + allowed + extra, 10) for extra in (0, 0.1)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("heard", "ended", "in_touch"),
    [
        ([0, 5], 6, True),
        ([0], 8, False),
        ([0, 9], 9.5, False),
        ([0, 9, 15], 16, True),
        ([], 1, False),
    ],
)
def test_only_a_process_that_ended_in_touch_loses_its_vote(heard, ended, in_touch):
    detector = FailureDetector(timeout=10)
    for time in heard:
        detector.hear("a", time, time)
    detector.note_end("a", ended)
    assert detector.ended_in_touch("a") == in_touch
    assert detector.is_silent("a", ended, math.inf)
