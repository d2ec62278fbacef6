"""Data and run folders at URLs: S3 as moto serves it on loopback, and Hadoop as a stand-in."""

import gzip
import json
import signal

import numpy as np
import pyarrow.fs
import pytest
import torch
from support.forked import Command
from support.pictures import colour_folders
from support.sparse import clicks, command, model_bytes, predictions, train, write_libsvm
from support.workers import wait_until

import looseknit
from looseknit.files.outputs import claiming
from looseknit.files.paths import find_files, local_copy, locate, remove_folder, replacing
from looseknit.tasks.image.examples import ImageExamples

s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
IMAGES = ["--device=cpu", "--epochs=2", "--batch-size=8"]


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    settings = dict(ENDPOINT_URL=endpoint, ACCESS_KEY_ID="dummy", SECRET_ACCESS_KEY="dummy")
    settings |= dict(EC2_METADATA_DISABLED="true", DEFAULT_REGION="us-east-1")
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    s3fs.S3FileSystem.clear_instance_cache()
    (path := locate(f"s3://{tmp_path.name.replace('_', '-').lower()}/")).mkdir()
    return path


@pytest.fixture
def data(tmp_path):
    return write_libsvm(tmp_path / "a.svm", *clicks(600))


def test_a_name_with_brackets_is_not_a_pattern(bucket):
    for run in ("run[1]", "run1"):
        for name in ("a", "saved/b"):
            with replacing(bucket / run / name) as draft:
                draft.write_text(run)
    odd = bucket / "run[1]"
    assert find_files([f"{odd}/s*/*"]) == [odd / "saved/b"]
    with local_copy(odd / "a") as copy:
        assert copy.read_text() == "run[1]"
    (odd / "a").unlink()
    remove_folder(odd / "saved")
    assert find_files([str(bucket)]) == [bucket / "run1/a", bucket / "run1/saved/b"]


def test_only_our_own_output_on_s3_is_replaced(bucket):
    for _ in range(2):
        with claiming(out := bucket / "p.csv", "predictions", overwrite=False):
            out.write_text("ours")
    out.write_text("mine")
    with pytest.raises(looseknit.UsageError), claiming(out, "predictions", overwrite=False):
        pass


def test_fm_trains_from_and_to_s3(tmp_path, bucket, data):
    lines = data.read_bytes().splitlines(keepends=True)
    (bucket / "days/1.svm.gz").write_bytes(gzip.compress(b"".join(lines[:200])))
    (bucket / "days/2.svm").write_bytes(b"".join(lines[200:]))
    options = ["--val-share=0", "--epochs=2"]
    run, here = (
        train(bucket / "run", bucket / "days", *options),
        train(tmp_path / "run", data, *options),
    )
    assert model_bytes(run) == model_bytes(here)
    np.testing.assert_array_equal(predictions(run, bucket / "days/*.svm*"), predictions(here, data))
    train(run, data, code=2)
    assert model_bytes(train(tmp_path / "further", data, "--init-from", run)) != model_bytes(run)


def test_a_checkpoint_on_s3_counts_once_it_has_a_manifest(tmp_path, bucket, data, capsys):
    (bucket / "a.svm").write_bytes(data.read_bytes())
    options, run = (
        ["--batch-size=999", "--max-delay=0", "--val-share=0", "--epochs=12"],
        bucket / "run",
    )
    arguments = [bucket / "a.svm", *options, "--checkpoint-epochs=1", "--workers=2", "--out", run]
    with Command("train", "fm", *arguments) as job:
        wait_until(lambda: any(run.glob("checkpoints/*epoch0002*/manifest.json")))
        job.send_signal(signal.SIGTERM)
        job.ending(128 + signal.SIGTERM)
    earlier, last = sorted(run.glob("checkpoints/*/manifest.json"), key=str)
    last.unlink()
    command("resume", run, "--workers=1", "--checkpoint-epochs=99")
    epoch = json.loads(run.joinpath("metrics.jsonl").read_text().splitlines()[-1])["epoch"]
    assert f"Resuming in epoch {int(earlier.parent.name[12:16]) + 1}" in capsys.readouterr().err
    expected = predictions(train(tmp_path / "here", data, *options), data)
    assert (epoch, predictions(run, data)) == (12, pytest.approx(expected, abs=1e-5))


