"""The command line and the page: python -m tests.benchmarks.workbench [part ...]."""

from tests.benchmarks import timing
from tests.benchmarks.workbench import command_line, page

timing.main(
    {
        "start": command_line.start,
        "verbs": command_line.verbs,
        "tables": command_line.tables,
        "page": page.main,
    }
)
