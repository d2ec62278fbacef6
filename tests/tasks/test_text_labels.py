"""Labels that are classes are read as such, and others are refused."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from looseknit.errors import UsageError
from looseknit.tasks.text.corpus import read_corpus
from looseknit.tasks.text.labels import require_classes
from looseknit.tasks.text.settings import TextColumns


def checked(path):
    require_classes([corpus := read_corpus(path, TextColumns(), labelled=True)])
    return corpus


def with_labels(tmp_path, labels):
    lines = (json.dumps({"text": "a b", "label": label}) + "\n" for label in labels)
    (path := tmp_path / "a.jsonl").write_text("".join(lines))
    return path


@pytest.mark.parametrize("form", ["__label__{} {}\n", "__label__{}\t{}\n", "{1} __label__{0}\r\n"])
def test_fasttext_lines(tmp_path, form):
    rows = [("tea", 'leaves, "green"'), ("coffee", "beans;\tground")]
    (path := tmp_path / "a.csv").write_text("".join(form.format(*row) for row in rows))
    corpus = checked(path)
    assert list(zip(corpus.labels, corpus.texts, strict=True)) == [
        (f"__label__{label}", text) for label, text in rows
    ]
    path.write_text(path.read_text() + "__label__tea __label__milk both\n")
    with pytest.raises(UsageError, match=r"line 3: .* several labels"):
        checked(path)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        *[(["a", "b", f"a{mark}b"], "line 3: .* several labels") for mark in ",;| /+"],
        (["a, b", "b, c", "c, a"], "line 1: .* several labels"),
        (["clean", "rude", "rude,obscene"], "line 3: .* several labels"),
        ([["a"], ["a", "b"]], "line 2: .* several labels"),
        (["['a']", "['a' 'b']"], "line 2: .* several labels"),
        ([n / 2 for n in range(9)], "line 2: .* is an amount"),
        ([f"{n},5" for n in range(9)], "line 1: .* is an amount"),
    ],
)
def test_what_is_no_class_is_refused(tmp_path, labels, words):
    with pytest.raises(UsageError, match=words):
        checked(with_labels(tmp_path, labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["Arts, Crafts & Sewing", "Sci/Tech", "World", "Yes", "Yes, often"],
        ["good", "very good", "bad", "very bad", "C", "C++"],
        ["Home|Garden", "Home|Kitchen", "Work|Desk"],
        [float(n) for n in range(77)],
        [0, 0.5, 1],
    ],
)
def test_ordinary_classes_pass(tmp_path, labels):
    assert len(checked(with_labels(tmp_path, labels)).labels) == len(labels)


def test_a_header_among_the_rows_is_no_class(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "".join(f"{n % 2},a {n}\n" for n in range(8)) + "label,text"
    )
    with pytest.raises(UsageError, match="line 9: it is a header"):
        checked(path)


def test_parquet_may_hold_lists_but_not_of_labels(tmp_path):
    table = pa.table({"text": ["a b", "c"], "labels": [[1], [1, 2]], "y": [0, 1]})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert read_corpus(path, TextColumns(label="y"), labelled=True).labels == ["0", "1"]
    pyarrow.parquet.write_table(table.drop(["y"]), path)
    with pytest.raises(UsageError, match=r"row 2: .* several labels"):
        checked(path)
