"""The adversary of Eq. 5.7, which reads the predicted concepts from the side representation."""

import torch
from torch import Tensor

_WIDTH, _MEMORY, _RIDGE = 24, 512, 1e-2


class Adversary:
    """A network with a fixed random hidden layer, whose output layer is solved for in each step.

    It is therefore always at its optimum, and the side branch gains nothing by making it wrong.
    """

    def __init__(self, values: Tensor, size: int) -> None:
        """Take the (N, W) predicted concepts, and the size of the side representation."""
        scale, mean = torch.std_mean(values, 0, correction=0)
        self.wanted = (values - mean) / torch.where(scale > 1e-4, scale, torch.inf)
        self.weight = torch.randn(size, _WIDTH, device=values.device) / size**0.5
        self.bias = torch.randn(_WIDTH, device=values.device) / 2
        self.sides, self.rows = values.new_empty(0, size), values.new_empty(0, dtype=torch.long)

    def explained(self, side: Tensor, rows: Tensor) -> Tensor:
        """Give the share of the concepts' variance that it explains on these rows."""
        side = (side - side.mean(0)) / (side.var(0, correction=0) + 1e-8).sqrt()
        features = torch.cat([side, torch.addmm(self.bias, side, self.weight).relu()], 1)
        features, wanted = features - features.mean(0), self.wanted[rows]
        gram, cross = features.T @ features / len(rows), features.T @ wanted / len(rows)
        gram = gram + _RIDGE * torch.eye(len(gram), device=gram.device)
        share: Tensor = (cross * torch.linalg.solve_ex(gram, cross)[0]).sum(0).mean()
        return share

    def penalty(self, side: Tensor, rows: Tensor) -> Tensor:
        """Do the same for a training batch, filled up with recent rows so that few will do."""
        earlier = max(_MEMORY - len(rows), 0)
        sides, known = (
            torch.cat([side, self.sides[:earlier]]),
            torch.cat([rows, self.rows[:earlier]]),
        )
        self.sides, self.rows = sides.detach(), known
        share = self.explained(sides, known)
        # Only this batch has gradients, which stand for those of all the rows.
        return share.detach() + (share - share.detach()) * len(known) / len(rows)
