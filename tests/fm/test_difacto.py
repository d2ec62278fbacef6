import cityhash
import numpy as np
import pytest
from support.sparse import (
    clicks,
    command,
    dense_model,
    listed,
    metrics,
    model_bytes,
    predictions,
    read_rows,
    write_libsvm,
)

from looseknit.fm.difacto.arguments import read_arguments

SGD = ["data_in=a.svm", "V_dim=2", "batch_size=50", "lr=.1", "num_threads=1"]


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    write_libsvm(tmp_path / "a.svm", *clicks(500))
    monkeypatch.chdir(tmp_path)


def test_the_syntax_of_config_files(tmp_path):
    text = '\ufeff# sizes\r\nl1 = 4 l2=5  # more\nname = "a \\"b\\" #c"\nl1=6\nlr=7\n'
    (tmp_path / "x.conf").write_text(text)
    given = read_arguments(["lr=1", "argfile=x.conf", "V_dim", "=", "3", "data_in=my file"])
    assert given == dict(l1="6", l2="5", name='a "b" #c', lr="1", v_dim="3", data_in="my file")


def test_a_model_is_saved_trained_further_and_predicts(tmp_path, capsys):
    command("difacto", *SGD, "max_num_epochs=3", "model_out=three")
    command("difacto", *SGD, "max_num_epochs=2", "model_out=two")
    command("difacto", *SGD, "max_num_epochs=1", "model_in=two", "model_out=more")
    assert model_bytes(tmp_path / "three") == model_bytes(tmp_path / "more")
    assert dense_model(tmp_path / "three", 60)[0] == 0
    command("difacto", "task=predict", "model_in=three", "data_in=a.svm")
    command("difacto", "task=predict", "model_in=three", "data_in=a.svm", "pred_out=p.txt")
    assert capsys.readouterr().out == (tmp_path / "p.txt").read_text()
    np.testing.assert_array_equal(np.loadtxt("p.txt"), predictions(tmp_path / "three", "a.svm"))


def test_it_stops_when_validation_gains_too_little(tmp_path):
    command("difacto", *SGD, "data_val=a.svm", "stop_val_auc=0.002", "model_out=run")
    gains = np.diff(metrics(tmp_path / "run", "auc"))
    assert gains[-1] < 0.002 <= gains[:-1].min()


def test_convert_gives_difactos_ids_in_both_formats(tmp_path):
    (tmp_path / "c.txt").write_text("\t".join(["1", "5", *[""] * 37, "68fd1e64"]) + "\n")
    ids = [
        (cityhash.CityHash64(text) << 12 | c) % 2**64 for text, c in (("5", 0), ("68fd1e64", 38))
    ]
    command(
        "difacto", "task=convert data_in=c.txt data_format=criteo data_out=r data_out_format=rec"
    )
    command("difacto", "task=convert data_in=r data_format=rec data_out=s data_out_format=libsvm")
    assert (tmp_path / "s").read_text() == f"1 {ids[0]}:1 {ids[1]}:1\n"


def test_convert_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("looseknit.files.chunks.CHUNK_BYTES", 1000)
    keys = "task=convert data_in=a.svm data_format=libsvm data_out=out data_out_format=rec"
    command("difacto", keys, "part_size=0.002")
    parts = sorted(tmp_path.glob("out-part_*"))
    assert 1 < len(parts) < 10
    assert listed(read_rows(*parts)) == listed(read_rows("a.svm"))


def test_keys_that_do_nothing_are_named(capsys):
    command("difacto", *SGD, "verbose=3", "num_jobs_per_epoch=1", "max_num_epochs=1")
    said = capsys.readouterr().err
    for words in ('no key "verbose"', "no effect here: num_jobs", "add model_out"):
        assert words in said


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (SGD[:2], "needs batch_size"),
        ([*SGD, "l1=much"], "l1 is much"),
        ([*SGD, "learner=lbfg"], 'Did you mean "lbfgs"'),
        ([*SGD, "V_treshold=3"], 'Did you mean "V_threshold"'),
        ([*SGD, "verbose"], "'verbose' is not key=value"),
        ([*SGD, "loss=logit"], "linear model"),
        (["argfile=self.conf"], "names itself"),
        (["argfile=none.conf"], "none.conf cannot be read"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, capsys, keys, words):
    (tmp_path / "self.conf").write_text("argfile=self.conf")
    command("difacto", *keys, code=2)
    assert words in capsys.readouterr().err
