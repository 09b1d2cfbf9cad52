import torch

import glasswork as gw
from glasswork import kit


def rows():
    with kit.seeded(5):
        x = torch.randn(40, 6)
    return gw.Data(x, y=x[:, :3].argmax(1))


CASES = {
    "simplex": lambda: {"corpus": rows()},
    "nearest_neighbours": lambda: {"corpus": rows()},
    "nearest_miss": lambda: {"corpus": rows()},
    "tracin": lambda: {"corpus": rows()},
    "influence": lambda: {"corpus": rows()},
    "counterfactual": lambda: {"reference": rows(), "count": 2, "fixed": [1]},
}
