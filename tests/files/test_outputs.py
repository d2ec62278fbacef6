"""What a command may replace, and the tables that it writes."""

import csv
import gzip
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support.sparse import clicks, command, train, write_libsvm

from looseknit import UsageError
from looseknit.files.outputs import claiming
from looseknit.files.paths import replacing
from looseknit.files.tables import write_table


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    return train(folder / "run", write_libsvm(folder / "a.svm", *clicks(50)), "--epochs=1")


@pytest.mark.parametrize(
    "line",
    [
        "predict {run} {data} --out={out}",
        "export {run} --to=text --out={out}",
        "report {run} --out={out}",
        "difacto task=predict model_in={run} data_in={data} pred_out={out}",
        "difacto task=convert data_in={data} data_format=libsvm data_out_format=rec data_out={out}",
    ],
)
def test_a_command_replaces_only_its_own_unchanged_output(run, tmp_path, monkeypatch, line):
    monkeypatch.setattr("looseknit.report.page.line_chart", lambda *_: "")  # it is slow
    out = tmp_path / "out"
    words = line.format(run=run, data=run.parent / "a.svm", out=out).split()
    out.touch(0o600)  # as mktemp leaves it
    command(*words)
    command(*words)
    out.write_bytes(edited := out.read_bytes()[:-1] + b"x")
    command(*words, code=2)
    assert out.read_bytes() == edited
    command(*words, "overwrite=1" if "difacto" in words else "--overwrite")
    assert out.read_bytes() != edited and out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("attributes", [True, False])
def test_another_kind_of_output_or_a_renamed_one_is_kept(tmp_path, monkeypatch, attributes):
    def write(name, kind):
        with claiming(tmp_path / name, kind, overwrite=False):
            (tmp_path / name).write_text(kind)

    if not attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    write("a", "export")
    write("a", "export")
    with pytest.raises(UsageError, match="--overwrite"):
        write("a", "predictions")
    (tmp_path / "a").rename(tmp_path / "best")
    with pytest.raises(UsageError, match="--overwrite"):
        write("best", "export")


def test_sigterm_leaves_no_draft(tmp_path):
    with pytest.raises(SystemExit), claiming(tmp_path / "a", "", False), replacing(tmp_path / "a"):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
    assert not list(tmp_path.iterdir())


def test_numbers_stay_numbers_and_text_stays_text(tmp_path):
    same = ["-73.98", "+4712", "-1e-5", "-0,5", "-.5", "-3%", "-", "a=b"]
    risky = ["=1+1", "-1+2", "-Ab2", "@a", " =a", "\t1", "+1e1|x"]
    write_table(out := tmp_path / "a.csv", ["=name"], [[cell] for cell in same + risky])
    with out.open(newline="") as file:
        assert [x for (x,) in csv.reader(file)] == ["'=name", *same, *(f"'{x}" for x in risky)]


def test_the_ending_chooses_the_format(tmp_path):
    def written(name):
        assert write_table(tmp_path / name, "ab", [["=x", np.float32(0.1)], ["007", None]]) == 2
        return (tmp_path / name).read_bytes()

    records = [{"a": "=x", "b": 0.1}, {"a": "007", "b": None}]
    assert json.loads(written("p.json")) == records
    assert list(map(json.loads, gzip.decompress(written("p.ndjson.gz")).splitlines())) == records
    assert written("p.TSV") == b"a\tb\r\n'=x\t0.1\r\n007\t\r\n"
    assert written("p.2026-01") == written("p.txt") == b"a,b\r\n'=x,0.1\r\n007,\r\n"
    for name in ("p.parquet", "p.xlsx", "p.html", "p.csv.zip", "p.npy.gz"):
        with pytest.raises(UsageError, match=r"End its name in \.csv"):
            written(name)


def test_output_that_the_shell_appends_keeps_what_was_there(tmp_path):
    (log := tmp_path / "log").write_text("before\n")
    with log.open("a") as file:
        write_table(Path(f"/dev/fd/{file.fileno()}"), "a", [[1]])
    assert log.read_text() == "before\na\n1\n"
