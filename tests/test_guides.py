"""The tutorial and the guides work as they are written. SLURM's is in cluster/test_slurm.py."""

import ast
import re
import signal

import pytest
from support.commands import ROOT
from support.federation import assert_same_weights
from support.guides import Reader, files_of
from support.hubs import needs_server
from support.sparse import metrics, summary
from support.workers import wait_until


def last_number(text):
    return float(text.split()[-1])


def test_the_tutorials_job_survives_a_kill_and_a_stop(tmp_path):
    def await_epoch(launcher, workers):
        before = len(launcher.stdout)
        wait_until(lambda: f"workers {workers}," in launcher.stdout[before:])

    def epochs(launcher):
        return [int(number) for number in re.findall(r"epoch (\d+)", launcher.stdout)]

    with Reader("tutorial.md", tmp_path) as reader:
        assert last_number(reader.run("alone.py")) > 0.8
        together = re.findall(r"accuracy (0\.\d{3})", reader.run("together.py"))
        assert float(together[0]) > 0.8
        assert together == together[:1] * 2

        first, _ = reader.start("run-a", saying="Waiting"), reader.start("run-b")
        await_epoch(first, workers=2)
        reader.repeat("status", until=lambda table: table.count("training") == 2)
        reader.run("kill -9")
        await_epoch(first, workers=1)
        second = reader.start("--join")
        await_epoch(first, workers=2)
        first.send_signal(signal.SIGINT)
        for launcher in (first, second):
            launcher.ending(128 + signal.SIGINT)

        again, _ = reader.start("run-a", saying="Waiting"), reader.start("run-b")
        await_epoch(again, workers=2)
        reader.run("wait")
        again.ending()
        assert epochs(first) == list(range(1, len(epochs(first)) + 1))
        assert epochs(again)[0] - epochs(first)[-1] in (0, 1)
        assert last_number(reader.run("use.py")) > 0.8
        reader.finish()


def test_the_language_model_guide_trains_exports_and_tunes(tmp_path):
    with Reader("lm.md", tmp_path) as reader:
        assert reader.run("generate") == reader.run("write.py")
        reader.finish()
    assert summary(tmp_path / "gpt")["perplexity"] < 512 / 2  # guessing gives the vocabulary's size
    assert summary(tmp_path / "gpt")["workers"] == summary(tmp_path / "federated")["clients"] == 2
    assert (tmp_path / "tuned/model.safetensors").exists()


@needs_server
def test_two_laptops_train_through_a_hub(tmp_path):
    with Reader("internet.md", tmp_path) as reader:
        hub = reader.start("looseknit hub", saying="ready")
        for laptop in [reader.start("home-run"), reader.start("office-run")]:
            laptop.ending()
        reader.finish()
        hub.send_signal(signal.SIGINT)
        hub.process.join(30)
    assert_same_weights(tmp_path / "home-run", tmp_path / "office-run", tolerance=0)
    assert summary(tmp_path / "home-run")["workers"] == 2


def test_three_hospitals_get_one_model_and_their_records(tmp_path):
    sites = ["oslo", "lima", "pune"]
    with Reader("consortium.md", tmp_path) as reader:
        server = reader.start("fed serve", saying="Listening")
        for party in [*(reader.start(f"{site}.csv") for site in sites), server]:
            party.ending()
        reader.finish()
    assert summary(tmp_path / "run")["sites_auc"] > 0.9
    for site in sites:
        assert_same_weights(tmp_path / "run", tmp_path / f"site-{site}", tolerance=0)
        record = (tmp_path / f"site-{site}/record.txt").read_text()
        assert (record.count(" joined "), record.count("Secure sum: yes")) == (1, 1)


def test_the_own_loops_learn(tmp_path):
    with Reader("own-loop.md", tmp_path) as reader:
        assert last_number(reader.run("own_loop.py")) > 0.85
        assert last_number(reader.run("resumable_loop.py")) < 0.5  # a loss
        reader.finish()
    assert (tmp_path / "run/model.safetensors").exists()


def test_the_simulated_federations_learn(tmp_path):
    with Reader("federated.md", tmp_path) as reader:
        assert last_number(reader.run("simulate.py")) > 0.8
        reader.finish()
    assert metrics(tmp_path / "run", "round") == [1, 2, 3]


@pytest.mark.parametrize("page", ["own-loop.md", "slurm.md"])
def test_a_pages_scripts_are_those_in_the_examples_folder(page):
    scripts = files_of(page)
    assert scripts
    for name, code in scripts.items():
        assert (ROOT / "examples" / name).read_text().endswith(code.partition(f"# {name}\n")[2])


def strings_in(file):
    """With a gap for each value that is put in."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    files = [file for file in (ROOT / "src").rglob("*.py") if "fm" not in file.parts[-3:]]
    source = "\0".join(text for file in files for text in strings_in(file))
    quoted = re.findall(r"^### (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    patterns = {q: "[^\0]*".join(map(re.escape, q.strip("…").split("…"))) for q in quoted}
    assert len(quoted) > 40
    assert [quote for quote in quoted if not re.search(patterns[quote], source)] == []
