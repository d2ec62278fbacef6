"""Real workers and launchers through a real hub."""

import asyncio
import contextlib
import json
import math
import os
import random
import shutil
import signal
import time

import hub_faults
import nats
import pytest
import torch
from support.forked import Command, looseknit
from support.hubs import Tap, at, needs_server, running_hub
from support.sparse import command
from support.workers import STRATEGIES, Team, Worker, wait_until

from looseknit import distribute
from looseknit.cluster.control.nats import NatsCoordinator
from looseknit.cluster.hub import subjects
from looseknit.cluster.hub.connection import HubConnection
from looseknit.cluster.hub.invitation import find_invitation
from looseknit.hub.server import LONGEST_MESSAGE

pytestmark = needs_server

MARK = 1234.5678
UNTIL_TOLD = """
import sys, time, torch, looseknit
from pathlib import Path
place, model = Path(sys.argv[1]), torch.nn.Linear(20, 20)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with looseknit.distribute(model, optimizer, run=place / sys.argv[2]) as job:
    while not (place / "end").exists() or job.step < 0:
        (loss := job.model(torch.randn(20)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        job.show_loss(loss)
        (place / f"trains{job.rank}").touch()
        time.sleep(0.05)
print(f"{job.rank} {model.weight.sum().item()}\\n", end="")
"""


@contextlib.contextmanager
def by_hand(function, invitations, *arguments):
    """With no MASTER_ADDR."""
    with Team(len(invitations), holds_store=False) as team:
        for rank, invitation in enumerate(invitations):
            place = {"RANK": rank, "WORLD_SIZE": len(invitations)}
            team._workers.append(Worker(place, function, (invitation, *arguments)))
        yield team._workers


def launch(stack, place, invitation, name, *options):
    (script := place / "script.py").write_text(UNTIL_TOLD)
    return stack.enter_context(
        Command("launch", "--invite", invitation, *options, script, place, name)
    )


def status(capsys, *where):
    command("status", *where, "--json")
    return json.loads(capsys.readouterr().out)


