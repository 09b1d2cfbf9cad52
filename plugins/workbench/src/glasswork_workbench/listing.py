"""The list of installed methods. It needs no reader of data, so it starts sooner than the rest."""

import shutil
import textwrap
from collections.abc import Sequence

import glasswork as gw
from glasswork_workbench.options import Parser
from glasswork_workbench.terminal import COMMANDS, say


def list_methods(arguments: Sequence[str]) -> None:
    """Print the installed methods, and the plugins that failed to load."""
    parser = Parser("list", COMMANDS["list"])
    parser.add_argument("word", nargs="?", metavar="WORD", help="Only this verb's or plugin's.")
    word, installed = parser.parse(arguments).word, gw.methods()
    known = {own for method in installed for own in (method.verb, method.plugin)}
    if word not in (None, *known, *installed.broken):
        raise gw.SettingsError(gw.unknown("verb or plugin", word, sorted(known)))
    rows = [(m.verb, m.name, m.plugin, m.summary) for m in installed]
    rows = [row for row in rows if word in (None, row[0], row[2])]
    widths = [max((len(row[i]) for row in rows), default=0) + 2 for i in range(3)]
    columns = max(shutil.get_terminal_size((200, 24)).columns, sum(widths) + 30)
    for *cells, summary in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        say(textwrap.fill(start + summary, columns, subsequent_indent=" " * len(start)))
    for plugin, why in installed.broken.items():
        say(f"Plugin {plugin!r} failed to load: {why}")
