"""Where the clusters start, how many there are, and how well restarts agree on them."""

import math

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from glasswork_vadesc import em, outcomes
from glasswork_vadesc.likelihood import Mixed
from glasswork_vadesc.mixture import Gaussians, Weibulls
from glasswork_vadesc.network import Network, Rows
from glasswork_vadesc.training import standard_error

_MOST_ROWS = 8000
_MOST_CLUSTERS, _ROWS_A_CLUSTER = 8, 30
_BLUR = 0.5  # From a third on, the two values of a flag fit one Gaussian better than two.
_PRICE = 0.1  # Nats a row. Extra Gaussians that only patch a cluster's tails gain less.


@attrs.frozen(eq=False)
class Placement:
    """The best of the restarts for one number of clusters.

    Attributes:
        gaussians: Its mixture.
        scores: Its log-likelihood of each held-out row.
        stability: The mean adjusted Rand index between its clusters and each other restart's.
    """

    gaussians: Gaussians
    scores: Tensor
    stability: float


class Placer:
    """Places clusters among the network's present embeddings."""

    @torch.no_grad()
    def __init__(self, network: Network, train: Rows, held: Rows, *, timed: bool) -> None:
        from scipy.special import ndtri

        some = torch.randperm(len(train), device="cpu")[:_MOST_ROWS].to(train.event.device)
        self.rows, held = (
            r[r.event.argsort(descending=True, stable=True)] for r in (train[some], held)
        )
        time, event = outcomes.checked(self.rows.log_time.double().exp(), self.rows.event)

        def points(rows: Rows) -> em.Points:
            at = outcomes.numbers(rows.log_time.double().exp(), "time")
            after, before = (
                outcomes.kaplan_meier(time, event, at, before=b) for b in (False, True)
            )
            normal = -ndtri(((after + before) / 2).clip(0.5 / len(time), 1 - 0.5 / len(time)))
            code = network.encode(rows.summary)[0]
            outcome = code.new_tensor(normal) if timed else None
            return em.Points.of(code[:, 1:], code[:, 0], outcome, int(rows.event.sum()))

        self.points, self.held = points(self.rows), points(held)
        self.noise = network.encode(self.rows.summary)[1].exp().mean(0).double().diag()
        if isinstance(network.likelihood, Mixed):
            self.noise += _BLUR * _discrete_spread(network, network.likelihood, self.rows).double()

    def by_features(self, clusters: int, restarts: int) -> Placement:
        """Run EM from random starts, and keep the most likely mixture."""
        # The embedding is whitened, which hides a gap from k-means. The components are not.
        shares = em.seeds(
            self.rows.summary[:, 1 : 1 + len(self.noise)], clusters, restarts if clusters > 1 else 1
        )
        mixtures, joint = em.fit(self.points, shares, self.noise)
        best = int(joint.logsumexp(1).mean(1).argmax())
        labels = joint.max(1).indices
        others = torch.cat([labels[:best], labels[best + 1 :]])
        stability = agreement(labels[best], others) if clusters > 1 else 1.0
        scores = mixtures.log_joint(self.held, self.noise)[0][best].logsumexp(0)
        return Placement(_gaussians(mixtures, best), scores, stability)

    def candidates(self, restarts: int) -> dict[int, Placement]:
        """Place each number of clusters that the rows can support."""
        most = max(1, min(_MOST_CLUSTERS, len(self.rows) // _ROWS_A_CLUSTER))
        return {count: self.by_features(count, restarts) for count in range(1, most + 1)}

    def by_outcome(self, weibulls: Weibulls, *, learn_shape: bool) -> Gaussians:
        """Start from strata of the time, and make `weibulls` one constant hazard for each.

        The last stratum is the censored rows, if there are enough of them.
        """
        rows, events, clusters = self.rows, self.points.events, len(weibulls.intercepts)
        apart = len(rows) - events > len(rows) / (2 * clusters)
        times = rows.log_time[: events if apart else None, None]
        strata = torch.cdist(times, k_means(times, clusters - apart)).argmin(1)
        shares = F.one_hot(F.pad(strata, (0, len(rows) - len(times)), value=clusters - 1), clusters)
        shares = shares.T.float()
        weibulls.slope.requires_grad_(False).zero_()
        weibulls.own_slopes.requires_grad_(False)
        if learn_shape:
            weibulls.log_shape.data.zero_()
        shape = weibulls.shapes().detach()[0]
        exposure = (shares.log() + shape * rows.log_time).logsumexp(1)
        scales = (exposure - (shares @ rows.event).clamp_min(1).log()) / shape
        weibulls.intercepts.data = ((scales - weibulls.centre) / weibulls.spread).nan_to_num(
            neginf=0
        )
        return _gaussians(em.fit(self.points, shares[None], self.noise, iterations=1)[0], 0)


def _discrete_spread(network: Network, likelihood: Mixed, rows: Rows) -> Tensor:
    """Give the covariance of the embedding if only the discrete columns varied, each on its own.

    A column such as sex cuts any cohort into perfect clumps. Blurred by this, it makes a cluster
    only together with other columns.
    """
    features = rows.target.nan_to_num()
    units = torch.eye(features.shape[1], device=features.device)
    z = network.encode(network.summary(F.pad(units, (0, 0, 1, 0))))[0][:, 1:]
    effects = z[1:] - z[0]
    spread: Tensor = (
        effects.T @ (features.T @ features / len(features) * likelihood.groups) @ effects
    )
    return spread


def _gaussians(mixtures: em.Mixtures, restart: int) -> Gaussians:
    return Gaussians(
        mixtures.weights[restart], mixtures.means[restart], mixtures.covariances[restart]
    )


def choose(candidates: dict[int, Placement]) -> int:
    """Give the fewest clusters within a standard error of the best on the held-out rows.

    Each cluster has a price, since with enough rows one more always fits a little better.
    """
    net = {count: placed.scores - _PRICE * count for count, placed in candidates.items()}
    best = max(net.values(), key=lambda scores: float(scores.mean()))
    return min(
        k for k, scores in net.items() if (best - scores).mean() <= standard_error(best - scores)
    )


def agreement(own: Tensor, others: Tensor) -> float:
    """Give the mean adjusted Rand index of labels (N,) with each row of `others`, or NaN."""
    from sklearn.metrics import adjusted_rand_score

    indices = [adjusted_rand_score(own.cpu().numpy(), other) for other in others.cpu().numpy()]
    return float(np.mean(indices)) if indices else math.nan


def k_means(points: Tensor, clusters: int) -> Tensor:
    """Give the centres, (clusters, width). With too few distinct points, the last one repeats."""
    from sklearn.cluster import KMeans

    array, seed = points.cpu().numpy(), int(torch.randint(2**31, (), device="cpu"))
    count = min(clusters, len(np.unique(array, axis=0)))
    centres = KMeans(count, n_init=4, random_state=seed).fit(array).cluster_centers_
    return points.new_tensor(centres[np.arange(clusters).clip(max=count - 1)])
