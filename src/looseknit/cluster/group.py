"""The live members, barriers of them and links to them: all that a strategy or a job sees.

The agent works on its own thread. What it learns shows here only at `refresh`, which every wait
and every check calls, so nothing changes under a caller's feet.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from looseknit.cluster.changes import Change, announce_changes, farewell_after, own_loss
from looseknit.cluster.control.agent import Agent, Known
from looseknit.cluster.control.barrier import Arrival
from looseknit.cluster.control.bulletin import Bulletin
from looseknit.cluster.control.events import CRASHED, Event, Join
from looseknit.cluster.control.membership import Membership, MemberView
from looseknit.cluster.control.node import Node
from looseknit.cluster.control.rendezvous import Rendezvous
from looseknit.cluster.control.status import Status
from looseknit.cluster.environment import Environment, find_environment
from looseknit.cluster.hub.invitation import Invitation
from looseknit.cluster.limits import Limits
from looseknit.cluster.links import Links, RoutedLink, allocator
from looseknit.cluster.meter import Meter
from looseknit.cluster.readings import Readings
from looseknit.cluster.reports import LeftOutError, report
from looseknit.cluster.siblings import find_siblings
from looseknit.cluster.transport.link import Link
from looseknit.errors import WorkerLostError

_PARTING_SECONDS = 1.0
_LONGEST_GAP = 1.0  # between two looks. Any more is this process's own freeze
_BRIEF_SECONDS = 0.1

Condition = Callable[[], object]


class NotAMemberError(WorkerLostError):
    """The job goes on, but not with this worker, unless it asks to be let in."""


class Group:
    def __init__(self, environment: Environment, device: torch.device, limits: Limits) -> None:
        """Waits for the other founders."""
        self.environment, self.device, self.limits = environment, device, limits
        self.rank, self.alone, self.runtime = (
            environment.rank,
            environment.alone,
            environment.runtime,
        )
        self.own, self.meter, self.changes = Status(), Meter(self.now), list[Change]()
        self.farewell = ""
        """What to tell the others on leaving, if not the exception."""
        self.on_exclusion: Callable[[], None] = lambda: None
        """Called at each `refresh` while this worker is no member."""
        self.on_last_out: Callable[[], None] = lambda: None
        self.on_tick: Callable[[], None] = lambda: None
        self.on_own_loss: Callable[[int, str, bool], None] = lambda *_: None
        """With the rank in its replica that went first, why, and whether any members are left."""
        self.on_loss: list[Callable[[], None]] = []
        """These three on the agent's thread. The last also on leaving."""
        self.siblings = find_siblings()
        self.siblings.set_patience(limits.patience)
        self.rendezvous = Rendezvous(environment, limits)
        self.host, transport, self.log = self.rendezvous.found()
        self.address, self.founders = transport.address, self.rendezvous.founders
        bulletin = Bulletin(environment.coordinator, self.runtime, self.log)
        if self.address not in self.membership.present_addresses:
            self.log = self.rendezvous.ask(bulletin.read)
        self.id = self.membership.id_of(self.address)
        self.agreed = self.membership
        """As at the last barrier, and so the same on all members; or at this one's admission."""
        self.barriers = 0
        node = Node(self.address, self.rank, self.log, self.own, limits, self.now())
        self.agent = Agent(node, transport, bulletin, self.runtime, limits, allocator(device))
        self.agent.on_change, self.agent.on_tick = self._note_change, self._note_tick
        self._links = Links(self.agent, self.runtime, self.meter, self.await_mail)
        self.readings = Readings(self.agent, self._links, self.meter, self.runtime)
        self._known, self._requests, self._working = self.agent.known, 0, 0
        self._has_changed_sides = self._is_leaving = False
        self._views: tuple[object, Sequence[MemberView]] = None, ()
        report(address=self.address)
        self.runtime.call(self.agent.start)

    # Who is here

    @property
    def membership(self) -> Membership:
        return self.log.membership

    @property
    def members(self) -> tuple[int, ...]:
        return self.agreed.members

    @property
    def counterparts(self) -> tuple[int, ...]:
        """Of `members`, those with this worker's place in their replicas, itself included."""
        return tuple(w for w in self.members if self._is_counterpart(self.agreed.ranks[w]))

    @property
    def replicas(self) -> int:
        """How many there are now."""
        return len(self.membership.members) // self.siblings.size

    @property
    def version(self) -> int:
        return self.agreed.version

    @property
    def views(self) -> Sequence[MemberView]:
        """Of its counterparts alone."""
        views, ranks = self.membership.views, self.membership.ranks
        if self.siblings.size == 1:
            return views
        if self._views[0] is not views:
            ours = {worker for worker, rank in ranks.items() if self._is_counterpart(rank)}
            changes = [view for view in views[1:] if max(view.newcomer, view.lost) in ours]
            self._views = (
                views,
                [
                    view._replace(workers=tuple(w for w in view.workers if w in ours))
                    for view in (views[0], *changes)
                ],
            )
        return self._views[1]

    @property
    def is_member(self) -> bool:
        return self.id in self.membership.members and not self._has_changed_sides

    @property
    def is_leader(self) -> bool:
        return self.is_member and self.membership.leader == self.id

    @property
    def is_stranded(self) -> bool:
        return self._known.is_stranded

    @property
    def statuses(self) -> dict[int, Status]:
        """By id, as the leader last passed them on."""
        return self.agent.node.statuses

    def others(self) -> list[Status]:
        statuses = self.statuses
        return [statuses.get(w) or Status() for w in self.membership.members if w != self.id]

    def known_to_replica(self) -> Membership:
        """The latest that all its workers have. They must all ask."""
        version = min(self.siblings.gather("the end of a step", self.membership.version))
        return self.log.until(version).membership

    def now(self) -> float:
        return self.runtime.monotonic()

    def refresh(self) -> None:
        before, self._known = self._known, self.agent.known
        if self._known.log is not self.log or self._known.forks != before.forks:
            self._has_changed_sides |= self._known.forks != before.forks
            self.log, was_member = self._known.log, self.id in self.membership.members
            self.id, old_id = self.membership.id_of(self.address), self.id
            self._links.cut(self._why_cut)
            self.runtime.notify()
            if self.id in self.membership.admissions and not (was_member and self.id == old_id):
                admitted = next(view for view in reversed(self.views) if view.newcomer == self.id)
                self.agreed = self.log.until(admitted.version).membership
                self.barriers = self.membership.admissions[self.id].barriers
        if not self.is_member:
            self.on_exclusion()
        if self._known.refusal and not self._is_leaving:
            raise LeftOutError(self._known.refusal)

    def check(self) -> None:
        self.refresh()
        if not self.is_member:
            own = (w for w, at in self.membership.addresses.items() if at == self.address)
            reasons = ["came late", *filter(None, map(self.membership.lost.get, own))]
            raise NotAMemberError(f"Worker {self.rank} {reasons[-1]}, and the others went on.")

    def require_all(self) -> None:
        if len(self.members) < self.founders:
            raise WorkerLostError(self.first_loss())

    def require_quorum(self, advice: str) -> None:
        """That no other side of a partition can end the job. It waits a while for one to heal."""
        if not self.wait(lambda: self.membership.has_quorum, self.check, self.limits.lease):
            membership = self.membership
            raise LeftOutError(
                f"Worker {self.rank} reaches {len(membership.members)} of the job's "
                f"{len(membership.electorates[0].voters)} workers, which is no majority. {advice}"
            )

    def first_loss(self) -> str:
        """Where no worker can be spared, the first to go is why the others went."""
        founders = (worker for worker in self.membership.lost if worker < self.founders)
        return next(map(self.membership.fate, founders), "")

    def was_left_behind(self) -> bool:
        """True once, if the others trained on while this process was frozen."""
        pauses = self.agent.pauses
        if len(self.membership.members) > 1:
            self.wait(lambda: not pauses.is_unsure(self.now()))
        behind, pauses.left_behind = pauses.left_behind, False
        return behind

    # Telling the others

    def hurry(self) -> None:
        """Pass this worker's status on now."""
        self._ask(self.agent.node.hurry)

    def report_rounds(self, rounds: int) -> None:
        """Say that this worker has begun that many rounds: workers at a barrier must follow."""
        self.own.rounds = rounds
        if any(status.barrier > self.barriers or status.call for status in self.others()):
            self.hurry()

    @contextmanager
    def working(self) -> Iterator[None]:
        """The block counts as work for as long as it lasts, but for its waits."""
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1

    def propose(self, event: Event, seconds: float) -> None:
        """Have it added to the log, unless those before it rule it out. Waits up to `seconds`."""
        self._ask(lambda: self.agent.node.propose(event))
        self.wait(lambda: self._is_served() and event not in self._known.proposals, seconds=seconds)

    def rejoin(self, reason: str) -> None:
        """Become a candidate, under a new id. The last member stays what it is."""

        def is_answered() -> bool:
            asking = any(isinstance(event, Join) for event in self._known.proposals)
            return self._is_served() and (self.is_stranded or not asking)

        self._ask(lambda: self.agent.node.join(reason))
        if self.wait(is_answered) and self._has_changed_sides:
            self._has_changed_sides, self.agreed = False, self.membership
            self.barriers = self._known.passed

    def link(self, peer: int, name: str = "") -> Link:
        link = self._links.open(self.id, peer, name, self.log)
        if self._why_cut(self.id, peer):
            self._links.cut(self._why_cut)
        return link

    # Waiting

    def wait(
        self,
        condition: Condition,
        idle: Callable[[], None] = lambda: None,
        seconds: float | None = None,
    ) -> bool:
        """Returns False after `seconds` or, by default, once no member has worked for long."""
        agent, outer, waited, signs, looked_at = self.agent, self.own.waiting, 0.0, None, self.now()
        limit = self.limits.patience if seconds is None else seconds
        try:
            while True:
                news = agent.news
                self.refresh()
                if condition():
                    return True
                self.own.waiting = True
                idle()
                waited, looked_at = waited + min(self.now() - looked_at, _LONGEST_GAP), self.now()
                if seconds is None and signs != (signs := self._signs_of_work()):
                    waited = 0.0
                if waited >= limit:
                    return False
                with self.meter.waiting():
                    pause = min(self.limits.heartbeat / 2, limit - waited + 1e-6)
                    self.runtime.wait(lambda: agent.news != news, pause)  # noqa: B023
        finally:
            self.own.waiting = outer

    def await_members(self, condition: Condition, idle: Callable[[], None] = lambda: None) -> None:
        """For what other members must do. Those that do nothing for too long are asked to go."""

        def serve() -> None:
            self.check()
            idle()

        try:
            while not self.wait(condition, serve):
                others = (worker for worker in self.membership.members if worker != self.id)
                late = [w for w in others if not self.statuses.get(w, Status()).waiting]
                if self.own.awaits == late:
                    raise WorkerLostError(
                        f"The workers have waited for each other for {self.limits.patience:g} s, "
                        "twice over. Check that all run the same script."
                    )
                self.own.awaits = late
                self.hurry()
        finally:
            self.own.awaits = ()

    def await_mail(self, link: Link, also: Condition = lambda: False) -> None:
        """Or a fault, or `also`. Bytes that keep coming count as work, however slowly."""
        assert isinstance(link, RoutedLink)
        began, received, has_hurried = self.now(), self._links.bytes_from(link.address), False

        def note_progress() -> None:
            nonlocal received, has_hurried
            self.own.work += received != (received := self._links.bytes_from(link.address))
            if not has_hurried and self.now() - began > _BRIEF_SECONDS:
                has_hurried = True
                self.hurry()  # the other end may be at a barrier, and not know that it is needed

        self.await_members(lambda: link.has_mail() or link.fault or also(), note_progress)

    def barrier(self, value: Any, idle: Callable[[int], None] = lambda _: None) -> dict[int, Any]:
        """Wait for every member, and return each one's JSON value by id.

        All get the same answer, whoever dies meanwhile. While waiting, `idle` is called again and
        again with the most rounds that any worker has begun.
        """
        self.check()
        arrival = Arrival(self.barriers + 1, self.id, json.dumps(value))
        self.own.barrier, outer, self.own.waiting = arrival.number, self.own.waiting, True

        def is_released() -> bool:
            release = self._known.release
            return bool(release and release.number == arrival.number and self.id in release.values)

        def follow() -> None:
            rounds = max((status.rounds for status in self.others()), default=0)
            if self.agent.node.barrier.passed < arrival.number:  # later rounds are not for now
                idle(rounds)

        self._ask(lambda: self.agent.node.arrive(arrival))
        try:
            self.await_members(is_released, follow)
        finally:
            self.own.waiting = outer
        release = self._known.release
        assert release is not None
        self.barriers, self.agreed = release.number, self.log.until(release.head.version).membership
        return {worker: json.loads(text) for worker, text in release.values.items()}

    def leave(self, error: BaseException | None) -> None:
        orderly = error is None or isinstance(error, WorkerLostError) or bool(self.farewell)
        farewell = self.farewell or farewell_after(error, orderly)
        if farewell.startswith(CRASHED):
            report(crashed=[(self.rank, f"Worker {self.rank} {farewell}.")])
        self.on_exclusion, self._is_leaving, agent = lambda: None, True, self.agent

        def has_left() -> bool:
            # Others may still be calling the coordinator, and torch is loud when it goes.
            awaited = self.membership.present if self.environment.holds_coordinator else [self.id]
            is_out = self.is_stranded or not set(awaited) & set(self.membership.present)
            has_told = self._is_served() and is_out and agent.has_told_all()
            return has_told or bool(self._known.refusal)

        self._ask(lambda: agent.node.leave(farewell))
        try:
            self.wait(has_left, seconds=self.limits.timeout if orderly else _PARTING_SECONDS)
            self.wait(lambda: not agent.bulletin.is_busy, seconds=_PARTING_SECONDS)
        finally:
            self._links.cut(lambda own, peer: "has left")
            self.runtime.notify()
            self.runtime.call(agent.stop)
            for callback in self.on_loss:
                callback()
        if self.views[-1].lost == self.id and not self.views[-1].workers:
            self.on_last_out()

    def _ask(self, request: Callable[[], None]) -> None:
        self.agent.ask(request, number := self._requests + 1)
        self._requests = number

    def _is_counterpart(self, rank: int) -> bool:
        return rank % self.siblings.size == self.siblings.index

    def _is_served(self) -> bool:
        return self._known.requests >= self._requests

    def _signs_of_work(self) -> list[tuple[int, int]]:
        return [(status.work, status.barrier) for status in [self.own, *self.others()]]

    def _why_cut(self, own: int, peer: int) -> str:
        if own != self.id or not self.is_member:
            return "went on"
        return self.membership.lost.get(peer, "")

    def _note_change(self, before: Known, after: Known) -> None:
        self.changes += announce_changes(before.log, after.log, self.address)
        if loss := own_loss(before.log, after.log, self.address):
            self.on_own_loss(*loss, bool(after.log.membership.members))
        if set(before.log.membership.members) - set(after.log.membership.members):
            for callback in self.on_loss:
                callback()

    def _note_tick(self) -> None:
        self.readings.tick()
        self.own.work += bool(self._working) and not self.own.waiting
        self.on_tick()


@contextmanager
def join_group(
    device: torch.device, limits: Limits, invitation: Invitation | None = None
) -> Iterator[Group]:
    with closing(find_environment(invitation)) as environment:
        group = Group(environment, device, limits)
        try:
            yield group
        except BaseException as error:
            group.leave(error)
            raise
        group.leave(None)
