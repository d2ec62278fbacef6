import os
import tracemalloc

import pytest
from support.sparse import (
    assert_same_model,
    clicks,
    command,
    model_bytes,
    summary,
    train,
    write_libsvm,
)

from looseknit.fm.saving import Saver

SMALL = "--memory=100KB"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr("looseknit.files.chunks.CHUNK_BYTES", 3000)
    monkeypatch.setattr("looseknit.fm.data.dataset._BLOCK_BYTES", 5000)
    return write_libsvm(tmp_path / "clicks.svm", *clicks(5000))


@pytest.mark.parametrize("options", [["--no-shuffle", "--batch-size=1"], ["--solver=lbfgs"]])
def test_rows_on_disk_give_the_model_of_rows_in_memory(tmp_path, data, capsys, options):
    held = train(tmp_path / "held", data, "--epochs=3", *options)
    streamed = train(tmp_path / "streamed", data, "--epochs=3", *options, SMALL)
    assert capsys.readouterr().err.count("need more than --memory") == 1
    assert_same_model(held, streamed, features=60)
    assert not (streamed / ".cache").exists()


def test_blocks_are_shuffled_so_a_file_sorted_by_label_still_trains(tmp_path, data):
    data.write_text("".join(sorted(data.read_text().splitlines(keepends=True))))
    held, streamed = train(tmp_path / "a", data), train(tmp_path / "b", data, SMALL)
    assert summary(streamed)["logloss"] < summary(held)["logloss"] + 0.02


def test_a_cache_is_used_again_until_its_input_changes(tmp_path, data, capsys):
    def run(name):
        folder = train(tmp_path / name, data, SMALL, "--epochs=2", "--cache", tmp_path / "cache")
        return model_bytes(folder), "Using the rows that are cached" in capsys.readouterr().err

    (first, reused), second = run("a"), run("b")
    assert (reused, second) == (False, (first, True))
    before = data.stat()
    data.write_text(data.read_text().replace("\n0 ", "\n1 ", 50))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would leave it
    changed, reused = run("c")
    assert (changed == first, reused) == (False, False)


@pytest.mark.parametrize("part", ["train", "held"])
def test_lost_input_leaves_a_checkpoint(tmp_path, monkeypatch, data, capsys, part):
    options, run, pause = [data, SMALL, "--epochs=3"], tmp_path / "run", Saver.pause
    whole = train(tmp_path / "whole", *options)

    def lose_the_cache(saver, epoch=None):
        if epoch == 1:
            (cached,) = run.glob(f".cache/*/{part}.rows")
            os.truncate(cached, cached.stat().st_size - 1)

    monkeypatch.setattr(Saver, "pause", lose_the_cache)
    train(run, *options, code=1)
    assert "is damaged. To go on: looseknit resume" in capsys.readouterr().err
    monkeypatch.setattr(Saver, "pause", pause)
    command("resume", run)
    assert "Resuming in epoch 2" in capsys.readouterr().err
    assert model_bytes(run) == model_bytes(whole)


def test_bcd_says_that_it_needs_memory(tmp_path, data, capsys):
    train(tmp_path / "run", data, SMALL, "--solver=bcd", code=2)
    assert "Raise --memory" in capsys.readouterr().err
    train(tmp_path / "run", data, "--solver=bcd", "--epochs=1")


def test_predict_holds_no_more_for_a_longer_file(tmp_path, data):
    run, peaks = train(tmp_path / "run", data, "--epochs=1"), []
    (longer := tmp_path / "longer.svm").write_text(data.read_text() * 10)
    for path in (data, data, longer):
        tracemalloc.start()
        command("predict", run, path, "--out", tmp_path / "out.csv", "--threads=1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < longer.stat().st_size / 4
