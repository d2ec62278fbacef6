"""Replacing a local file, and what a path is taken to mean."""

import os
import subprocess
import sys

import pytest

from looseknit.files.paths import find_files, reading, replacing


def write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, mode):
    write(file := tmp_path / "a", "old")
    file.chmod(mode)
    with replacing(file) as draft:
        assert draft.stat().st_mode & 0o077 == 0
        draft.write_text("new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", mode)


def test_a_dead_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    (users := tmp_path / ".notes.1.part").touch()
    os.utime(users, (0, 0))
    (gone := subprocess.Popen([sys.executable, "-S", "-c", ""])).wait()
    with replacing(tmp_path / "live") as live:
        live.with_name(live.name.replace(f"-{os.getpid()}.", f"-{gone.pid}.")).touch()
        write(tmp_path / "other", "")
        assert set(tmp_path.glob(".*")) == {users, live}


def test_a_folder_that_exists_is_not_a_pattern(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("day[1]", "day1", "~"):
        write(tmp_path / folder / "a.csv", folder)
    assert list(map(str, find_files(["day[1]/*.csv", "day[0-9]/*.csv"]))) == [
        "day[1]/a.csv",
        "day1/a.csv",
    ]
    with reading(*find_files(["~/a.csv"])) as file:
        assert file.read() == b"~"
