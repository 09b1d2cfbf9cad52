"""The order of training, from the linear start to numbered clusters."""

import copy
import math
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor, nn

from glasswork import kit
from glasswork_vadesc import placing, start
from glasswork_vadesc.forecast import Forecast
from glasswork_vadesc.mixture import Gaussians
from glasswork_vadesc.network import Network
from glasswork_vadesc.training import Trainer, standard_error

if TYPE_CHECKING:
    from glasswork_vadesc.family import VaDeSC

_RACE_STEPS, _RACE_EVENTS = 100, 30
_RACE_MARGIN, _RACE_ERRORS = 0.03, 1.65  # In nats a row, and in standard errors.


@attrs.define
class Findings:
    """What training passes on to the report."""

    start: str = "features"
    stability: float = math.nan
    candidates: dict[int, tuple[float, float]] = attrs.Factory(dict)
    history: kit.History = attrs.Factory(lambda: kit.History((), (), 0))


def train(settings: "VaDeSC", network: Network, trainer: Trainer) -> tuple[Network, Findings]:
    """Train all that follows the features."""
    found, variant = Findings(), settings.variant
    trainer.autoencoder(network)
    if variant != "vae_weibull":
        placer = placing.Placer(network, trainer.train, trainer.held, timed=variant == "vadesc")
        if settings.clusters is None:
            tried = placer.candidates(settings.restarts)
        else:
            tried = {settings.clusters: placer.by_features(settings.clusters, settings.restarts)}
        chosen = tried[settings.clusters or placing.choose(tried)]
        network.gaussians, found.stability = chosen.gaussians, chosen.stability
        found.candidates = {k: (float(c.scores.mean()), c.stability) for k, c in tried.items()}
    clusters, latent = network.gaussians.means.shape
    network.weibulls = start.proportional(trainer.train, clusters, 1 + latent, settings.shape)
    if variant == "vade":
        found.history = trainer.unsupervised(network)
        trainer.survival(network)
        return network, found
    trainer.survival(network)
    if clusters > 1 and trainer.held.event.sum() >= _RACE_EVENTS:
        network = _race(network, trainer, placer, settings.shape, found)
    found.history = trainer.joint(network, trainer.epochs, anneal=True)
    trainer.decoder(network)
    return network, found


def _race(
    network: Network, trainer: Trainer, placer: placing.Placer, shape: float | None, found: Findings
) -> Network:
    """Try clusters that start as strata of the time, and keep them if they predict clearly better.

    They do where a subgroup shares a prognosis and not a look, which no EM on the features finds.
    """
    held, (clusters, latent) = trainer.held, network.gaussians.means.shape
    shared = (network.features, network.summary, network.restore)

    def twin(model: Network) -> Network:
        return copy.deepcopy(model, {id(part): part for part in shared})

    def stratified(rival: Network) -> Network:
        rival.weibulls = start.proportional(trainer.train, clusters, 1 + latent, shape, bend=False)
        rival.gaussians = placer.by_outcome(rival.weibulls, learn_shape=shape is None)
        return rival

    def run(runner: Network) -> Forecast:
        trainer.joint(runner, trainer.epochs_for(_RACE_STEPS, 10), anneal=False)
        return runner.forecast(runner.encode(held.summary)[0])

    rival, again = stratified(twin(network)), twin(network)
    ahead = run(rival)
    first, second = (f.log_likelihood(held.log_time, held.event) for f in (ahead, run(network)))
    lead = (first - second).detach()
    if not lead.mean() > (_RACE_ERRORS * standard_error(lead)).clamp_min(_RACE_MARGIN):
        return network
    labels = run(stratified(again)).log_weights.argmax(1)
    found.start = "outcome"
    found.stability = placing.agreement(ahead.log_weights.argmax(1), labels[None])
    return rival


def cluster_afterwards(network: Network, code: Tensor, clusters: int) -> None:
    """Put k-means clusters in place of the single one. All share its survival model."""
    z = code[:, 1:]
    centres = placing.k_means(z, clusters)
    variance = torch.cdist(z, centres).amin(1).square().mean() / z.shape[1] + 1e-6
    covariances = (variance * z.new_ones(clusters, z.shape[1])).diag_embed()
    network.gaussians = Gaussians(z.new_ones(clusters), centres, covariances)
    _take_clusters([network.weibulls], z.new_zeros(clusters, dtype=torch.long))


@torch.no_grad()
def sort_by_risk(network: Network, code: Tensor) -> list[int]:
    """Number the clusters from the lowest risk to the highest, and count the rows of each."""
    forecasts = [network.forecast(part) for part in code.split(4096)]
    weights = torch.cat([forecast.log_weights for forecast in forecasts])
    risk = torch.cat([forecast.log_odds(network.log_times) for forecast in forecasts])
    order = (risk.sigmoid() @ weights.softmax(0)).argsort()
    _take_clusters([network.gaussians, network.weibulls], order)
    return weights[:, order].argmax(1).bincount(minlength=len(order)).tolist()


def _take_clusters(parts: list[Any], clusters: Tensor) -> None:
    for part in parts:
        for name in part.BY_CLUSTER:
            setattr(part, name, nn.Parameter(getattr(part, name).detach()[clusters]))
