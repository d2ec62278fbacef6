import gzip
import io
import os
import struct
import subprocess
import sys

import cityhash
import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file
from support.commands import ROOT
from support.sparse import SHARED, as_rows, listed, needs_shared, read_rows

from looseknit.errors import UsageError
from looseknit.files import chunks
from looseknit.fm.kernels.cityhash import hash_of
from looseknit.fm.reading import rec
from looseknit.fm.reading.reader import Reader
from looseknit.fm.reading.schema import Schema
from looseknit.fm.settings import InputSettings

LINES = "1 3:0.5 7:2\n0 4:1\n"
ROWS = [(1, 1, {3: 0.5, 7: 2}), (0, 1, {4: 1})]
CRITEO = ["1", "5", "", "-1", "0", *[""] * 9, "68fd1e64", *[""] * 24, "80e26c9b"]


def parsed(tmp_path, text, name="a.txt", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return listed(read_rows(tmp_path / name, **options))


def packed(token, group):
    return (token << 12 | group) % 2**64


def random_libsvm(seed, rows=60):
    random = np.random.default_rng(seed)

    def number():
        value = random.normal() * 10.0 ** random.integers(-12, 12)
        return format(value, random.choice(["", ".3e", "+.8E", ".20f", "g", ".0f"]))

    def line():
        ids = np.unique(random.integers(10 ** random.integers(1, 10), size=random.integers(8)))
        words = [number(), *["qid:7"] * random.integers(2), *(f"{i}:{number()}" for i in ids)]
        end = random.choice(["", " ", " # 1:2", "\r", "\n", "\n# comment"])
        return random.choice([" ", "\t", "  "]).join(words) + end

    return "\n".join(line() for _ in range(rows)).encode()


@pytest.mark.parametrize("seed", range(30))
def test_libsvm_agrees_with_scikit_learn(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 7 + 50 * seed)
    X, y = load_svmlight_file(io.BytesIO(text := random_libsvm(seed)), zero_based=True)
    X.eliminate_zeros()
    ours = parsed(tmp_path, text, "a.svm", threads=1 + seed % 3)
    assert [label for label, _, _ in ours] == pytest.approx(y, rel=1e-7)
    for (_, _, entries), row in zip(ours, X, strict=True):
        assert entries == pytest.approx(dict(zip(row.indices, row.data, strict=True)), rel=1e-7)


@pytest.mark.parametrize("name", ["a.svm", "a.svm.gz"])
@pytest.mark.parametrize("workers", [2, 3, 7, 200])
def test_workers_read_every_row_once(tmp_path, monkeypatch, name, workers):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    text = random_libsvm(workers)
    whole = parsed(tmp_path, gzip.compress(text) if name.endswith("gz") else text, name)
    readers = (
        Reader(Schema(format="libsvm"), InputSettings(), rank=rank, workers=workers)
        for rank in range(workers)
    )
    blocks = [block for reader in readers for _, block in reader.blocks([tmp_path / name])]
    blocks.sort(key=lambda block: block.position)
    assert [row for block in blocks for row in listed(block.rows)] == whole


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("\ufeff" + LINES.replace("\n", "\r\n\r\n"), ROWS),
        ("# made today\n" + LINES.rstrip(), ROWS),
        ("+1 3 7:2 9\n-1\n", [(1, 1, {3: 1, 7: 2, 9: 1}), (-1, 1, {})]),
        ("1:0.25 0:1\n0 1:1\n", [(1, 0.25, {0: 1}), (0, 1, {1: 1})]),
        (f"1 {2**64 - 1}:1 0:2\n", [(1, 1, {2**64 - 1: 1, 0: 2})]),
        ("1 0:3:0.5 2:7:2\n0 9:4:1\n", ROWS),
    ],
)
def test_lines_as_people_write_them(tmp_path, text, rows):
    assert parsed(tmp_path, text) == rows


