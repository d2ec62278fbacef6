"""The one rule for which files are trained on, and that every task keeps to it."""

from itertools import chain

import pytest
from support.sparse import clicks, command, predictions, summary, train, write_libsvm
from support.texts import write_reviews
from support.tracks import write_tracks

from looseknit.errors import UsageError
from looseknit.files.splits import files_to_score, find_parts


def touch(folder, names):
    for path in (paths := [folder / name for name in names.split()]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def parts_of(*data):
    return find_parts(list(map(str, data)))


@pytest.mark.parametrize(
    "layout",
    [
        ("train-00000-of-2.parquet train-00001-of-2.parquet", "", "test-00000-of-1.parquet"),
        ("wiki.train.txt", "dev.txt wiki.valid.txt", "wiki.test.txt"),
        ("a.txt latest.txt train_station.txt", "", ""),
        ("a.txt contest.txt", "", "Test2.txt"),
        ("train/x/a.txt", "val/x/a.txt", "test/x/a.txt test/x/train_station.txt"),
        ("split=train/0.csv", "", "split=test/0.csv"),
        ("arm=control/0.csv arm=test/0.csv env=dev/0.csv test=1/0.csv test_group=b/0.csv", "", ""),
        ("split=train/arm=test/0.csv", "", "split=test/arm=control/0.csv"),
        ("type=train/0.csv", "type=val/0.csv", "type=test/0.csv"),
        ("ab_test_train.csv", "", "ab_test_test.csv"),
        ("NewsTrainSet.csv", "", "NewsTestSet.csv held-out.csv testdata.csv"),
        ("a9a", "", "a9a.t.gz"),
    ],
)
def test_names_count_however_the_files_are_given(tmp_path, layout):
    parts = tuple(touch(tmp_path, names) for names in layout)
    for data in ([tmp_path], [tmp_path / "*"], sorted(tmp_path.iterdir()), chain(*parts)):
        assert parts_of(*data) == parts
    for file in parts[0]:  # as a federation reads each client's
        assert parts_of(file).to_train() == [file]
    for file in parts[2]:
        with pytest.raises(UsageError, match=f"{file.name} is named for testing"):
            parts_of(file).to_train()


def test_a_folders_own_name_counts_only_where_it_tells_parts_apart(tmp_path):
    dev, tried = touch(tmp_path, "dev/a.txt dev/train.txt"), touch(tmp_path, "test/a.txt")
    assert parts_of(tmp_path / "dev") == (dev, [], [])
    assert parts_of(*tried) == (tried, [], [])
    assert parts_of(tmp_path / "test") == ([], [], tried)


def test_validation_files_alone_are_trained_on(tmp_path):
    dev, test = touch(tmp_path, "dev.txt test.txt")
    assert parts_of(dev).to_train() == [dev]
    with pytest.raises(UsageError, match="nothing is named for training"):
        parts_of(dev, test).to_train()


def test_a_file_of_no_part_in_a_split_folder_is_refused_unless_it_is_a_note(tmp_path):
    files = touch(tmp_path, "train.csv test.csv README.txt LICENSE split.py")
    assert parts_of(tmp_path) == (files[:1], [], files[1:2])
    (whole,) = touch(tmp_path, "all.csv")
    with pytest.raises(UsageError, match=r"all\.csv is named as neither"):
        parts_of(tmp_path)
    assert parts_of(files[0], whole).train == [files[0], whole]


def test_predicting_drops_no_file_for_a_name_that_may_be_chance(tmp_path):
    files = touch(tmp_path, "a.csv blood_test.csv")
    assert files_to_score([str(tmp_path)], labelled=False) == files
    assert files_to_score([str(tmp_path)], labelled=True) == files[1:]


@pytest.mark.parametrize(
    ("task", "write", "options"),
    [
        ("text", lambda path: write_reviews(path, 4), ["--model=albert"]),
        ("lm", lambda path: path.write_text("a b"), []),
        ("tracks", write_tracks, []),
        ("fm", lambda path: path.write_text("1 1:1\n0 2:1\n"), []),
    ],
)
def test_no_task_trains_on_a_test_file_or_on_val(tmp_path, capsys, task, write, options):
    write(path := tmp_path / "test.txt")
    for verb in [["train"], ["fed", "simulate"]][: 1 + (task != "fm")]:
        command(*verb, task, path, *options, "--out", tmp_path / "run", code=2)
        assert "test.txt is named for testing" in capsys.readouterr().err
    (data := tmp_path / "data").mkdir()
    write(data / "a.txt"), write(data / "b.txt")
    command("train", task, data, "--val", data / "b.txt", *options, "--out", tmp_path / "b", code=2)
    assert "b.txt is in both DATA and --val" in capsys.readouterr().err


def test_fm_validates_on_validation_files_and_never_reads_test_files(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    files = [write_libsvm(data / f"{n}.svm", *clicks(s)) for n, s in [("train", 50), ("val", 20)]]
    (data / "test.svm").write_text("no labels")
    scores = summary(train(tmp_path / "run", data, "--epochs=1"))
    assert (scores["train_examples"], scores["examples"]) == (50, 20)
    assert len(predictions(tmp_path / "run", data)) == 20
    train(tmp_path / "twice", files[0], files[0], code=2)
    assert "train.svm is named twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    "folders", ["subset=a subset=test", "dataSplit=a dataSplit=test", "is_test=0 is_test=1"]
)
def test_a_partition_whose_key_is_a_split_is_held_out(tmp_path, folders):
    trained, held = (touch(tmp_path, f"{folder}/0.csv") for folder in folders.split())
    assert parts_of(tmp_path) == parts_of(*sorted(tmp_path.iterdir())) == (trained, [], held)
