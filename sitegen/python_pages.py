"""A page for each public module, which mkdocstrings fills from the source without importing it."""

import json
import re

from repository_pages import DOCS

_ROW = re.compile(r"^\| `(looseknit[.\w]*)` \| (.*) \|$", re.M)
_MADE_BY_A_FUNCTION = {"merge_init_into_class": False}
_OPTIONS = {
    "Job": _MADE_BY_A_FUNCTION,
    "Predictor": _MADE_BY_A_FUNCTION,
    # Their other methods are for their framework to call.
    "GossipStrategy": {"members": False},
    "GossipTrainer": {"members": False},
    "GossipSFTTrainer": {"members": False},
}
_FOR_FM = {
    "inherited_members": True,
    "show_if_no_docstring": True,
    "filters": ["^(fit|pre|part|dec|save|load)"],
}


def python_pages() -> dict[str, str]:
    return {_path(module): _page(module, names) for module, names in _public_names().items()}


def table_of_modules() -> str:
    rows = [
        f"| [`{module}`]({_path(module)}) | "
        + ", ".join(f"[`{name}`]({_path(module)}#{module}.{name})" for name in names)
        + " |"
        for module, names in _public_names().items()
    ]
    return "\n".join(["| module | names |", "|---|---|", *rows])


def _public_names() -> dict[str, list[str]]:
    """A test holds this table to each module's `__all__`."""
    rows = _ROW.findall((DOCS / "architecture.md").read_text("utf-8"))
    return {module: re.findall(r"\w+", names) for module, names in rows}


def _path(module: str) -> str:
    return f"python/{module}.md"


def _page(module: str, names: list[str]) -> str:
    parts = [f"# {module}"]
    for name in names:
        options = _FOR_FM if module == "looseknit.fm" else _OPTIONS.get(name, {})
        parts.append(f"::: {module}.{name}\n    options: {json.dumps(options)}")
    return "\n\n".join(parts)
