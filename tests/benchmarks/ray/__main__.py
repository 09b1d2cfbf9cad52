"""Ray and streamed runs: python -m tests.benchmarks.ray [part ...]."""

from tests.benchmarks import timing
from tests.benchmarks.ray import measure

if __name__ == "__main__":
    timing.main({"speed-up": measure.speed_up, "streaming": measure.streaming})
