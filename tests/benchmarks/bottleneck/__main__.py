"""Run the bottleneck's benchmarks: all of them, or the parts named on the command line."""

from tests.benchmarks.bottleneck import real, speed, synthetic
from tests.benchmarks.timing import main

PARTS = {
    "synthetic": synthetic.main,
    "appendicitis": real.appendicitis,
    "digits": real.digits,
    "ceiling": real.ceiling,
    "plain": speed.plain,
    "semi-supervised": speed.semi_supervised,
    "stream": speed.stream,
}

if __name__ == "__main__":
    main(PARTS)
