"""Run as `python -m tests.benchmarks.interventions [part ...]`."""

import functools
import sys

from tests.benchmarks.interventions import findings, pretrained, speed
from tests.benchmarks.timing import machine

PARTS = {
    **{
        name: functools.partial(findings.main, name)
        for name in ("bottleneck", "incomplete", "confounder")
    },
    "strategies": findings.strategies,
    "image": pretrained.image,
    "text": pretrained.text,
    **{name: functools.partial(speed.main, [name]) for name in ("edits", "curve", "finetuning")},
}

if __name__ == "__main__":
    if strangers := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown part {', '.join(strangers)}. Choose from {', '.join(PARTS)}.")
    print(machine(), end="\n\n")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
