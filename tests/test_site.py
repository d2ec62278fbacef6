"""The generated parts of the site. `make docs` checks its links, anchors and navigation."""

import re

import pytest
from command_pages import CommandHelp, page_of
from repository_pages import DOCS, ROOT, source_pages, with_site_links


@pytest.mark.parametrize(
    ("folder", "written", "shown"),
    [
        (DOCS, "faults.md#divergence", "faults.md#divergence"),
        (DOCS, "../README.md#limits", "index.md#limits"),
        (DOCS, "../CHANGELOG.md", "changelog.md"),
        (DOCS, "../examples/own_loop.py", "source/examples/own_loop.py.md"),
        (DOCS, "../examples/ported", "source/examples/ported/index.md"),
        (DOCS, "../examples/absent.py", "../examples/absent.py"),
        (DOCS, "https://nats.io", "https://nats.io"),
        (ROOT, "docs/language.png", "language.png"),
    ],
)
def test_a_link_leads_to_the_same_place_in_the_site(folder, written, shown):
    code = f"```python\nrows[0]({written})\n```"
    assert with_site_links(f"[a]({written})\n{code}", folder) == f"[a]({shown})\n{code}"


def test_an_example_is_shown_whole():
    page = source_pages()["source/examples/own_loop.py.md"]
    assert (ROOT / "examples/own_loop.py").read_text() in page


def test_a_commands_page_has_its_own_defaults():
    page = page_of(CommandHelp(("train", "text")))
    for name, default in {"batch-size": 16, "optimizer": "adamw", "epochs": 3}.items():
        assert re.search(rf"^\| `--{name} .*\| {default} \|$", page, re.MULTILINE)


def test_the_home_page_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (DOCS / "index.md").read_text()))
    assert {page.name for page in DOCS.glob("*.md")} - linked == {"index.md"}
