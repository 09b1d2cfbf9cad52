"""Attribution beside Captum and shap: python -m tests.benchmarks.attribution [part ...]."""

import warnings

from tests.benchmarks import timing
from tests.benchmarks.attribution import networks, overhead, tables

PARTS = {
    "images": networks.images,
    "layers": networks.layers,
    "small": networks.small,
    "text": networks.text,
    "tables": tables.surrogates,
    "sparse": tables.sparse,
    "others": tables.others,
    "overhead": overhead.calls,
    "memory": overhead.memory,
}

warnings.simplefilter("ignore")
timing.main(PARTS)
