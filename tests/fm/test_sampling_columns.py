"""Columns are judged by rows from all over a table, however it is sorted."""

import numpy as np
import pandas as pd
import pytest

from looseknit.fm.memory_table import MemoryTable
from looseknit.fm.reading.reader import choose_schema
from looseknit.fm.settings import ColumnSettings

SIZE = 6000


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("looseknit.fm.reading.sample._ROWS", 1000)
    monkeypatch.setattr("looseknit.fm.reading.sample._PARTS", 24)
    monkeypatch.setattr("looseknit.files.chunks.CHUNK_BYTES", 2048)
    monkeypatch.setattr("looseknit.fm.reading.parquet._SAMPLED_ROWS", 100)
    monkeypatch.setattr("looseknit.fm.memory_table._PART_ROWS", 100)


def chosen(frame, path):
    if path.name == "memory":
        X = frame.drop(columns="click")
        return MemoryTable(X).choose_columns(frame["click"].to_numpy(), "click", [], [], False)
    files = [path]
    if path.name == "files":
        files = [path.with_name(f"{n}.csv") for n in range(3)]
        for file, rows in zip(files, [frame[:100], frame[100:200], frame[200:]], strict=True):
            rows.to_csv(file, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=int(path.stem))
    else:
        frame.to_csv(path, index=False)
    return choose_schema(files, None, ColumnSettings()).columns


@pytest.mark.parametrize(
    "name", ["a.csv", "a.csv.gz", "6000.parquet", "2000.parquet", "50.parquet", "files", "memory"]
)
def test_a_sorted_table_has_bins_all_over_its_range(tmp_path, name):
    random = np.random.default_rng(0)
    price = np.sort(random.random(SIZE)).round(4)
    frame = pd.DataFrame({"n": range(SIZE), "price": price, "late": price * (price > 0.6)})
    frame["click"] = random.integers(2, size=SIZE)
    columns = chosen(frame, tmp_path / name)
    np.testing.assert_allclose(columns.numeric["price"], np.arange(1, 10) / 10, atol=0.1)
    assert max(columns.numeric["late"]) > 0.8 and not columns.categorical
    assert columns.left_out == {"n": "the rows' numbers"}
    assert chosen(frame, tmp_path / name) == columns


def test_one_number_does_not_settle_a_columns_role(tmp_path):
    frame = pd.DataFrame({"click": np.arange(SIZE) % 2, "city": "Oslo", "price": 0, "rare": 0})
    frame.loc[0, "rare"] = 1
    columns = chosen(frame, tmp_path / "a.csv")
    assert columns.left_out == {"price": "the same in every row"}
    assert columns.categorical == ["city", "rare"]
