"""Examples and counterfactuals beside their peers: python -m tests.benchmarks.cases [part ...]."""

from tests.benchmarks import timing
from tests.benchmarks.cases import counterfactuals, examples

timing.main(
    {
        "simplex": examples.simplex,
        "quality": examples.quality,
        "neighbours": examples.neighbours,
        "influence": examples.influence,
        "large": examples.large,
        "dice": counterfactuals.beside_dice,
        "optimum": counterfactuals.optimum,
        "images": counterfactuals.images,
    }
)
