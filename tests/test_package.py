"""What a wheel holds and needs. `.ci/fresh-install` also installs one, in a new environment."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from collections import Counter
from importlib.metadata import packages_distributions

import pytest
from support.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_US = {"all", "benchmarks", "dev", "docs", "torchft"}
WITH_OTHERS = {"joblib", "llvmlite"}  # scikit-learn's and Numba's, at the versions that they choose


def packages_in(requirements):
    names = set()
    for requirement in requirements:
        if ours := re.fullmatch(r"looseknit\[(\w+)\]", requirement):
            names |= packages_in(PROJECT["optional-dependencies"][ours[1]])
        else:
            names.add(re.match(r"[\w-]+", requirement)[0])
    return names


EXTRAS = {
    name: packages_in(requirements)
    for name, requirements in PROJECT["optional-dependencies"].items()
    if name not in FOR_US
}


@pytest.fixture(scope="module")
def package_of():
    found = packages_distributions().items()
    return {module: names[0].lower().replace("_", "-") for module, names in found}


@pytest.fixture(scope="module")
def nodes():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    return [node for tree in trees for node in ast.walk(tree)]


def test_no_two_classes_share_a_name(nodes):
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(c.name for c in classes).items() if count > 1] == []


def test_the_wheel_has_every_file_of_the_source(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    source = (
        path for path in (ROOT / "src").rglob("*.*") if path.suffix not in (".pyc", ".nbi", ".nbc")
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if name.startswith("looseknit/")}
    assert held == {path.relative_to(ROOT / "src").as_posix() for path in source}
    assert {"looseknit/py.typed", "looseknit/recipes/albert.toml"} < held


def test_all_that_the_source_imports_is_declared(nodes, package_of):
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"looseknit"}
    declared = packages_in(PROJECT["dependencies"]).union(WITH_OTHERS, *EXTRAS.values())
    assert {package_of[module] for module in modules} - declared == set()


def test_an_extra_has_what_it_is_named_for(nodes, package_of):
    calls = [
        [word.value for word in ast.walk(node) if isinstance(word, ast.Constant)]
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require_extra"
    ]
    assert len(calls) > 10
    for extra, *modules in calls:
        assert {package_of[module] for module in modules} <= EXTRAS[extra]


WITHOUT_EXTRAS = """
import importlib, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from looseknit import UsageError, cli
for line in sys.argv[2:]:
    try:
        importlib.import_module(line) if " " not in line else cli._run(line.split())
        print("ran")
    except UsageError as error:
        print(error)
"""
NEEDS = {
    "train image digits --epochs=1 --out=plain": None,
    "fed simulate image digits --clients=2 --rounds=1 --local-epochs=0 --out=simulated": None,
    "looseknit.tasks.table.creation": None,
    "looseknit.tasks.tracks.creation": None,
    "looseknit.training.trained": None,
    "looseknit.report.page": None,
    "train lm a.txt --out=run": "lm",
    "train text a.txt --out=run": "text",
    "train image digits --model=owner/vit --out=run": "text",
    "train image digits --tensorboard --out=run": "tensorboard",
    "train table s3://bucket/a.csv --out=run": "s3",
    "train table gs://bucket/a.csv --out=run": "gs",
    "fed simulate image digits --secure --out=run": "federated",
    "fed simulate image digits --val=digits --dp-epsilon=1 --out=run": "federated",
    "fed serve image --val=digits --port=0 --out=run": "federated",
    "fed join http://127.0.0.1:0 digits --token=a": "federated",
    "looseknit.integrations.accelerate": "transformers",
    "looseknit.integrations.lightning": "lightning",
    "looseknit.integrations.transformers": "transformers",
    "looseknit.integrations.trl": "trl",
}


def test_without_extras_a_command_runs_or_names_the_one_that_it_needs(tmp_path, package_of):
    optional = set().union(*EXTRAS.values())
    hidden = optional | {module for module, package in package_of.items() if package in optional}
    command = [sys.executable, "-c", WITHOUT_EXTRAS, " ".join(hidden), *NEEDS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for (line, extra), said in zip(NEEDS.items(), result.stdout.splitlines(), strict=True):
        assert said.endswith(f"pip install 'looseknit[{extra}]'" if extra else "ran"), line
