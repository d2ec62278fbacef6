"""Pages for the files outside docs/ that the manual links to, so the site needs no repository."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"

_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
_LANGUAGES = {".py": "python", ".toml": "toml", ".sbatch": "sh", ".yml": "yaml"}
_CODE_OR_LINK = re.compile(r"^ *```.*?^ *```|\]\((?P<path>[^)#:\s]+)(?=[#)])", re.S | re.M)


def with_site_links(markdown: str, folder: Path) -> str:
    """For text that was written in `folder`, and is shown at the top of the site.

    A link that leads nowhere stays as it is, for MkDocs to refuse.
    """

    def rewritten(found: re.Match[str]) -> str:
        target = _target(found, folder)
        return f"]({_place_of(target)}" if target else found[0]

    return _CODE_OR_LINK.sub(rewritten, markdown)


def source_pages() -> dict[str, str]:
    """The examples, and every other file or folder that a page links to."""
    linked = {
        _target(found, page.parent)
        for page in (*_PAGES, *DOCS.glob("*.md"))
        for found in _CODE_OR_LINK.finditer(page.read_text("utf-8"))
    }
    paths = {p for p in linked if p and _place_of(p).startswith("source/")} | {ROOT / "examples"}
    paths |= {file for folder in paths if folder.is_dir() for file in _files_in(folder)}
    return {_place_of(p): _listing(p) if p.is_dir() else _source(p) for p in sorted(paths)}


def _target(found: re.Match[str], folder: Path) -> Path | None:
    path = (folder / found["path"]).resolve() if found["path"] else None
    return path if path and path.exists() and ROOT in path.parents else None


def _place_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix().removeprefix(".")  # hosts hide names with a dot
    return _PAGES.get(path, f"source/{name}/index.md" if path.is_dir() else f"source/{name}.md")


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in _LANGUAGES)


def _listing(folder: Path) -> str:
    lines = [f"# {folder.relative_to(ROOT)}/", "", "| file | what it is |", "|---|---|"]
    for file in _files_in(folder):
        summary = re.search(r'^(?:"""|# )(.*?)(?:""")?$', file.read_text("utf-8"), re.M)
        name = file.relative_to(folder).as_posix()
        lines.append(f"| [`{name}`]({name}.md) | {summary[1] if summary else ''} |")
    return "\n".join(lines)


def _source(file: Path) -> str:
    language, text = _LANGUAGES.get(file.suffix, "text"), file.read_text("utf-8")
    unsearched = "---\nsearch: {exclude: true}\n---\n"
    return f"{unsearched}# `{file.relative_to(ROOT)}`\n\n````{language}\n{text.rstrip()}\n````\n"
