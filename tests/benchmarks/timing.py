"""Timing and tables for the benchmarks."""

import itertools
import os
import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch


def clock():
    """Read processor time on one thread, which other programs do not disturb, or else wall time."""
    alone = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    return time.process_time() if alone else time.perf_counter()


def timed(function, repeats=3, warm=True):
    """Give the median seconds of a call, and its last result."""
    if warm:
        function()
    seconds = []
    for _ in range(repeats):
        started = clock()
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(clock() - started)
    return statistics.median(seconds), result


def machine():
    """Describe what the figures were measured on."""
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{platform.machine()}, {torch.get_num_threads()} of {os.cpu_count()} cores{card}, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


def table(header, rows):
    """Print a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
    print()


def peak_megabytes():
    """Give this process's peak resident memory, on Linux. `getrusage` would count its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main(parts):
    """Run the parts that the command line names, or all."""
    if wrong := set(sys.argv[1:]) - set(parts):
        sys.exit(f"No part {', '.join(wrong)}. Choose among {', '.join(parts)}.")
    print(machine(), "\n")
    for name in sys.argv[1:] or parts:
        parts[name]()
