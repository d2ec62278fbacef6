"""What `looseknit status` says, against what is known of a job on a virtual clock."""

import contextlib
import json

import pytest
import torch
from support.forked import Command
from support.sparse import command
from support.virtual import VirtualTeam, sleep
from support.workers import free_port, wait_until

import looseknit
from looseknit.cluster.control.pulse import PULSE_KEY, Pulse
from looseknit.status.screen import problems

SIZE = 1000


def train(rank, strategy, run=None):
    """Worker r takes r + 1 steps a second with a loss of r, and begins with weights of 9 + r."""
    model = torch.nn.ParameterList([torch.zeros(SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with looseknit.distribute(model, optimizer, strategy, run=run) as job:
        model[0].data.fill_(9 + rank)
        while job.step < 50 * (rank + 1):
            sleep(1 / (rank + 1))
            optimizer.step()
            job.show_loss(torch.tensor(rank + (-1) ** job.step * 1e-6))


@contextlib.contextmanager
def watched(strategy, run=None):
    def status():
        return Pulse.decode(team.hosts._coordinator.read(PULSE_KEY)).describe()

    with VirtualTeam(3) as team:
        workers = team.start_all(train, strategy, run)
        team.pass_time(20)
        yield team, workers, status


def column(rows, name):
    return [row[name] for row in rows]


def test_each_workers_step_loss_speed_and_distance():
    with watched(looseknit.strategies.Local(sync_every=1000)) as (_, workers, status):
        rows = status()["workers"]
        assert column(rows, "step") == pytest.approx([20, 40, 60], rel=0.25)
        assert column(rows, "loss") == pytest.approx([0, 1, 2], abs=1e-4)
        assert column(rows, "steps_per_second") == pytest.approx([1, 2, 3], rel=0.1)
        assert column(rows, "distance") == pytest.approx([0.1, 0, 0.1], abs=0.015)
        assert [worker.result() for worker in workers] == [None] * 3
        assert (status()["state"], column(status()["workers"], "step")) == (
            "finished",
            [50, 100, 150],
        )


def test_a_relayed_link_a_stuck_one_and_a_lost_worker_show():
    with watched("gossip") as (team, workers, status):
        links = status()["links"]
        assert len(links) == 6
        assert min(column(links, "mbit_s")) > 0
        assert not problems(status())
        team.hosts.cut(workers[1].host, workers[2].host)
        team.pass_time(8)
        assert {
            (link["to"], link["via"]) for link in status()["links"] if link["to"] * link["from"]
        } == {(1, 0), (2, 0)}
        team.hosts.partition([workers[2].host])
        team.pass_time(8)
        said = " ".join(problems(status()))
        assert "Worker 2 has not answered" in said
        assert 5 < status()["workers"][2]["silent_seconds"] < 11
        assert "The link from 2 to 0 has been stuck" in said
        assert "from 1 to 0" not in said
        team.pass_time(6)
        assert column(status()["workers"], "state") == [
            "training",
            "training",
            "was silent for 10 s",
        ]


def test_a_run_folder_has_it_while_the_job_runs_and_its_last_word_after(tmp_path, capsys):
    with watched("gossip", tmp_path) as (_, workers, _):
        assert len(json.loads((tmp_path / ".status.json").read_text())["links"]) == 6
        assert [worker.result() for worker in workers] == [None] * 3
    capsys.readouterr()
    command("status", tmp_path, "--live")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["The", "job", "has", "finished."]
    assert [row[:2] for row in rows[3:6]] == [["0", "50"], ["1", "100"], ["2", "150"]]
    assert not (tmp_path / ".status.json").exists()


def test_a_real_job_from_its_coordinator_and_its_folder_and_after_a_kill(tmp_path, capsys):
    def status(*where):
        command("status", *where, "--json")
        return json.loads(capsys.readouterr().out)

    def has_both_losses(where):
        return len(list(filter(None, column(status(where)["workers"], "loss")))) == 2

    address = f"--coordinator=127.0.0.1:{free_port()}"
    options = ["image", "digits", "--epochs=9999", "--workers=2", "--device=cpu"]
    command("status", address, code=1)
    with Command("train", *options, address, "--out", tmp_path):
        wait_until((tmp_path / ".status.json").exists)
        wait_until(lambda: has_both_losses(address) and has_both_losses(tmp_path), pause=0.2)
        command("status", address)
        assert "last swap" in capsys.readouterr().out
    wait_until(lambda: status(tmp_path)["state"] == "stopped", pause=0.2)


@pytest.mark.parametrize("where", [[], ["a", "--coordinator=b:1"], ["nowhere"], ["--invite=none"]])
def test_it_needs_one_place_that_exists(where):
    command("status", *where, code=2)
