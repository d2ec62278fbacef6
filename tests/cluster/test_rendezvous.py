import dataclasses
import socket
from contextlib import closing

import pytest
from support.virtual import VirtualTeam, sleep

from looseknit.cli.workers import _is_new_attempt
from looseknit.cluster.control.attempts import AttemptRoll, was_attempted
from looseknit.cluster.control.rendezvous import Rendezvous
from looseknit.cluster.control.torch_store import TorchStoreCoordinator, serve
from looseknit.cluster.environment import Environment, given_environment
from looseknit.cluster.limits import Limits
from looseknit.cluster.runtime import ThreadRuntime
from looseknit.errors import WorkerLostError


def meet_under_torchrun(rank, attempt, delay):
    sleep(delay)
    environment = dataclasses.replace(given_environment.get(), shares_scope=True)
    is_again = was_attempted(environment.coordinator)
    return is_again, Rendezvous(environment, Limits(patience=20)).gather("attempt", attempt)


@pytest.mark.parametrize("delays", [(0, 0, 0), (0, 3, 6), (6, 3, 0)])
def test_each_of_torchruns_attempts_meets_only_itself(delays):
    with VirtualTeam(3) as team:

        def attempt(name, ranks):
            workers = [team.start(r, meet_under_torchrun, name, delays[r]) for r in ranks]
            return [worker.outcome() for worker in workers]

        for outcome in attempt("a", [0, 2]):
            assert isinstance(outcome, WorkerLostError)
            assert "Worker 1 did not start within 20 s" in str(outcome)
        assert attempt("b", range(3)) == [(False, dict.fromkeys(range(3), "b"))] * 3
        assert attempt("c", range(3)) == [(True, dict.fromkeys(range(3), "c"))] * 3


def test_a_host_that_counts_no_restart_still_knows_not_to_overwrite_the_run(monkeypatch):
    store = serve(socket.create_server(("127.0.0.1", 0)))
    place = dict(RANK=1, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=store.port)
    place |= dict(TORCHELASTIC_RUN_ID="a", TORCHELASTIC_USE_AGENT_STORE=True)
    for name, value in (place | dict(TORCHELASTIC_RESTART_COUNT=0)).items():
        monkeypatch.setenv(name, str(value))
    assert not _is_new_attempt()
    assert AttemptRoll(TorchStoreCoordinator(store), "0/0", rank=0, size=1).sign()
    assert _is_new_attempt()


def test_texts_longer_than_the_store_takes_come_back_whole():
    store, long = serve(socket.create_server(("127.0.0.1", 0))), "aé" * (3 << 20)
    coordinator = TorchStoreCoordinator(store)
    with closing(Environment(0, 1, ThreadRuntime(), coordinator, None)) as environment:
        coordinator.put("key", long)
        coordinator.append("key", "short")
        coordinator.append("key", long + "!")
        is_whole = coordinator.read("key") == f"{long}short{long}!"
        is_gathered = Rendezvous(environment, Limits()).gather("value", long) == {0: long}
    assert (is_whole, is_gathered) == (True, True)