def test_images_train_from_and_to_s3(tmp_path, bucket, capsys):
    bucket.fs.put(str(colour_folders(tmp_path / "pictures", 4)), f"{bucket.path}pictures", True)
    for root in (tmp_path, bucket):
        command("train", "image", root / "pictures", *IMAGES, "--out", root / "run")
        command("evaluate", root / "run", root / "pictures", "--json", "--device=cpu")
    assert model_bytes(bucket / "run") == model_bytes(tmp_path / "run")
    assert len(set(capsys.readouterr().out.splitlines())) == 1


def test_a_picture_that_is_lost_in_mid_run_leaves_a_checkpoint(tmp_path, monkeypatch, capsys):
    pictures, run, read = (
        colour_folders(tmp_path / "pictures"),
        tmp_path / "run",
        ImageExamples._read,
    )
    left = iter(range(20, -99, -1))

    def read_until_lost(examples, index):
        if next(left) == 0:
            pictures.rename(tmp_path / "away")
        return read(examples, index)

    with monkeypatch.context() as patch:
        patch.setattr(ImageExamples, "_read", read_until_lost)
        patch.setattr("looseknit.training.probe.Probe._mean", lambda _: 1)  # it would read all 24
        command("train", "image", pictures, *IMAGES, "--out", run, code=2)
    assert "No such file or directory. To go on" in capsys.readouterr().err
    (tmp_path / "away").rename(pictures)
    (pictures / "red" / "7.png").rename(pictures / "red" / "8.png")
    command("resume", run, code=2)
    assert "The data has changed" in capsys.readouterr().err
    (pictures / "red" / "8.png").rename(pictures / "red" / "7.png")
    command("resume", run)
    assert "Resuming from" in capsys.readouterr().err


def test_a_users_loop_resumes_from_s3(bucket):
    def epochs_trained(epochs):
        model, done = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with looseknit.distribute(model, optimizer, run=str(bucket / "run")) as job:
            for epoch in job.epochs(epochs):
                model(torch.ones(1)).backward()
                optimizer.step()
                done.append(epoch)
        return done

    assert (epochs_trained(5), epochs_trained(7)) == ([0, 1, 2, 3, 4], [5, 6])
    assert len(list((bucket / "run/checkpoints").iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("s3://no-such-bucket/a.svm", "does not exist"),
        ("nope://a/b", "not a path that can be opened"),
    ],
)
def test_a_url_that_leads_nowhere_gets_one_message(tmp_path, bucket, data, capsys, name, words):
    train(tmp_path / "run", name, code=2)
    assert words in capsys.readouterr().err
    train(name, data, code=2)


@pytest.mark.parametrize(
    ("root", "address"),
    [("viewfs://lake", ("viewfs://lake", 0)), ("hdfs://namenode:8020", ("namenode", 8020))],
)
def test_hadoops_urls_reach_pyarrow(tmp_path, monkeypatch, data, root, address):
    addresses = set()

    def local_disk(host, port, **options):
        addresses.add((host, port))
        return pyarrow.fs.LocalFileSystem()

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", local_disk)
    train(f"{root}{tmp_path}/there", f"{root}{tmp_path}/*.svm", "--checkpoint-epochs=1")
    command("evaluate", f"{root}{tmp_path}/there", f"{root}{data}")
    assert model_bytes(tmp_path / "there") == model_bytes(train(tmp_path / "here", data))
    assert addresses == {address}
    assert str(locate(f"{root}/a") / "b") == f"{root}/a/b"
