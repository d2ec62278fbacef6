"""Reads damaged files of every sparse format. Prints how many were read, and how many refused."""

import io
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from looseknit.errors import UsageError
from looseknit.fm.kernels.compiling import kernel
from looseknit.fm.reading import rec
from support.sparse import as_rows, read_rows

PIECES = [*(bytes([byte]) for byte in b'0123456789 \t\r\n:#.,;"-+eE\0\xff'), b"qid:", b"9" * 25]


def samples():
    rec.write_record(record := io.BytesIO(), as_rows(np.eye(4) * 0.5, [1, 0, 1, 0], [1, 2, 3, 4]))
    tokens = [b"5", b"", b"-1"] * 4 + [b"0"] + [b"68fd1e64", b"x" * 70] * 13
    return {
        "libsvm": b"1:2 qid:3 1:0.5 22:1 3 4:1e-3 # c\n-1\n0 7:1 \n",
        "libffm": b"1 0:1:0.5 2:22:1\n0 1:7:1\n",
        "adfea": b"1 2 1 98:3 5:4095\n2 1 0 9:4\n",
        "criteo": b"\t".join([b"1", *tokens]) + b"\n",
        "criteo_test": b"\t".join(tokens) + b"\n",
        "csv": b'label,a,b\n1,x,0.5\n0,"y,z",7.0\n1,true,\n',
        "rec": record.getvalue(),
    }


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        start = chance.randrange(len(data) + 1)
        data[start : start + chance.choice([0, 1, 1, 3, 99])] = chance.choice([b"", *PIECES])
    return data


@kernel
def _past_the_end(array):
    return array[len(array)]


def main(folder):
    try:
        _past_the_end(np.zeros(4)[:2])
        raise SystemExit("Bounds are not being checked.")
    except IndexError:
        pass
    chance, outcomes = random.Random(0), Counter()
    for format, sample in samples().items():
        for _ in range(600):
            (path := folder / "sample").write_bytes(damaged(sample, chance))
            options = dict(labelled=format != "criteo_test", max_bad_rows=chance.choice([0, 9]))
            try:
                rows = read_rows(path, format=format, **options)
                assert rows.starts[-1] == len(rows.keys)
                assert (np.diff(rows.starts) >= 0).all()
                assert np.isfinite(rows.values).all()
                outcomes["read"] += 1
            except UsageError:
                outcomes["refused"] += 1
    print(outcomes["read"], outcomes["refused"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
