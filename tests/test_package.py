"""What a wheel holds. `.ci/fresh-install` also installs one, in a new environment."""

import ast
import subprocess
import sys
import zipfile
from collections import Counter

from support.commands import ROOT


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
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
