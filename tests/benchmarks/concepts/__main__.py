"""Run with `python -m tests.benchmarks.concepts [shares level tcav car scale learners]`."""

from tests.benchmarks.concepts.findings import learners, level, shares
from tests.benchmarks.concepts.speed import car, scale, tcav
from tests.benchmarks.timing import main

main({part.__name__: part for part in (shares, level, tcav, car, scale, learners)})
