"""Runs a job's workers on this machine: what to do when one dies, or a signal comes."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from looseknit.cluster import slurm
from looseknit.cluster.hub.invitation import INVITE_VARIABLE
from looseknit.cluster.limits import PATIENCE_SECONDS, SILENCE_SECONDS, START_SECONDS
from looseknit.cluster.reports import Briefing, Death
from looseknit.errors import LooseknitError, UsageError
from looseknit.launching.crew import Crew, Process
from looseknit.launching.environment import environment_of
from looseknit.launching.hosts import Hosts, HostStatus
from looseknit.launching.settings import LaunchSettings
from looseknit.launching.verdict import (
    StoppedError,
    crash_for_good,
    failure_after_finish,
    why_unfinished,
)

log = logging.getLogger(__name__)

_POLL = 0.02
_SAVING_SECONDS = 300.0  # after a signal
_FAILING_SECONDS = 60.0  # once the job has failed, for the workers to save and to say why
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def launch(
    command: Sequence[str],
    settings: LaunchSettings,
    prefix_logs: bool = True,
    start_seconds: float = START_SECONDS,
) -> None:
    """Run `command` in each worker. Returns if the job finished, and otherwise raises why not."""
    settings.check()
    is_silent = not settings.model_fields_set & {"invite", "hosts", "join"}
    if is_silent and settings.invitation():
        raise UsageError(
            f"{INVITE_VARIABLE} is set, so say how many machines start the job with --hosts, or "
            "give --join. To train without the hub, unset it."
        )
    if (
        not settings.join
        and settings.hosts == 1
        and (settings.min_workers or 1) > (settings.workers or 1)
    ):
        raise UsageError(f"--min-workers is {settings.min_workers}. Lower it, or raise --workers.")
    with contextlib.closing(Hosts(settings, start_seconds)) as hosts:
        with contextlib.closing(Crew(command, prefix_logs)) as crew:
            launcher = _Launcher(settings, hosts, crew)
            with launcher.catching_signals():
                launcher.run()
        error = launcher.error()
    if isinstance(error, StoppedError) and hosts.coordinates and launcher.can_resume:
        slurm.requeue_after(error.exit_code - 128)
    if error:
        raise error


class _Launcher:
    def __init__(self, settings: LaunchSettings, hosts: Hosts, crew: Crew) -> None:
        self._settings, self._hosts, self._crew, self._own = settings, hosts, crew, hosts.own
        self._ended: list[Process] = []
        """In this attempt."""
        self._deaths = 0
        self._signals: list[int] = []
        self._stop = 0
        self._lock_step = self._aborted = self._has_said = False
        self._advice: str | None = None
        self._patience = PATIENCE_SECONDS
        self._deadline = float("inf")
        """For workers that were told to stop."""
        self._failed_at: float | None = None
        self._owed: set[int] = set()
        """Ranks whose restart has been paid for, and has yet to bring them back."""

    @property
    def can_resume(self) -> bool:
        """Whether training has begun, with a run folder to save in."""
        return bool(self._advice)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: FrameType | None) -> None:
            self._signals.append(number)

        watched = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, note) for number in watched}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self) -> None:
        self._start_all()
        self._hosts.open()
        while True:
            while self._crew.running:
                self._watch()
            if not self._await_next_attempt():
                return
            log.warning("Starting the job again, from its last checkpoint if it has one.")
            self._ended, self._owed, self._failed_at = [], set(), None
            self._own.again, self._own.failed, self._own.busy = False, False, True
            self._own.attempt += 1
            self._start_all()

    def error(self) -> LooseknitError | None:
        stop = 0 if self._aborted else self._stopped_by()
        if (finishers := self._hosts.finishers()) is None:
            seat, advice = self._hosts.seat, self._advice
            if advice and stop and (seat.host or len(seat.plan) > 1):
                advice += "\nDo so on every machine, or add --join if the others still train."
            return why_unfinished(self._ended, stop, advice)
        return failure_after_finish(self._ended, stop) or crash_for_good(self._ended, finishers)

    def _stopped_by(self) -> int:
        """A worker that left on a signal did not stop the job, if others outlasted it."""
        return self._stop or (self._ended[-1].said.get("stopped", 0) if self._ended else 0)

    def _watch(self) -> None:
        time.sleep(_POLL)
        self._hear_hosts()
        for process in list(self._crew.running):
            for report in process.look():
                if "began" in report:
                    self._owed.discard(process.rank)
                    self._say_where_it_stands()
                    self._own.began, self._own.finished = True, None
                    self._hosts.is_starting = False
                    self._lock_step, self._advice = report["lock_step"], report["advice"]
                    self._patience = report["patience"]
                self._own.finished = report.get("finished", self._own.finished)
        while ended := next((each for each in self._crew.running if each.code is not None), None):
            self._crew.bury(ended)
            self._ended.append(ended)
            if ended.address and ended.code:
                self._hosts.finder.announce_end(ended.address)
            if ended.code:
                self._on_failure(ended)
        for process in self._crew.running:
            if self._is_in_the_way(process):
                process.send(signal.SIGKILL)

    def _say_where_it_stands(self) -> None:
        """Only the leader logs the job's progress, so another host would look stuck."""
        if (seat := self._hosts.seat).host and not self._has_said:
            self._has_said, first, last = True, seat.ranks[0], seat.ranks[-1]
            own = f"worker {first}" if first == last else f"workers {first} to {last}"
            log.info("This machine trains as %s. `looseknit status` shows the progress.", own)

    def _hear_hosts(self) -> None:
        for other in self._peers():
            self._own.began |= other.began
            if other.stop and not self._stop:
                self._stop_workers(other.stop, signal.SIGTERM)
        failed = any(host.failed for host in [self._own, *self._peers()])
        failed = failed and not self._hosts.finishers()
        self._failed_at = (self._failed_at or time.monotonic()) if failed else None
        while self._signals:
            number = self._signals.pop(0)
            if self._stop and number == signal.SIGINT:  # pressed again
                self._deadline = 0.0
            elif not self._stop:
                # Elsewhere, ending the launcher only takes its machine out of the job.
                if self._hosts.coordinates or number == signal.SIGUSR1:
                    self._own.stop = number
                pressed = number == signal.SIGINT and self._hosts.coordinates
                self._stop_workers(number, signal.SIGINT if pressed else signal.SIGTERM)

    def _on_failure(self, process: Process) -> None:
        kind, over = process.said.get("kind"), self._hosts.finishers() or self._stop
        was_cut_short = "stopped" not in process.said and not over
        ranks = self._end_replica_of(process) if was_cut_short else [process.rank]
        returns = was_cut_short and "returns" in process.said
        died = was_cut_short and kind is None and not returns
        self._deaths += died
        may_restart = returns or (died and self._deaths <= self._settings.max_restarts)
        others_go_on = self._crew.running or any(other.busy for other in self._peers())
        restart = may_restart and bool(others_go_on) and not self._lock_step
        self._owed |= {process.rank} if may_restart else set()
        for rank in () if restart else ranks:
            self._hosts.announce(Death(rank, process.cause))
        if died and not restart and others_go_on and self._own.began:
            log.warning("Worker %d %s.", process.rank, process.cause)
        if restart:
            self._restart(process, ranks)
        elif kind == "lost" or (died and self._lock_step):
            self._own.failed = True
        elif not over and (kind == "usage" or (died and self._fails_to_start(process))):
            self._aborted = True
            self._stop_workers(signal.SIGTERM, signal.SIGTERM)

    def _end_replica_of(self, process: Process) -> Sequence[int]:
        """Returns its ranks."""
        size = self._settings.replica_size
        ranks = range(first := process.rank - process.rank % size, first + size)
        siblings = [other for other in self._crew.running if other.rank in ranks]
        self._crew.kill(siblings)
        for address in filter(None, (sibling.address for sibling in siblings)):
            self._hosts.finder.announce_end(address)
        return ranks

    def _restart(self, process: Process, ranks: Sequence[int]) -> None:
        whom = "it" if len(ranks) == 1 else "its replica"
        if fate := process.said.get("returns"):
            log.warning("%s Restarting %s, to join again.", fate, whom)
        else:
            log.warning(
                "Worker %d %s. Restarting %s (%d of %d).",
                *(process.rank, process.cause, whom, self._deaths, self._settings.max_restarts),
            )
        for rank in ranks:
            self._start(rank, process.life + 1)

    def _fails_to_start(self, process: Process) -> bool:
        """An error before training begins is a bug, and not the machine's bad luck."""
        return not self._own.began and (process.code or 0) > 0

    def _is_in_the_way(self, process: Process) -> bool:
        finished, frozen = self._hosts.finishers(), process.frozen_for()
        if "returns" in process.said or (finished is not None and process.rank not in finished):
            return True
        if self._failed_at and (frozen or time.monotonic() > self._failed_at + _FAILING_SECONDS):
            return True
        # While any other runs, it may be waiting for the frozen in its script's next job.
        is_over = finished is not None and not any(other.busy for other in self._peers())
        all_frozen_for = min(other.frozen_for() for other in self._crew.running)
        longest = SILENCE_SECONDS if is_over else self._patience
        return time.monotonic() > self._deadline or all_frozen_for > longest

    def _stop_workers(self, reason: int, number: int) -> None:
        self._stop = reason
        self._deadline = min(self._deadline, time.monotonic() + _SAVING_SECONDS)
        for process in self._crew.running:
            process.popen.send_signal(number)  # not to its loaders, which it needs until it saves
            process.send(signal.SIGCONT)

    def _await_next_attempt(self) -> bool:
        """Wait for the other hosts, if this one holds the store or may be needed again."""
        own, hosts = self._own, self._hosts
        own.again = bool(self._owed) and not hosts.finishers() and not self._stop
        own.busy, hosts.pulse_at = False, time.monotonic()

        def is_needed() -> bool:
            may_restart = self._settings.max_restarts and not self._stop and not hosts.finishers()
            return hosts.coordinates or bool(may_restart)

        while is_needed() and time.monotonic() < self._deadline:
            # A host that has died is busy for good, but then the job ends, and its pulse with it.
            has_ended = hosts.finishers() or (self._stop and hosts.all_workers_have_left)
            longest = SILENCE_SECONDS if has_ended else _FAILING_SECONDS
            is_over = time.monotonic() - hosts.pulse_at > longest
            if is_over or not any(other.busy for other in self._peers()):
                break
            time.sleep(_POLL)
            self._hear_hosts()
        self._hear_hosts()
        wanted = own.again or any(o.again or o.attempt > own.attempt for o in hosts.others())
        stopped = self._stopped_by()
        return wanted and not hosts.finishers() and not stopped and hosts.all_founders_are_ready()

    def _peers(self) -> list[HostStatus]:
        return [other for other in self._hosts.others() if other.attempt == self._own.attempt]

    def _start_all(self) -> None:
        self._hosts.is_starting = not self._settings.join
        for rank in self._hosts.seat.ranks:
            self._start(rank, life=0)

    def _start(self, rank: int, life: int) -> None:
        hosts, settings = self._hosts, self._settings
        briefing = Briefing(
            *(os.getpid(), sum(hosts.seat.plan), life, settings.min_workers, hosts.seat.job),
        )
        if (size := settings.replica_size) > 1:
            store = f"{self._crew.folder}/{self._own.attempt}-{rank // size}-{life}"
            briefing = briefing._replace(replica_size=size, replica_store=store)
        self._crew.start(rank, environment_of(rank, hosts), briefing)
