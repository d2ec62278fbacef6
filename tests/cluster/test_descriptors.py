"""A low limit of open files is raised, or named."""

import resource

import pytest
from support.forked import looseknit

from looseknit import UsageError
from looseknit.cluster.descriptors import make_room

# Worker 1 uses up its descriptors, and then its connections break.
LEAKING = """
import contextlib, os, resource, socket, time, torch, looseknit
from looseknit.cluster.transport.forks import open_sockets
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with looseknit.distribute(model, optimizer) as job:
    job.sum(1)
    if job.rank == 1:
        calls = [socket.socket(fileno=os.dup(fd)) for fd in open_sockets()]
        calls = [call for call in calls if call.proto == socket.IPPROTO_TCP]
        calls = [c for c in calls if not c.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for call in calls:
            call.shutdown(socket.SHUT_RDWR)
    while job.sum(1) == 2:
        time.sleep(0.05)
"""


@pytest.fixture
def limits(monkeypatch):
    """A stand-in, since a hard limit cannot be raised again."""
    held = [0, 0]
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(held))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: held.__setitem__(slice(2), new))
    return held


@pytest.mark.parametrize(
    ("before", "after"),
    [((1024, 4096), 4096), ((1024, resource.RLIM_INFINITY), 65536), ((10**6, 10**6), 10**6)],
)
def test_the_soft_limit_is_raised_and_never_lowered(limits, before, after):
    limits[:] = before
    make_room(peers=255, served=256)
    assert limits == [after, before[1]]


def test_a_hard_limit_that_is_too_low_is_named(limits):
    limits[:] = 1024, 1024
    with pytest.raises(UsageError, match=r"256 workers needs \d+ open files .* limit is 1024"):
        make_room(served=256)


def test_a_worker_that_runs_out_fails_the_job_and_says_why(tmp_path):
    (script := tmp_path / "script.py").write_text(LEAKING)
    said = looseknit("launch", "--workers=2", script, code=1).stderr
    assert said.splitlines()[-1].startswith("looseknit: Worker 1 has run out of open files")
