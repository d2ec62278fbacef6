"""Sparse data to test with, and a factorization machine in plain NumPy to test against."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

from looseknit.cli import main
from looseknit.fm.data.row_buffer import RowBuffer
from looseknit.fm.reading.reader import Reader, choose_schema
from looseknit.fm.rows import Rows
from looseknit.fm.settings import ColumnSettings, InputSettings
from support.commands import ROOT

SHARED = ROOT.parent / "shared" / "data" / "sparse"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"needs the data in {SHARED}")


def clicks(rows=2000, seed=0, fields=5, values=12):
    """One-hot fields as a dense matrix, and labels from a factorization machine."""
    truth, random = np.random.default_rng(1234), np.random.default_rng(seed)
    w, V = truth.normal(0, 0.6, fields * values), truth.normal(0, 0.5, (fields * values, 2))
    X = np.eye(values)[random.integers(values, size=(rows, fields))].reshape(rows, -1)
    return X, (random.random(rows) < sigmoid(margins(X, -0.5, w, V))).astype(int)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def margins(X, intercept, w, V):
    """For NumPy and torch alike."""
    return intercept + X @ w + ((X @ V) ** 2 - X**2 @ V**2).sum(1) / 2


def write_libsvm(path, X, y, weights=None):
    heads = y if weights is None else [f"{a}:{b}" for a, b in zip(y, weights, strict=True)]
    entries = ("".join(f" {i}:{row[i]:.9g}" for i in np.flatnonzero(row)) for row in X)
    path.write_text("".join(f"{a}{b}\n" for a, b in zip(heads, entries, strict=True)))
    return path


def as_rows(X, y, weights=()):
    matrix = scipy.sparse.csr_array(np.asarray(X, np.float32))
    floats = (np.array(numbers, np.float32) for numbers in (y, weights))
    starts, ids = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint64)
    return Rows(*floats, starts, ids, matrix.data)


def read_rows(*paths, labelled=True, format=None, max_bad_rows=0, threads=1, **columns):
    paths, buffer = list(map(Path, paths)), RowBuffer(np.uint64, 1 << 20)
    schema = choose_schema(paths, format, ColumnSettings(**columns))
    settings = InputSettings(format=format, max_bad_rows=max_bad_rows)
    for _, block in Reader(schema, settings, threads, labelled).blocks(paths):
        buffer.add(block.rows)
    return buffer.finish()


def listed(rows):
    """Each row as (label, weight, {id: value})."""
    weights = rows.weights if len(rows.weights) else np.ones(rows.size)
    values = (rows.values if len(rows.values) else np.ones(len(rows.keys))).tolist()
    pairs = list(zip(rows.keys.tolist(), values, strict=True))
    entries = [dict(pairs[a:b]) for a, b in zip(rows.starts, rows.starts[1:], strict=False)]
    return list(zip(rows.labels.tolist(), weights.tolist(), entries, strict=True))


def command(*arguments, code=0):
    """In this process, which is quicker than `commands.looseknit`."""
    assert main(list(map(str, arguments))) == code


def train(run, *arguments, code=0):
    command("train", "fm", *arguments, "--out", run, "--threads=1", code=code)
    return run


def summary(run):
    return json.loads((run / "summary.json").read_text())


def metrics(run, name):
    return [json.loads(line)[name] for line in (run / "metrics.jsonl").read_text().splitlines()]


def predictions(run, *data):
    command("predict", run, *data, "--out", out := run / "predictions.csv")
    with out.open() as file:
        return np.array([float(row["prediction"] or "nan") for row in csv.DictReader(file)])


def model_bytes(run):
    return (run / "model.safetensors").read_bytes()


def dense_model(run, features):
    """The intercept, w and V."""
    tensors = safetensors.numpy.load(model_bytes(run))
    w, V = np.zeros(features), np.zeros((features, tensors["V"].shape[1]))
    w[tensors["ids"]], V[tensors["V_ids"]] = tensors["w"], tensors["V"]
    return float(tensors["intercept"][0]), w, V


def assert_same_model(one, other, features):
    for a, b in zip(dense_model(one, features), dense_model(other, features), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def write_dealt(folder, sizes, batch_size):
    """A file for each worker, and one of their batches joined, filled up with rows of no effect."""
    lines = []
    for rank, size in enumerate(sizes):
        X, y = clicks(max(size, 1), seed=rank)
        values = X * np.random.default_rng(rank).uniform(0.5, 2, X.shape) * np.arange(1, 61) / 5
        part = write_libsvm(folder / f"part{rank}.svm", values[:size], y[:size])
        lines.append(part.read_text().splitlines(keepends=True))
    with (folder / "joined.svm").open("w") as joined:
        for first in range(0, max(sizes), batch_size):
            batch = [line for own in lines for line in own[first : first + batch_size]]
            joined.writelines(batch + ["0:1e-30\n"] * (batch_size * len(sizes) - len(batch)))
    return [folder / f"part{rank}.svm" for rank in range(len(sizes))], folder / "joined.svm"
