"""Run as `python -m tests.benchmarks.interventions [part ...]`."""

import functools

from tests.benchmarks.interventions import findings, pretrained, speed
from tests.benchmarks.timing import main

PARTS = {
    **{
        name: functools.partial(findings.main, name)
        for name in ("bottleneck", "incomplete", "confounder")
    },
    "few": findings.few,
    "strategies": findings.strategies,
    "image": pretrained.image,
    "text": pretrained.text,
    **{name: functools.partial(speed.main, [name]) for name in ("edits", "curve", "finetuning")},
}

if __name__ == "__main__":
    main(PARTS)
