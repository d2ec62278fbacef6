"""`support.workers` on a virtual clock: the workers are threads of the test, and waits are free."""

import random
import signal
import time

from simulated.hosts import Hosts

from looseknit.cluster.environment import given_environment

_LONGEST = 2000


def sleep(seconds):
    (given.runtime if (given := given_environment.get()) else time).sleep(seconds)


def now():
    return (given.runtime if (given := given_environment.get()) else time).monotonic()


class VirtualWorker:
    def __init__(self, team, host):
        self.host, self._team = host, team

    def signal(self, number):
        process = self.host.process
        effects = {signal.SIGSTOP: process.freeze, signal.SIGCONT: process.thaw}
        (effects | {signal.SIGKILL: lambda: self._team.hosts.kill(self.host)})[number]()

    def outcome(self):
        self._team.wait_until(lambda: self.host.process.is_dead)
        return self.host.outcome

    def result(self):
        if isinstance(outcome := self.outcome(), BaseException):
            raise AssertionError("a worker failed") from outcome
        return outcome


class VirtualTeam:
    def __init__(self, size):
        self.size, self.hosts = size, Hosts(size, random.Random(0))
        self._running = self.hosts.running()

    def start(self, rank, function, *args):
        return VirtualWorker(self, self.hosts.start(rank, lambda: function(rank, *args)))

    def start_all(self, function, *args):
        return [self.start(rank, function, *args) for rank in range(self.size)]

    def wait_until(self, condition):
        world = self.hosts.world
        world.run(lambda: condition() or world.now > _LONGEST)
        if world.error:
            raise world.error
        assert condition(), "waited in vain"

    def pass_time(self, seconds):
        world = self.hosts.world
        world.at(end := world.now + seconds, lambda: None)
        self.wait_until(lambda: world.now >= end)

    def __enter__(self):
        self._running.__enter__()
        return self

    def __exit__(self, *error):
        print("\n".join(self.hosts.trace))
        return self._running.__exit__(*error)


def run_virtual(size, function, *args):
    with VirtualTeam(size) as team:
        return [worker.result() for worker in team.start_all(function, *args)]
