"""`train table` with its defaults, beside scikit-learn with its own.

python benchmarks/tables.py [FOLDER_WITH_A9A]
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn import datasets, ensemble, linear_model, metrics
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from looseknit.cli import main


def tables():
    """Each one's name, training rows and test rows, with the label last."""
    for name, data in {
        "breast cancer": datasets.load_breast_cancer(return_X_y=True),
        "diabetes": datasets.load_diabetes(return_X_y=True, scaled=False),
    }.items():
        yield name, *train_test_split(np.column_stack(data), random_state=0)
    for folder in sys.argv[1:]:
        yield "a9a", *(read_a9a(Path(folder, name)) for name in ("a9a.gz", "a9a.t.gz"))


def read_a9a(path):
    with gzip.open(path) as file:
        X, y = datasets.load_svmlight_file(file, n_features=123)
    return np.column_stack([X.toarray(), y])


def ours(train, test, model):
    header = ",".join([*(f"x{n}" for n in range(train.shape[1] - 1)), "y"])
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (("train", train), ("test", test)):
            np.savetxt(f"{folder}/{name}.csv", rows, "%.9g", ",", header=header, comments="")
        main(["train", "table", folder, "--model", model, "--val-every=0", f"--out={folder}/.run"])
        return json.loads(Path(folder, ".run/summary.json").read_text())


def theirs(train, test):
    (X, y), (X_test, y_test) = ((rows[:, :-1], rows[:, -1]) for rows in (train, test))
    if is_number := len(set(y)) > 2:
        peers = linear_model.Ridge(), ensemble.HistGradientBoostingRegressor(random_state=0)
    else:
        boosted = ensemble.HistGradientBoostingClassifier(random_state=0)
        peers = linear_model.LogisticRegression(), boosted
    for peer in peers:
        model = make_pipeline(StandardScaler(), peer).fit(X, y)
        if is_number:
            scores = {"rmse": metrics.root_mean_squared_error(y_test, model.predict(X_test))}
        else:
            auc = metrics.roc_auc_score(y_test, model.decision_function(X_test))
            scores = {"accuracy": model.score(X_test, y_test), "auc": auc}
        yield type(peer).__name__, scores


if __name__ == "__main__":
    for name, train, test in tables():
        results = {model: ours(train, test, model) for model in ("mlp", "linear")}
        for model, scores in (results | dict(theirs(train, test))).items():
            shown = (
                f"{key} {scores[key]:.4f}" for key in ("accuracy", "auc", "rmse") if key in scores
            )
            print(f"{name}, {model}: {', '.join(shown)}", flush=True)
