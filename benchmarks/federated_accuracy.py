"""20 clients and 10 rounds on real text, beside central training.

python benchmarks/federated_accuracy.py DATA    # which holds ag_news/ and tweeteval_emoji/
"""

import argparse
import gzip
import json
import subprocess
import tempfile
from pathlib import Path

from markdown_table import print_table
from processes import LOOSEKNIT

COMMONEST_EMOJI = ("0", "1", "2", "7")

FEDERATED = "fed simulate text --clients 20"
EMOJI = "--val val.txt --config albert"
TUNED = "--max-length 24 --lr 5e-5"
RUNS = {
    "news-federated": (f"{FEDERATED} news.csv", "news-test.csv"),
    "news-central": ("train text news.csv", "news-test.csv"),
    "recipe-federated": (f"{FEDERATED} phones.txt --server-data public.txt {EMOJI}", "test.txt"),
    "recipe-central": (f"train text phones.txt public.txt {EMOJI} --epochs 10", "test.txt"),
    "tuned-federated": (
        f"{FEDERATED} phones.txt --server-data public.txt {EMOJI} {TUNED} --server-lr 3e-6",
        "test.txt",
    ),
    "tuned-central": (f"train text phones.txt public.txt {EMOJI} {TUNED} --epochs 2", "test.txt"),
}


def lines_of(path: Path) -> list[bytes]:
    return (
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    ).splitlines()


def write_data(data: Path, folder: Path) -> None:
    """Every fifth story is for the test. Every tenth training tweet is the server's own."""
    news = lines_of(data / "ag_news" / "test.csv.gz")
    files = {"news.csv": [x for n, x in enumerate(news) if n % 5 < 4], "news-test.csv": news[4::5]}
    for part in ("train", "val", "test"):
        names = (f"{part}_labels.txt", f"{part}_text.txt.gz")
        pairs = zip(*(lines_of(data / "tweeteval_emoji" / name) for name in names), strict=True)
        files[f"{part}.txt"] = [
            b"<<<%b>>>%b" % p for p in pairs if p[0].decode() in COMMONEST_EMOJI
        ]
    tweets = files.pop("train.txt")
    files |= {"phones.txt": [x for n, x in enumerate(tweets) if n % 10], "public.txt": tweets[::10]}
    for name, lines in files.items():
        (folder / name).write_bytes(b"\n".join(lines) + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        write_data(arguments.data, Path(folder))
        for name in arguments.only:
            command, test = RUNS[name]
            subprocess.run([*LOOSEKNIT, *command.split(), "--out", name], cwd=folder, check=True)
            output = subprocess.check_output(
                [*LOOSEKNIT, "evaluate", name, test, "--json"], cwd=folder
            )
            rows.append(
                [name, *(f"{json.loads(output)[key]:.3f}" for key in ("accuracy", "macro_f1"))]
            )
    print_table(["run", "test accuracy", "macro F1"], rows)


if __name__ == "__main__":
    main()
