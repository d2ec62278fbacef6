import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn import metrics
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV
from support.sparse import command, summary
from support.tables import patients, write_patients, write_rows

import looseknit
from looseknit.tasks.own import own_task
from looseknit.tasks.table.creation import create_table_task
from looseknit.tasks.table.settings import TableSettings
from looseknit.training.evaluation import figures_from, score, score_totals
from looseknit.training.loop import Loop
from looseknit.training.settings import LoopSettings

FORMATS = Path(__file__).with_name("formats")
BRIEF = ["--epochs=3", "--lr=0.03", "--device=cpu"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    data = write_patients(folder / "a.csv", 200)
    command("train", "table", data, *BRIEF, "--out", folder / "run")
    return folder / "run"


def evaluated(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("threshold", [0.5, 0.1])
def test_scores_are_scikit_learns_of_the_predictions(run, tmp_path, capsys, threshold):
    data, option = write_patients(tmp_path / "b.csv", 150, seed=1), f"--threshold={threshold}"
    command("predict", run, data, option, "--keep=patient_id", "--out", out := tmp_path / "p.csv")
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["patient_id"] for row in rows] == [row["patient_id"] for row in patients(150, 1)]
    truth = np.array([row["outcome"] == "ill" for row in patients(150, 1)])
    chances = np.array([float(row["probability_ill"]) for row in rows])
    said = chances > threshold
    assert [row["prediction"] == "ill" for row in rows] == list(said)
    expected = {
        "examples": 150,
        "accuracy": metrics.accuracy_score(truth, said),
        "logloss": metrics.log_loss(truth, chances),
        "auc": metrics.roc_auc_score(truth, chances),
        "sensitivity": metrics.recall_score(truth, said),
        "specificity": metrics.recall_score(~truth, ~said),
    }
    assert evaluated(capsys, run, data, option) == pytest.approx(expected, abs=5e-4)
    assert expected["auc"] > 0.9


def test_a_copied_run_predicts_from_python_and_exports(run, tmp_path):
    model = looseknit.load(shutil.copytree(run, tmp_path / "copy"))
    rows = [row | {"cost": row["cost"] or None} for row in patients(9, 2)]
    assert model.predict(rows) == model.predict_files(write_patients(tmp_path / "b.csv", 9, 2))
    command("export", run, "--to=safetensors", "--out", out := tmp_path / "m.safetensors")
    assert safetensors.torch.load_file(out)["linear.weight"].shape == (2, 8)


def test_a_stopped_run_resumes_and_refuses_changed_rows(run, tmp_path, monkeypatch, capsys):
    data, conclude = write_patients(tmp_path / "a.csv", 200), Loop._conclude

    def stop(loop, epoch, figures):
        if epoch == 2:
            raise KeyboardInterrupt
        return conclude(loop, epoch, figures)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_conclude", stop)
        command("train", "table", data, *BRIEF, "--out", out := tmp_path / "run", code=130)
    write_patients(data, 200, seed=1)
    command("resume", out, code=2)
    assert "Restore the data" in capsys.readouterr().err
    write_patients(data, 200)
    command("resume", out)
    assert summary(out)["step"] == summary(run)["step"]
    assert summary(out)["auc"] == pytest.approx(summary(run)["auc"], abs=0.01)


def test_a_number_is_predicted_as_well_as_by_ridge_regression(tmp_path):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    rows = [dict(zip("abcdefghijy", row, strict=True)) for row in np.column_stack([X, y]).tolist()]
    data = [write_rows(tmp_path / "a.csv", rows[:300]), "--model=linear", "--epochs=10"]
    val = write_rows(tmp_path / "b.csv", rows[300:])
    command("train", "table", *data, "--val", val, "--out", run := tmp_path / "run")
    ours = [row["prediction"] for row in looseknit.load(run).predict_files(val)]
    theirs = RidgeCV().fit(X[:300], y[:300]).predict(X[300:])
    error, ridges = (metrics.root_mean_squared_error(y[300:], said) for said in (ours, theirs))
    assert summary(run)["rmse"] == pytest.approx(error, rel=1e-5)
    assert error < 1.03 * ridges


def test_several_classes_are_each_told_from_the_rest(tmp_path):
    rows = [row | {"outcome": "abcd"[n % 4]} for n, row in enumerate(patients(40))]
    task = create_table_task(TableSettings(), [str(write_rows(tmp_path / "a.csv", rows))])
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(3, 4), torch.randn(500, 3)
    outputs = model(inputs).detach().double()
    targets = (outputs + torch.randn(500, 4)).argmax(1)
    scores, said = score(task, model, [(inputs, targets)]), outputs.argmax(1)
    auc = metrics.roc_auc_score(targets, outputs.softmax(1), multi_class="ovr")
    assert scores["auc"] == pytest.approx(auc, abs=2e-4)
    recall = metrics.recall_score(targets, said, average="macro")
    assert scores["sensitivity"] == pytest.approx(recall)


def test_each_examples_gradient_is_its_own(tmp_path):
    task = create_table_task(TableSettings(), [data := str(write_patients(tmp_path / "a.csv", 40))])
    inputs, _ = task.read([data], labelled=True).batch(range(8))
    model = task.build_model().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_()
    reach = torch.autograd.functional.jacobian(model, inputs).abs().sum(dim=(1, 3))
    assert torch.equal(reach > 0, torch.eye(8, dtype=torch.bool)) and not list(model.buffers())
    defaults = task.defaults()
    assert LoopSettings().with_defaults(defaults).weight_decay == 5
    assert LoopSettings(optimizer="sgd").with_defaults(defaults).weight_decay is None


class Screening(looseknit.Task):
    def build_model(self):
        return torch.nn.Linear(1, 1)

    def scores(self, outputs, targets):
        return self.binary_scores(outputs, targets)


@pytest.mark.parametrize(
    ("centre", "spread", "share"), [(0, 1, 0.5), (-6, 0.2, 0.01), (0, 0.01, 0.3), (5, 20, 0.2)]
)
def test_an_own_tasks_counts_add_up_to_the_pooled_auc(centre, spread, share):
    torch.manual_seed(0)
    truth = torch.rand(3000) < share
    inputs, task = centre + spread * (torch.randn(3000, 1) + truth[:, None]), own_task(Screening())
    model = task.build_model()
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    sites = [score_totals(task, model, [(inputs[at], truth[at])]) for at in (truth, ~truth)]
    assert figures_from(task, sites[0]).keys() == {"examples", "sensitivity"}
    expected = {
        "examples": 3000,
        "auc": metrics.roc_auc_score(truth, inputs),
        "sensitivity": metrics.recall_score(truth, inputs > 0),
        "specificity": metrics.recall_score(~truth, inputs <= 0),
    }
    total = {name: sum(site[name] for site in sites) for name in sites[0]}
    assert figures_from(task, total) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--model mpl", 'Did you mean "mlp"'),
        ("--positive sick", "ill, well"),
        ("--label glucose --positive 1", "--positive has no effect"),
        ("--label glucose --threshold 0.2", "--threshold has no effect"),
        ("--ignore outcome", "both --label and --ignore"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, capsys, options, words):
    data = write_patients(tmp_path / "a.csv", 40)
    command("train", "table", data, *options.split(), "--out", tmp_path / "run", code=2)
    assert words in capsys.readouterr().err


def test_the_first_format_scores_as_it_did(tmp_path, capsys):
    scores = evaluated(capsys, FORMATS / "1-table", write_patients(tmp_path / "a.csv", 100))
    then = summary(FORMATS / "1-table")
    assert scores == pytest.approx({name: then[name] for name in scores}, rel=1e-3)
