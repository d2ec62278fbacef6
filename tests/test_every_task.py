"""No task has code for a strategy, and no strategy for a task."""

import itertools

import pytest
from support.cases import usually
from support.commands import ROOT
from support.federation import write_rows
from support.language import TINY, write_rhymes
from support.pictures import colour_folders
from support.sparse import command, summary
from support.tables import write_patients
from support.texts import write_reviews, write_tiny_bert
from support.tracks import write_tracks
from support.workers import STRATEGIES, run_workers

TASKS, WAYS = ["image", "text", "lm", "table", "tracks", "own"], [*STRATEGIES, "federated"]
# Each task under the default and in a federation, and each other strategy with some task.
USUAL = [*itertools.product(TASKS, ["gossip", "federated"]), *zip(itertools.cycle(TASKS), WAYS[1:])]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Each one's arguments, and what shows that it has learned."""
    folder = tmp_path_factory.mktemp("data")
    text = [write_reviews(folder / "a.csv", 128), "--model", write_tiny_bert(folder / "bert")]
    tracks = [write_tracks(folder / "b.csv", agents=9, points=30), "--observe=4", "--horizon=6"]
    lm = [write_rhymes(folder / "e.jsonl", 48), *TINY, "--vocab-size=257", "--batch-size=4"]
    own = [ROOT / "examples/own_task.py:Rows", write_rows(folder / "c.txt", 200, seed=0)]
    return {
        "image": (["image", colour_folders(folder / "d"), "--batch-size=4", "--lr=0.01"], accurate),
        "text": (["text", *text, "--lr=0.005", "--batch-size=8"], accurate),
        "lm": (["lm", *lm], lambda s: s["bits_per_byte"] < 3.5),  # its letters alone take 4
        "table": (["table", write_patients(folder / "f.csv", 128), "--lr=0.03"], accurate),
        "tracks": (["tracks", *tracks, "--batch-size=16"], lambda s: s["ade"] < 0.9 * s["cv_ade"]),
        "own": ([*own, "--batch-size=16"], accurate),
    }


def accurate(scores):
    return scores["accuracy"] > 0.8


def train(rank, *arguments):
    command("train", *arguments)


@pytest.mark.parametrize(("task", "way"), usually(itertools.product(TASKS, WAYS), *USUAL))
def test_every_dense_task_learns_in_every_way(tasks, task, way, tmp_path):
    arguments, has_learned = tasks[task]
    arguments = [*arguments, "--device=cpu", "--out", tmp_path]
    if way == "federated":
        command("fed", "simulate", *arguments, "--clients=2", "--rounds=4", "--local-epochs=2")
    else:
        run_workers(2, train, *arguments, "--epochs=6", "--strategy", way)
        assert (summary(tmp_path)["workers"], summary(tmp_path)["strategy"]) == (2, way)
    assert has_learned(summary(tmp_path)), summary(tmp_path)
