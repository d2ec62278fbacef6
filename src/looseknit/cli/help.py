"""`--help`, in which an option has one default: the one that this command really uses."""

from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel, InlineText
from rich.console import Console, ConsoleOptions

from looseknit.cli.options.defaults import USUAL, defaults_of


class TrueDefaults(DefaultFormatter):
    def __init__(self, command: tuple[str, ...]) -> None:
        super().__init__()
        self._command = command

    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        super().__call__(console, options, with_true_defaults(panel, self._command))


def with_true_defaults(panel: HelpPanel, command: tuple[str, ...]) -> HelpPanel:
    if panel.format != "parameter":
        return panel
    own = defaults_of(command)
    return panel.copy(entries=[_with_default(entry, own) for entry in panel.entries])


def markdown_of(entry: HelpEntry) -> str:
    return " ".join(getattr(entry.description.primary_renderable, "markup", "").split())


def _with_default(entry: HelpEntry, own: dict[str, str]) -> HelpEntry:
    """A setting that is None until a run begins gives its default in its help's last sentence."""
    meaning, _, in_words = markdown_of(entry).partition("Default: ")
    declared = None if entry.default in (None, "False") else str(entry.default).removesuffix(".0")
    usual = in_words.removesuffix(".") or declared
    name = entry.names[0].removeprefix("--").replace("-", "_") if entry.names else ""
    default = own[name].replace(USUAL, usual or "none") if name in own else usual
    return entry.copy(
        description=InlineText.from_format(meaning.strip() or None, "markdown"),
        default=default and default.replace("`", ""),
    )
