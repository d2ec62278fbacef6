"""The manual's commands and examples run, on small stand-ins for the files that they name.

The tutorial and the guides need no stand-ins: test_guides.py follows them as they are written.
"""

import importlib
import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import forked
from support.commands import ROOT
from support.federation import write_rows
from support.language import write_rhymes, write_sums, write_tiny_model
from support.pictures import colour_folders
from support.sparse import clicks, command, write_libsvm
from support.texts import write_reviews, write_tiny_bert
from support.tracks import write_tracks
from torch.utils.data import DataLoader, TensorDataset

import looseknit
from looseknit import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = ["tutorial", "lm", "own-loop", "internet", "slurm", "consortium", "federated"]
# These need other machines or a replica, so they are only parsed. Other tests run their like.
ELSEWHERE = re.compile(
    r"node1|://|0\.0\.0\.0|fed token|benchmarks/|looseknit (resume|status|doctor$)|federated\.join"
    r"|invite|--hosts|--join|replica.(size|mesh)"
)
# A worker takes seconds to start, so only the README's lines get their workers and steps.
WORKERS = re.compile(r" --(workers|max-restarts|steps) \d+")


def blocks(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text(), re.DOTALL)


def write_clicks(path):
    rows = (
        f"{n},{n % 2},{['Oslo', 'Lima'][n % 2]},{['phone', 'pc'][n % 3 > 0]}" for n in range(99)
    )
    path.write_text("\n".join(["id,click,city,device", *rows]))


def write_phones(folder):
    folder.mkdir()
    for number in range(3):
        write_reviews(folder / f"{number}.csv", 4, seed=number)


def write_criteo(path):
    path.write_text("".join("\t".join([str(n % 2)] * 14 + [""] * 26) + "\n" for n in range(9)))


def write_ctr(run):
    write_clicks(Path("clicks.csv"))
    command("train", "fm", "clicks.csv", "--ignore=id", "--out", run)


STAND_INS = {
    "examples": lambda path: shutil.copytree(ROOT / "examples", path),
    "script.py": lambda path: shutil.copy(ROOT / "examples/own_loop.py", path),
    "pets more-pets photos DATA": colour_folders,
    "cat.jpg": lambda path: shutil.copy(colour_folders(Path("more")) / "red/0.jpg", path),
    "scenes": lambda path: write_tracks(path / "a.csv"),
    "held-out.csv": write_tracks,
    "a.txt b.txt": lambda path: write_rows(path, 20, seed=0),
    "reviews.csv more.csv": lambda path: write_reviews(path, 8),
    "new.txt": lambda path: path.write_text("great film\n"),
    "classes.txt": lambda path: path.write_text("good\nbad\n"),
    "books.txt held-out.txt oslo.txt lima.txt": lambda path: write_rhymes(path, 60),
    "sums.jsonl": lambda path: write_sums(path, 24),
    "distilgpt2": lambda _: write_tiny_model(Path("distilbert/distilgpt2"), "gpt2"),
    "phones": write_phones,
    "clicks.csv new.csv tomorrow.csv": write_clicks,
    "train.svm val.svm test.svm": lambda path: write_libsvm(path, *clicks(200)),
    "more.conf": lambda path: path.write_text("data_in = train.svm\nV_dim = 8\nbatch_size = 100\n"),
    "day_ day_0": lambda _: write_criteo(Path("day_0")),
}


def provide(text):
    words = set(re.findall(r"[\w.-]+", text))
    for names, write in STAND_INS.items():
        for name in words & set(names.split()):
            write(Path(name))
    if re.search(r"(train|simulate) text", text):
        write_tiny_bert(Path("google/bert_uncased_L-2_H-128_A-2"))  # a folder goes before the hub
        write_reviews(Path("test.csv"), 8)
    else:
        write_clicks(Path("test.csv"))
    if 'load("ctr")' in text:
        write_ctr("ctr")


def run_line(line, as_typed):
    if not (found := re.match(r"(\w+=\S+ )?looseknit (.*)", line)):
        return
    arguments = shlex.split(found[2].partition(" > ")[0], comments=True)
    cli._parse(arguments)
    if not ELSEWHERE.search(line):
        if re.search(r"(train|simulate) .* --out run\b", line):  # each such line stands alone
            shutil.rmtree("run", ignore_errors=True)
        if as_typed and "--workers" in arguments:
            forked.looseknit(*arguments)
        else:
            command(*shlex.split(WORKERS.sub("", found[2]), comments=True))


def own_loop():
    model, dataset = torch.nn.Linear(3, 2), TensorDataset(torch.randn(40, 3), torch.arange(40) % 2)
    X, y = clicks(200)
    names = dict(model=model, dataset=dataset, batches=DataLoader(dataset, 8), looseknit=looseknit)
    names |= dict(
        optimizer=torch.optim.SGD(model.parameters()), loss_fn=torch.nn.CrossEntropyLoss()
    )
    names |= dict(itertools=itertools, set_rate=lambda *_: None, estimate_loss=lambda _: 0.0)
    names |= dict(get_batch=lambda: dataset[:8])
    return names | dict(X=X, y=y, weights=y + 1, X_more=X, y_more=y, X_test=X)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p.stem not in GUIDES], ids=lambda p: p.name
)
def test_a_pages_commands_and_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    provide("\n".join(code for _, code in blocks(page)))
    for language, code in blocks(page):
        if language == "sh":
            for line in code.splitlines():
                run_line(line, as_typed=page.name == "README.md")
        elif language == "toml":
            Path("a.toml").write_text(code)
            command("train", "image", colour_folders(Path("a")), "--config=a.toml", "--out=toml")
        elif ELSEWHERE.search(code):
            compile(code, page.name, "exec")
        else:
            exec(code.replace("job.steps(5000)", "job.steps(5)"), own_loop())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_public_names_are_those_that_the_docs_list():
    rows = re.findall(
        r"\| `(looseknit[.\w]*)` \| (.*) \|", (ROOT / "docs/architecture.md").read_text()
    )
    listed = {module: set(re.findall(r"\w+", names)) for module, names in rows}
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert {n for n in module.__all__ if f"{name}.{n}" not in listed} == names
        assert all(hasattr(module, n) for n in module.__all__)
    assert len(listed) == 9
