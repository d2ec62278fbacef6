"""The one rule for tables: separators, quotes and headers."""

import csv
import random

import pytest

from looseknit.errors import UsageError
from looseknit.files import chunks
from looseknit.files.delimited import Delimited
from looseknit.files.header import has_header


def table_of(tmp_path, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode())
    return Delimited(path)


def rows_of(table):
    """A row that is broken is its place."""
    rows = []
    for cells in (part.read(range(len(table.first_row))) for part in table.parts(header=True)):
        read = enumerate(zip(*(column.to_pylist() for column in cells.columns), strict=True))
        rows += [cells.place(n) if n in cells.broken else list(row) for n, row in read]
    return rows


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("width", [2, 3])
def test_what_the_csv_module_writes_is_read_back(tmp_path, monkeypatch, separator, width):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    chance, pieces = random.Random(width), ["a", "b c", ", ", "; ", '"', "\n", "\r\n"]
    rows = [["x" + "".join(chance.choices(pieces, k=4)) for _ in range(width)] for _ in range(200)]
    with (path := tmp_path / "a.txt").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([list("uvw"[:width]), *rows])
    assert rows_of(Delimited(path)) == rows


@pytest.mark.parametrize("separator", ["\t", "|", "::", "||", "\x01"])
def test_quotes_are_plain_characters_outside_csv(tmp_path, separator):
    texts = ['"never closed', "plain", 'ends with one"', '"early" close', '" a , b .', '5" disk']
    for rows in ([["ham", text] for text in texts], [[text, "ham"] for text in texts]):
        lines = "".join(separator.join(row) + "\n" for row in [["u", "v"], *rows])
        assert rows_of(table_of(tmp_path, lines)) == rows


def test_an_open_quote_in_a_csv_spoils_its_own_row_alone(tmp_path):
    table = table_of(tmp_path, 'u,v\n1,"a\n2,b\n3,"c,\nd"\n4,"cut')
    assert rows_of(table) == ["line 2", ["2", "b"], ["3", "c,\nd"], "line 6"]
    closed_by_chance = table_of(tmp_path, 'u,v\n1,"a\n' + "2,b\n" * 12 + '3,5"\n')
    assert rows_of(closed_by_chance) == ["line 2", *[["2", "b"]] * 12, ["3", '5"']]


def test_a_header_that_comes_again_is_no_row(tmp_path):
    table = table_of(tmp_path, '"u","v"\n1,u\n\ufeff"U","V"\n2,b\nv,u\nb,3\n')
    assert rows_of(table) == [["1", "u"], ["2", "b"], "line 5", ["b", "3"]]
    titled = table_of(tmp_path, "May,\nu,v\n1,a\nJune,\nu,v\n2,b\n")
    assert rows_of(titled) == [["1", "a"], "line 4", ["2", "b"]]


def test_too_many_columns_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"line 1: .* 32,768 columns"):
        table_of(tmp_path, "a," * 32_768 + "a\n")


@pytest.mark.parametrize("cell", ["name,", "n"])
def test_a_header_of_over_a_megabyte_is_refused(tmp_path, cell):
    with pytest.raises(UsageError, match=r"line 2: a table's header.* 1 MB"):
        table_of(tmp_path, "\n" + cell * 1_100_000 + "\n1,2\n")
    assert len(rows_of(table_of(tmp_path, f'u,v\n1,"{cell * 1_100_000}"\n'))) == 1


@pytest.mark.parametrize(
    ("first", "below", "label", "expected"),
    [
        ("user,item,stars", "1,2,3", None, True),
        ("4,5,6", "1,2,3", None, False),
        ("2019,2020,bought", "1,2,yes", "3", True),
        ("7,cheap,1", "1,2,0", "3", False),
        ("a,b,?", "c,d,?", "3", False),
        ("what did you think,how many stars of five", "it was fine,4", None, True),
        ("what did you think,how do you feel", "it was fine,up\nnot at all,down", None, True),
        ("so so,up", "it was fine,up\nnot at all,down", None, False),
        ("0,1", "up,it was fine", "1", True),
        ("0,1,2", "3,4,5", "3", False),
    ],
)
def test_a_header_is_told_from_a_first_row(tmp_path, first, below, label, expected):
    assert has_header(table_of(tmp_path, f"{first}\n" + f"{below}\n" * 10), label) is expected