def push_own_weight(rank, invitation):
    means = {}
    for strategy in (name for name in STRATEGIES if name not in ("allreduce", "diloco")):
        model = torch.nn.ParameterList([torch.zeros(4), torch.full([20_000], MARK)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        with distribute(model, optimizer, strategy, invite=invitation):
            for _ in range(4):
                model[0].grad = -torch.eye(4)[rank]
                optimizer.step()
        means[strategy] = model[0].tolist()
    return means


def test_each_strategy_keeps_the_mean_and_the_wire_shows_no_weights(tmp_path):
    with running_hub(tmp_path) as hub, contextlib.closing(Tap(hub.listen)) as tap:
        invitations = [at(hub.invite(name), tap.address) for name in "aabc"]
        with by_hand(push_own_weight, invitations) as workers:
            first, *others = (worker.result() for worker in workers)
    assert others == [first] * 3
    assert first == {name: pytest.approx([1] * 4, abs=1e-4) for name in first}
    assert len(tap.captured) > 1_000_000
    assert torch.full([2], MARK).numpy().tobytes() not in tap.captured


def test_workers_of_one_host_do_not_talk_through_the_hub(tmp_path):
    with running_hub(tmp_path) as hub, contextlib.closing(Tap(hub.listen)) as tap:
        invitation = at(hub.invite("a"), tap.address)
        with by_hand(push_own_weight, [invitation] * 2) as workers:
            assert workers[0].result() == workers[1].result()
    assert len(tap.captured) < 400_000  # sgp alone sends 640,000


def test_one_job_after_another_with_a_resume_and_no_secret_left_behind(tmp_path):
    def train(name, *arguments):
        return Command(*arguments, "--invite", hub.invite(name), "--json")

    def both(make):
        with make("a") as one, make("b") as other:
            ends = [host.ending() for host in (one, other)]
        assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1
        assert json.loads(ends[0].stdout)["workers"] == 2
        return "".join(end.stdout + end.stderr for end in ends)

    options = ["image", "digits", "--epochs=1", "--strategy=diloco", "--device=cpu"]
    with running_hub(tmp_path) as hub:
        with Command("launch", "--invite", hub.invite("c"), "--hosts=2", __file__) as impatient:
            wait_until(lambda: "Waiting" in impatient.stderr)
            time.sleep(1)  # it has signed, and must not count in the job that follows
        said = both(
            lambda name: train(name, "train", *options, "--hosts=2", "--out", tmp_path / name)
        )
        for name in "ab":
            (tmp_path / name / "model.safetensors").unlink()
        said += both(lambda name: train(name, "resume", tmp_path / name))
        secret = hub.invite("a").split(":")[2][:20]
    files = (path for path in (tmp_path / "a").rglob("*") if path.is_file())
    assert secret not in said
    assert not any(secret.encode() in path.read_bytes() for path in files)


async def misbehave(invitation, addresses):
    """Noise, packets that are well framed but false, and one that is too long."""
    connection, chance = HubConnection(invitation), random.Random(0)
    await connection.open(10)
    for address in addresses:
        subject = subjects.packets(address, f"x.{invitation.member}")
        await connection._client.publish(subject, b"noise")
        claim = bytes([2, len(addresses[0])]) + addresses[0].encode()  # to be another's relay
        for start in (b"", b"\0", b"\1", claim):
            for size in (0, 9, 43, 200):
                connection.publish(subject, [start, chance.randbytes(size)])
    await asyncio.sleep(0.2)
    with pytest.raises(nats.errors.MaxPayloadError):
        await connection._client.publish(subject, bytes(LONGEST_MESSAGE + 1))
    await connection.close()


def addresses_in(hub):
    with contextlib.closing(NatsCoordinator(find_invitation(hub.invite("z")), 10)) as store:
        return [json.loads(line)[1] for line in store.read("job/1/0/0/addresses").splitlines()]


def test_a_job_outlives_its_hub_a_nat_noise_and_a_revoked_majority(tmp_path, capsys):
    def all_mix(ranks):
        found = status(capsys, "--invite", hub.invite("z"))
        ages = {link["to"]: link["last_swap_seconds"] for link in found["links"]}
        is_fresh = found["time"] > since + 2 and not found["problems"]
        time.sleep(0.2)
        return is_fresh and set(ages) == ranks and all(age is not None for age in ages.values())

    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(running_hub(tmp_path))
        tap = stack.enter_context(contextlib.closing(Tap(hub.listen)))
        kept = launch(stack, tmp_path, at(hub.invite("a"), tap.address), "a", "--hosts=2")
        revoked = launch(stack, tmp_path, hub.invite("b"), "b", "--hosts=2", "--workers=3")
        wait_until(lambda: len(list(tmp_path.glob("trains*"))) == 4)
        late = launch(stack, tmp_path, hub.invite("c"), "c", "--hosts=2")
        asyncio.run(misbehave(find_invitation(hub.invite("z")), addresses_in(hub)))
        tap.forget()
        wait_until(lambda: "answers again" in kept.stderr)
        assert "Add --join" in late.ending(2).stderr

        hub.kill()
        wait_until(lambda: "stuck" in str(status(capsys, tmp_path / "a")["problems"]), pause=0.2)
        hub.start().wait()
        since = time.time()
        wait_until(lambda: all_mix({0, 1, 2, 3}))
        assert "left out" not in kept.stderr + revoked.stderr

        command("invite", hub.folder, "b", "--revoke")
        assert "revoked" in revoked.ending(1).stderr.splitlines()[-1]
        newcomer = launch(stack, tmp_path, hub.invite("c"), "c", "--join", "--max-restarts=1")
        wait_until((tmp_path / "trains4").exists)
        os.kill(newcomer.worker(4), signal.SIGKILL)
        wait_until(lambda: kept.stderr.count("Worker 4 has joined") == 2)
        (tmp_path / "end").touch()
        ends = [kept.ending(), newcomer.ending()]
        assert status(capsys, "--invite", hub.invite("z"))["state"] == "finished"
    assert len({end.stdout.split()[1] for end in ends}) == 1
    assert "Worker 4 died" in ends[0].stderr
    assert "sends malformed messages" in ends[0].stderr
    assert "Traceback" not in ends[0].stderr + ends[1].stderr
    assert [(tmp_path / name / "model.safetensors").exists() for name in "abc"] == [
        True,
        False,
        True,
    ]


def test_doctor_measures_the_links_through_it(tmp_path):
    with running_hub(tmp_path) as hub:
        doctor = ["doctor", "--hosts=2", "--invite"]
        with Command(*doctor, hub.invite("a")) as other:
            found = looseknit(*doctor, hub.invite("b"), "--json")
            assert "reach each other" in other.ending().stdout
    assert [(link["from"], link["to"]) for link in json.loads(found.stdout)["links"]] == [
        (0, 1),
        (1, 0),
    ]


@pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("nft") and shutil.which("conntrack")),
    reason="needs root, nftables and conntrack",
)
def test_hosts_behind_real_nats_that_forget_their_connections():
    """`benchmarks/hub_faults.py` times this, and the faults of the hub."""
    outcome = hub_faults.play(hub_faults.forget_connections, seconds=0, tail=10)
    assert (outcome.finishers, outcome.models) == (3, 1), outcome.logs
    assert outcome.mixing_after < math.inf
