"""What MkDocs adds to docs/ as it builds the site. mkdocs.yml names this file."""

import re
from pathlib import PurePosixPath

from command_pages import command_pages, table_of_commands
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from python_pages import python_pages, table_of_modules
from repository_pages import DOCS, ROOT, source_pages, with_site_links

_REFERENCES = {"commands.md": command_pages, "python.md": python_pages}


def on_config(config: MkDocsConfig) -> None:
    config.nav = _with_reference_pages(config.nav)


def on_files(files: Files, config: MkDocsConfig) -> None:
    changelog = ROOT / "CHANGELOG.md"
    pages = {"changelog.md": with_site_links(changelog.read_text("utf-8"), ROOT)}
    for path, markdown in (pages | command_pages() | python_pages()).items():
        files.append(File.generated(config, path, content=markdown))
    for path, markdown in source_pages().items():
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, path, content=markdown, inclusion=unlisted))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """A page in docs/ asks for a generated part by a comment, which GitHub does not show."""
    if page.file.generated_by:
        return markdown
    parts = {"readme": _readme, "commands": table_of_commands, "modules": table_of_modules}
    markdown = _with_bare_pipes(with_site_links(markdown, DOCS))
    return re.sub(r"<!-- site: (\w+) -->", lambda asked: parts[asked[1]](), markdown)


def _readme() -> str:
    """Without its title and its table of pages, for which the home page has its own."""
    text = (ROOT / "README.md").read_text("utf-8")
    return with_site_links(text[text.index("\n") : text.index("\n## Docs\n")], ROOT)


def _with_bare_pipes(markdown: str) -> str:
    """In code within a table, GitHub needs a pipe escaped, and MkDocs would show the backslash."""

    def bare(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    return re.sub(r"^\|.*", bare, markdown, flags=re.M)


def _with_reference_pages(nav: object) -> object:
    if isinstance(nav, list):
        return [_with_reference_pages(entry) for entry in nav]
    if isinstance(nav, dict):
        return {title: _with_reference_pages(entry) for title, entry in nav.items()}
    if nav in _REFERENCES:
        return {PurePosixPath(nav).stem.title(): [{"Overview": nav}, *_REFERENCES[nav]()]}
    return nav
