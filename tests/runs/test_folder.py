import json
import shutil
from pathlib import Path

import pytest

from looseknit import UsageError
from looseknit.runs.folder import FORMAT_VERSION, RunFolder
from looseknit.training.settings import MachineSettings
from looseknit.training.trained import Trained

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_opens_and_scores_as_it_did(version, device):
    folder = RunFolder(FORMATS / str(version))
    scores = Trained(folder, MachineSettings(device=device)).evaluate(["digits"])
    summary = json.loads(folder.summary.read_text())
    assert scores == pytest.approx({name: summary[name] for name in scores}, rel=1e-2)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("config.json", "[", "damaged"),
        ("config.json", '{"format_version": 99}', "Upgrade"),
        (
            "config.json",
            '{"format_version": 1, "command": {}, "task": {"name": "image"}}',
            "damaged",
        ),
        ("model.safetensors", "cut", "damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, text, words):
    shutil.copytree(FORMATS / "1", tmp_path / "run")
    (tmp_path / "run" / name).write_text(text)
    with pytest.raises(UsageError, match=f"{name}.*{words}"):
        Trained(RunFolder(tmp_path / "run"), MachineSettings(device="cpu"))


def test_only_the_same_command_may_replace_an_unfinished_run(tmp_path):
    folder = RunFolder(tmp_path)
    folder.begin({"lr": 1}, {}, {})
    folder.record({"epoch": 1})
    folder.require_free({"lr": 1})
    with pytest.raises(UsageError, match="--overwrite"):
        folder.require_free({"lr": 2})
    folder.finish([b""], {})
    with pytest.raises(UsageError, match="--overwrite"):
        folder.require_free({"lr": 1})


def test_someone_elses_files_are_safe(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        RunFolder(tmp_path).require_free({})
    RunFolder(tmp_path).begin({}, {}, {})
    assert (tmp_path / "notes.txt").read_text() == "mine"
