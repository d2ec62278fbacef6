"""A page for each command, from the very panels that its `--help` prints."""

import functools
import io
import re
from collections.abc import Iterator

from cyclopts.help import HelpEntry, HelpPanel
from rich.console import Console

from looseknit.cli import create_app
from looseknit.cli.help import markdown_of, with_true_defaults

Command = tuple[str, ...]


class CommandHelp:
    """A formatter of cyclopts that keeps what it is given."""

    def __init__(self, command: Command) -> None:
        self.command, self.panels = command, list[HelpPanel]()
        app = create_app(list(command))
        app.help_formatter = self
        app.help_print(command, console=Console(file=io.StringIO()))

    def render_usage(self, _console: object, _options: object, usage: object) -> None:
        self.usage = str(usage).strip()

    def render_description(self, _console: object, _options: object, description: object) -> None:
        self.description = description.primary_renderable.markup.strip()
        self.summary = re.split(r"\.\s", self.description)[0].removesuffix(".")

    def __call__(self, _console: object, _options: object, panel: HelpPanel) -> None:
        self.panels.append(with_true_defaults(panel, self.command))

    def entries(self, kind: str) -> list[HelpEntry]:
        return [entry for panel in self.panels if panel.format == kind for entry in panel.entries]


def command_pages() -> dict[str, str]:
    return {_path(help): page_of(help) for help in _every_help()}


def table_of_commands() -> str:
    rows = [
        f"| [`{' '.join(help.command)}`]({_path(help)}) | {help.summary} |"
        for help in _every_help()
    ]
    return "\n".join(["| command | what it does |", "|---|---|", *rows])


@functools.cache
def _every_help() -> list[CommandHelp]:
    return list(_helps_under(()))


def _helps_under(command: Command) -> Iterator[CommandHelp]:
    help = CommandHelp(command)
    if help.entries("parameter"):
        yield help
    for entry in help.entries("command"):
        if not entry.names[0].startswith("-"):
            yield from _helps_under((*command, entry.names[0]))


def _path(help: CommandHelp) -> str:
    return f"commands/{'-'.join(help.command)}.md"


def page_of(help: CommandHelp) -> str:
    lines = [f"# looseknit {' '.join(help.command)}", "", _with_code(help.description)]
    lines += ["", "```text", help.usage, "```"]
    for panel in (panel for panel in help.panels if panel.format == "parameter"):
        lines += ["", f"## {panel.title}", "", "| name | meaning | default |", "|---|---|---|"]
        lines += map(_row, panel.entries)
    return "\n".join(lines)


def _row(entry: HelpEntry) -> str:
    labels = (
        f'`{label}`{{: style="white-space: nowrap" }}'
        for label in entry.display_labels_with_metavar
    )
    meaning = _with_code(markdown_of(entry))
    if entry.choices:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in entry.choices)}."
    default = "**required**" if entry.required else _with_code(entry.default or "")
    return f"| {' '.join(labels)} | {meaning} | {default} |"


def _with_code(text: str) -> str:
    """Help names options bare. A bare pipe would end a table's cell."""
    return re.sub(r"`[^`]*`|--\w[\w-]*|\|", lambda found: f"`{found[0].strip('`')}`", text)
