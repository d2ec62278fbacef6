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
