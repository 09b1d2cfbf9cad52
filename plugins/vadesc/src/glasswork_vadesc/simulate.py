"""The two simulators of Marcinkevičs (2024), Appendix B.2, with their ground truth."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

import glasswork as gw
from glasswork import kit

_SMALLEST = np.finfo(float).tiny


@attrs.frozen(eq=False, repr=False)
class Simulation:
    """Simulated patients.

    Attributes:
        data: Features, observed times and events.
        clusters: The true cluster of each row, (N,).
        prior: The true cluster probabilities given the features, (N, clusters).
        scales: The true Weibull scale of each row, were it in each cluster, (N, clusters).
    """

    data: gw.Data
    clusters: NDArray[np.int64]
    prior: NDArray[np.float64]
    scales: NDArray[np.float64]


def synthetic(
    rows: int = 60_000,
    columns: int = 1000,
    *,
    clusters: int = 3,
    latent: int = 16,
    separation: float = 0.5,
    shape: float = 1.0,
    censored: float = 0.3,
    seed: int = 0,
) -> Simulation:
    """Draw a Gaussian mixture, and map it to features by a random network and to Weibull times.

    Args:
        rows: The number of patients.
        columns: The number of features.
        clusters: The number of equally likely clusters.
        latent: The dimension of the mixture.
        separation: Each coordinate of a cluster's mean is uniform within plus or minus this.
        shape: The Weibull shape.
        censored: The chance that a row is censored.
        seed: Seeds every draw.
    """
    from scipy.special import softmax

    _check(censored, rows=rows, columns=columns, clusters=clusters, latent=latent, shape=shape)
    rng = np.random.default_rng(seed)
    means = rng.uniform(-separation, separation, (clusters, latent))
    variances = np.stack([kit.random_spd(latent, rng).diagonal() for _ in range(clusters)])
    slopes, intercepts = rng.uniform(-10, 10, (clusters, latent)), rng.uniform(-10, 10, clusters)
    members = rng.integers(clusters, size=rows)
    z = means[members] + np.sqrt(variances[members]) * rng.standard_normal((rows, latent))

    network = kit.random_mlp(latent, (latent + columns) // 2, columns, rng)
    parts = np.array_split(z, 1 + rows // 4096)
    x = np.concatenate([network(part).astype(np.float32) for part in parts])

    scales = np.maximum(np.logaddexp(0, z @ slopes.T + intercepts), _SMALLEST)
    time = scales[np.arange(rows), members] * rng.weibull(shape, rows)
    event = rng.random(rows) >= censored
    time = np.where(event, time, time * rng.random(rows))
    distances = ((z[:, None] - means) ** 2 / variances + np.log(variances)).sum(2)
    prior = softmax(-distances / 2, axis=1)
    return Simulation(gw.Data(x, time=time, event=event), members, prior, scales)


def surv_mnist(
    images: Any, digits: Any, *, clusters: int = 5, censored: float = 0.3, seed: int = 0
) -> Simulation:
    """Group the classes of labelled images into clusters, each with an exponential survival time.

    Args:
        images: The images, such as MNIST's.
        digits: The class of each.
        clusters: The number of clusters. Each gets at least one class.
        censored: The least share of censored rows. All are censored at one random time.
        seed: Seeds every draw.
    """
    _check(censored, clusters=clusters)
    classes, labels = np.unique(np.asarray(digits), return_inverse=True)
    if clusters > len(classes):
        raise gw.SettingsError(f"clusters is {clusters}, but there are {len(classes)} classes.")
    rng = np.random.default_rng(seed)
    groups = np.concatenate([range(clusters), rng.integers(clusters, size=len(classes) - clusters)])
    members = rng.permutation(groups)[labels]
    scales = 150 / np.exp(rng.uniform(0.5, 15, clusters))
    time = rng.exponential(scales[members])
    end = rng.uniform(time.min(), np.quantile(time, 1 - censored))
    data = gw.Data(images, time=np.minimum(time, end), event=time < end)
    return Simulation(data, members, np.eye(clusters)[members], np.tile(scales, (len(time), 1)))


def _check(censored: float, **positive: float) -> None:
    if not 0 <= censored < 1:
        raise gw.SettingsError(f"censored must be at least 0 and below 1, not {censored}.")
    for name, value in positive.items():
        if not value > 0:
            raise gw.SettingsError(f"{name} must be above 0, not {value}.")
