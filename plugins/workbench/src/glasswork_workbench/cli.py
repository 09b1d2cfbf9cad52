"""The `glasswork` command. Its help imports nothing heavy."""

import atexit
import difflib
import gc
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from glasswork_workbench.terminal import COMMANDS, complain, say

_HELP = """usage: glasswork COMMAND ...

Explain, steer and repair PyTorch models.

commands:
{commands}

examples:
  glasswork fit gvar series.xlsx --explain granger --out graph.glass
  glasswork fit vadesc cohort.csv --time days --event status --explain prototypes
  glasswork edit bias_pruning nets:Risk rows.csv --weights net.pt --y ill --protected sex
  glasswork explain grad_cam microsoft/resnet-50 cat.jpg --out cat.glass

For options: glasswork COMMAND --help, or glasswork explain METHOD --help.
Add --traceback to any command to see where an error arose."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status: 0, 1 for a mistake, or 130 after Ctrl-C."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    traceback = "--traceback" in words
    command, *rest = [word for word in words if word != "--traceback"] or ["--help"]
    if command in ("-h", "--help", "help"):
        lines = (f"  {name:9}{text}" for name, text in COMMANDS.items())
        say(_HELP.format(commands="\n".join(lines)))
        return 0
    if command not in (*COMMANDS, "--version"):
        near = difflib.get_close_matches(command, COMMANDS, 1) or COMMANDS
        complain(f"Unknown command {command!r}. Try {', '.join(near)}.")
        return 1
    try:
        if arguments is None:
            _own_the_process()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"Warning: {message}")
            _run(command, rest)
    except SystemExit as done:  # A command's help was printed, or the process was told to end.
        return int(done.code or 0)
    except KeyboardInterrupt:
        complain("Stopped.")
        return 130
    except BrokenPipeError:  # As in: glasswork list | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if traceback:
            raise
        ours = isinstance(error, getattr(sys.modules.get("glasswork"), "GlassworkError", ()))
        complain(str(error) if ours else f"{type(error).__name__}: {error} (See --traceback.)")
        return 1
    return 0


def _own_the_process() -> None:
    """Set up what only a program of its own may change."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Imports make a million objects that never die. The collector need not visit them, nor at exit.
    gc.disable()
    importlib.import_module("glasswork")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def _run(command: str, arguments: list[str]) -> None:
    if command == "--version":
        import glasswork as gw

        return say(f"glasswork {gw.__version__}")
    if command == "list":
        from glasswork_workbench.listing import list_methods

        return list_methods(arguments)
    from glasswork_workbench import commands

    if command in ("fit", "explain", "edit"):
        return commands.verb(command, arguments)
    others = {"run": commands.run, "report": commands.report, "serve": commands.serve}
    return others[command](arguments)
