"""The published procedure in plain PyTorch, with the settings of the thesis for Lorenz 96, F=10."""

import numpy as np
import torch
from torch import nn

EPOCHS = 1000
_LAGS, _HIDDEN, _BATCH, _SPARSITY, _SMOOTHNESS = 5, 50, 64, 3.0, 0.0125


def fit(series, epochs=EPOCHS, seed=0, device="cpu"):
    """Train one MLP for each lag, and give the strengths of Eq. 3.8 as [cause, effect]."""
    torch.manual_seed(seed)
    values = np.asarray(series)
    z = torch.tensor((values - values.mean(0)) / values.std(0), dtype=torch.float32, device=device)
    spans, count = z.unfold(0, _LAGS + 1, 1).mT, z.shape[1]
    networks = nn.ModuleList(
        nn.Sequential(
            nn.Linear(count, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, count**2),
        )
        for _ in range(_LAGS)
    ).to(device)

    def coefficients(window):
        parts = [network(window[:, lag]) for lag, network in enumerate(networks)]
        return torch.stack(parts, 1).unflatten(2, (count, count))

    optimizer = torch.optim.Adam(networks.parameters(), 1e-4)
    for _ in range(epochs):
        for rows in torch.randperm(len(spans), device=device).split(_BATCH):
            window, target = spans[rows, :-1], spans[rows, -1]
            now = coefficients(window)
            # Successors in order of time beside a shuffled batch, as behind the published tables.
            following = coefficients(spans[rows.sort().values, 1:])
            error = ((now * window[..., None]).sum((1, 2)) - target).square().mean()
            # The same as now.norm(dim=1), which is several times slower.
            size = (now.square().sum(1) + 1e-12).sqrt().mean() + now.abs().sum(1).mean()
            loss = error + _SPARSITY * size / 2 + _SMOOTHNESS * (following - now).norm()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        return coefficients(spans[:, :-1]).abs().median(0).values.amax(0).cpu().numpy()