def test_a_line_of_many_chunks(tmp_path):
    ((_, _, entries),) = parsed(tmp_path, "1 " + " ".join(f"{i}:1" for i in range(400_000)))
    assert len(entries) == 400_000


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("1 17:0,5", '"17:0,5" is not index:value. Write decimals with a point'),
        ("1 17:nan", "must be finite"),
        ("1 17:1e39", "must be finite"),
        (f"1 {2**64}:1", "An index is from 0"),
        ("1 -3:1", "An index is from 0"),
        ("1 3:", "not index:value"),
        ("yes 3:1", '"yes" is not a label'),
        ("1:-2 3:1", "is not a label"),
        ("1 3:1\r0 4:1", "carriage return"),
        ("1 \x1b[2J", r'"\\x1b\[2J"'),
    ],
)
def test_a_bad_line_is_named_or_passed_over(tmp_path, monkeypatch, line, words):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    text = f"{LINES}\n{LINES}{line}\n{LINES}"
    with pytest.raises(UsageError, match=f"a.txt, line 6: .*{words}.*--max-bad-rows"):
        parsed(tmp_path, text)
    assert [row for row in parsed(tmp_path, text, max_bad_rows=1) if row[0] >= 0] == ROWS * 3
    with pytest.raises(UsageError, match=r"line 14: .*more bad rows than --max-bad-rows 1"):
        parsed(tmp_path, text * 2, max_bad_rows=1)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.svm.gz", gzip.compress(LINES.encode() * 999, mtime=0)[:-9], "a.svm.gz cannot be read"),
        ("a.svm.gz", LINES.encode(), "a.svm.gz cannot be read"),
        ("a.svm", gzip.compress(LINES.encode(), mtime=0), "Add .gz"),
        ("a.svm", LINES.encode("utf-16"), "UTF-16"),
        ("a.svm", b"3:0.5 7:2\n4:1\n", "seem to have no label"),
        ("a.txt", b"1 2 1 7:3 8:4\n", "adfea or libsvm"),
        ("a.rec", LINES.encode(), "not a rec file"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, words):
    with pytest.raises(UsageError, match=words):
        parsed(tmp_path, content, name)


def test_the_hash_is_cityhash64():
    text = np.random.default_rng(0).bytes(300)
    for size in range(300):
        ours = hash_of(np.frombuffer(bytearray(text[:size]), np.uint8))
        assert ours == cityhash.CityHash64(text[:size])


@pytest.mark.parametrize("labelled", [True, False])
def test_criteo_hashes_tokens_and_bins_integers(tmp_path, labelled):
    ids = [packed(4, 0), packed(0, 2), packed(1, 3)]
    ids += [packed(cityhash.CityHash64(CRITEO[1 + c]), c) for c in (13, 38)]
    text = "\t".join(CRITEO[not labelled :]) + "\r\n"
    assert parsed(tmp_path, text, labelled=labelled) == [(labelled, 1, dict.fromkeys(ids, 1))]


def test_criteo_says_what_is_wrong(tmp_path):
    line = "\t".join(CRITEO) + "\n"
    with pytest.raises(UsageError, match="line 3: it has 41 fields"):
        parsed(tmp_path, line * 2 + "0\t" + line)
    with pytest.raises(UsageError, match=r'"5\.5" is not a whole number'):
        parsed(tmp_path, line.replace("\t5", "\t5.5"))
    with pytest.raises(UsageError, match='line 2: "#N/A" is not a label'):
        parsed(tmp_path, line + "#N/A" + line[1:])
    with pytest.raises(UsageError, match="has no labels"):
        parsed(tmp_path, line[2:])


def test_adfea(tmp_path):
    rows = parsed(tmp_path, "7 2 1 98:3 5:4095\n8 1 -1 98:4\n9 0 0\n", format="adfea")
    first = {packed(98, 3): 1, packed(5, 4095): 1}
    assert rows == [(1, 1, first), (0, 1, {packed(98, 4): 1}), (0, 1, {})]


@pytest.mark.parametrize("shift", range(4))
def test_rec_keeps_rows_that_hold_its_magic_word(tmp_path, shift):
    rows = as_rows([[0, 0.5, 2], [0, 0, 0], [3, 0, 0]], [1, 0, -1], [1, 2, 3])
    rows.keys[0] = struct.unpack("<Q", (b"\x01" * shift + rec.MAGIC + b"\x02\x03\x04\x05")[:8])[0]
    rec.write_record(file := io.BytesIO(), rows)
    assert parsed(tmp_path, file.getvalue() * 2, "a.bin") == listed(rows) * 2
    with pytest.raises(UsageError, match="cut short"):
        parsed(tmp_path, file.getvalue()[:-4], "a.bin")


@needs_shared
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("criteo/train.txt.gz", 19_087),
        ("criteo/unlabelled.txt.gz", 2000),
        ("criteo_ffm/small_train.txt", 200),
        ("avazu/train.csv.gz", 8999),
        ("a9a/a9a.gz", 32_561),
        ("agaricus/agaricus_test.txt", 1611),
        ("ml-latest-small/ratings.csv.gz", 100_836),
    ],
)
def test_real_files_need_no_options(name, rows):
    assert read_rows(SHARED / name, labelled="unlabelled" not in name).size == rows


def test_no_input_makes_a_kernel_leave_its_arrays(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "compiled")}
    checked["NUMBA_OPT"] = "0"  # optimizing took longer than the fuzzing
    fuzzing = [sys.executable, "-m", "support.fuzz", str(tmp_path)]
    result = subprocess.run(
        fuzzing, env=os.environ | checked, cwd=ROOT / "tests", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    read, refused = map(int, result.stdout.split())
    assert read > 300
    assert refused > 300
