import json
import os
import re
import shutil
import signal
import time
from html.parser import HTMLParser

import pytest
import torch
from support.commands import ROOT
from support.sparse import clicks, command, metrics, write_libsvm
from support.tracks import write_tracks
from support.workers import Team, run_workers, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import looseknit
from looseknit.report.history import read_history
from looseknit.strategies import AllReduce

SIZE = 1024


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if re.search("href|src", name)]

    def handle_data(self, data):
        self.text += data


def report(folder, *runs):
    command("report", *runs, "--out", folder / "report.html")
    return Page(folder / "report.html")


def one_vector():
    model = torch.nn.Linear(SIZE, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def uneven(rank, run, strategy):
    model, optimizer = one_vector()
    with looseknit.distribute(model, optimizer, strategy, run=run) as job:
        for _ in range(10):
            optimizer.zero_grad()
            time.sleep(0.1 * rank)
            job.model(torch.ones(SIZE)).backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("strategy", "each"), [("sgp", 4), ("allreduce", 4), (AllReduce(compression="fp16"), 2)]
)
def test_the_quick_worker_waits_and_bytes_are_counted(tmp_path, strategy, each):
    run_workers(2, uneven, tmp_path, strategy)
    quick, slow = (read_history(str(tmp_path)).workers[rank][-1] for rank in range(2))
    assert slow["computing"] >= 0.9
    assert quick["waiting"] > max(slow["waiting"], 0.5)
    assert quick["sent"] == slow["sent"] == pytest.approx(10 * each * SIZE, rel=0.15)


def apart(rank, run):
    model, optimizer = one_vector()
    with looseknit.distribute(model, optimizer, "local", run=run) as job:
        model.weight.data.fill_([3, 5][rank])
        job.record({"<b>loss</b>": torch.tensor(0.25), "broken": float("nan")})


def test_distance_is_from_the_mean_and_names_stay_text(tmp_path):
    run_workers(2, apart, run := tmp_path / "<script>$x^$")
    assert [w[-1]["distance"] for w in read_history(str(run)).workers.values()] == [0.25, 0.25]
    page = report(tmp_path, run)
    assert "<b>loss</b>" in page.text
    assert "<script>$x^$" in page.text
    assert not page.tags & {"script", "b", "link", "img"}
    assert all(link.startswith("#") for link in page.links)


def until_told(rank, run):
    model, optimizer = one_vector()
    with looseknit.distribute(model, optimizer, run=run, timeout=2) as job:
        while not (run / "enough").exists():
            optimizer.step()
            time.sleep(0.01)
        job.record({"loss": 1})


def test_a_death_and_a_return_show_while_the_run_goes_on(tmp_path):
    def events():
        known = (run / "activity.jsonl").exists() and read_history(str(run))
        return known and len(known.workers) == 2 and [event[1:] for event in known.events]

    with Team(2) as team:
        first, second = team.start_all(until_told, run := tmp_path / "run")
        wait_until(lambda: events() == [])
        os.kill(first.process.pid, signal.SIGKILL)  # it was the one that wrote
        wait_until(events)
        again = team.start(0, until_told, run)
        wait_until(lambda: (0, "joined") in events())
        page = report(tmp_path, run)
        (run / "enough").touch()
        second.result(), again.result()
    assert [worker for worker, _ in events()] == [0, 0]
    assert all(words in page.text for words in ("unfinished", "Worker 0 joined.", "MB sent"))
    spent = [reading["computing"] for reading in read_history(str(run)).workers[0]]
    assert spent == sorted(spent)


def test_a_pause_is_left_out_and_a_torn_line_passed_over(tmp_path):
    run = shutil.copytree(ROOT / "tests/runs/formats/1", tmp_path / "run")
    workers = {"0": {"process": "a", "step": 1, "computing": 1, "waiting": 0, "sent": 0}}
    times = [("a", 100), ("a", 110), ("b", 90_000), ("b", 90_005)]
    lines = [json.dumps({"time": time, "job": job, "workers": workers}) for job, time in times]
    (run / "activity.jsonl").write_text("\n".join([*lines, '{"time": 9']))
    history = read_history(str(run))
    assert [reading["seconds"] for reading in history.workers[0]] == [0, 10, 11, 16]
    assert history.events == [(11, None, "resumed")]


def test_old_news_of_a_worker_is_passed_over(tmp_path):
    run = shutil.copytree(ROOT / "tests/runs/formats/1", tmp_path / "run")
    entries = ({"process": "a", "computing": n, "waiting": 0, "sent": 0} for n in (0, 2, 1, 3))
    lines = (json.dumps({"time": 9, "job": "a", "workers": {"0": entry}}) for entry in entries)
    (run / "activity.jsonl").write_text("\n".join(lines))
    assert [reading["computing"] for reading in read_history(str(run)).workers[0]] == [0, 2, 3]


def test_runs_of_every_kind_and_format_share_a_page(tmp_path):
    runs = [path.parent for path in (ROOT / "tests").glob("*/formats/**/config.json")]
    page = report(tmp_path, *runs)
    assert len(runs) > 8
    assert all(words in page.text for words in (*map(str, runs), "accuracy", "auc", "train_loss"))
    assert "epoch 3, kept" in page.text
    command("report", runs[0], "--out", runs[0] / "config.json", code=2)
    command("report", tmp_path, code=2)


@pytest.mark.parametrize("start", ["train tracks", "fed simulate tracks", "train fm"])
def test_tensorboard_reads_the_metrics(tmp_path, start):
    data = (
        write_tracks(tmp_path / "a")
        if "fm" not in start
        else write_libsvm(tmp_path / "a", *clicks(200))
    )
    options = ["--rounds=3" if "fed" in start else "--epochs=3", "--tensorboard", "--overwrite"]
    for _ in range(2):
        command(*start.split(), data, *options, "--out", run := tmp_path / "run")
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train_loss")
    assert [scalar.step for scalar in logged] == [1, 2, 3]
    assert [scalar.value for scalar in logged] == pytest.approx(metrics(run, "train_loss"))
