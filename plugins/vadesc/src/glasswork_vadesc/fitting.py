"""From data to a fitted model with its report."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_vadesc import outcomes, sources, stages, start
from glasswork_vadesc.model import SurvivalModel, evaluate, outputs_of
from glasswork_vadesc.network import Network
from glasswork_vadesc.report import SurvivalReport
from glasswork_vadesc.sources import Cohort, Source
from glasswork_vadesc.training import Trainer

if TYPE_CHECKING:
    from glasswork_vadesc.family import VaDeSC

_HELD_OUT, _MOST_HELD_OUT = 0.15, 5000
_LEAST_ROWS, _LEAST_EVENTS = 10, 3
_RESCORED_ROWS = 20_000  # Beyond this, the held-out rows would add nothing to the Cox score.
_NETWORK_BATCH = 32


def fit(settings: "VaDeSC", data: gw.Data, device: torch.device) -> SurvivalModel:
    """Fit on `data`, holding out some of its rows unless it has validation rows."""
    train, held = _split(settings, data)
    time, event = outcomes.of(train)
    earliest = float(time[time > 0].min()) / 2
    horizon = settings.horizon or max(float(np.median(time[event])), earliest)
    tuned = settings.encoder is not None if settings.tune is None else settings.tune
    tuned = tuned and settings.variant != "vade"
    with kit.seeded(settings.seed, device):
        source = _source(settings, data, train, held, device)
        cohort, held_cohort = (Cohort.of(source, part, earliest) for part in (train, held))
        network, rows = start.build(source, cohort, settings.latent, settings.hidden, horizon)
        trainer = Trainer(
            rows,
            start.rows_of(network, source, held_cohort),
            start.proportional(rows, 1, 1, settings.shape),
            settings.batch_size or (256 if len(rows) < 2500 else 512),
            settings.epochs,
            settings.patience,
            settings.learning_rate,
            settings.survival_weight,
        )
        network, found = stages.train(settings, network, trainer)
        if tuned:
            fetchers = map(source.fetcher, (train, held))
            found.history = trainer.end_to_end(
                network, fetchers, settings.batch_size or _NETWORK_BATCH
            )
            cohort, held_cohort = (Cohort.of(source, part, earliest) for part in (train, held))
        if settings.variant == "vae_weibull":
            stages.cluster_afterwards(network, _codes(network, cohort), settings.clusters or 1)
        scores = evaluate(
            network, _codes(network, held_cohort), held_cohort.log_time, held_cohort.event
        )
        if data.validation is None and not tuned and len(rows) <= _RESCORED_ROWS:
            cohort = cohort.join(held_cohort)
            network.summary.score(cohort.features, (cohort.log_time, cohort.event))
        sizes = stages.sort_by_risk(network, _codes(network, cohort))
    clustering = {"stability": found.stability, "empty_clusters": sizes.count(0)}
    report = SurvivalReport(
        sizes=tuple(sizes),
        shapes=tuple(network.weibulls.shapes().tolist()),
        candidates=found.candidates,
        history=found.history,
        dims=("cluster",),
        diagnostics={**clustering, "start": found.start, **scores},
    )
    network.requires_grad_(True)
    return source.model.recast(
        SurvivalModel, module=network, outputs=outputs_of(len(sizes)), report=report
    )


def _split(settings: "VaDeSC", data: gw.Data) -> tuple[gw.Data, gw.Data]:
    time, event = outcomes.of(data)
    if not event.any():
        raise gw.DataError("Every row is censored, so there is nothing to learn survival from.")
    train, held = data.hold_out(
        min(_HELD_OUT, _MOST_HELD_OUT / len(time)), seed=settings.seed, stratify=event
    )
    time, event = outcomes.of(train)
    if len(time) < _LEAST_ROWS or event.sum() < _LEAST_EVENTS:
        raise gw.DataError(
            f"Training needs {_LEAST_ROWS} rows and {_LEAST_EVENTS} events besides those held "
            f"out, but has {len(time)} and {event.sum()}."
        )
    if not time.any():
        raise gw.DataError("Every time is 0.")
    if (settings.clusters or 1) > len(time):
        raise gw.SettingsError(f"clusters is {settings.clusters}, with {len(time)} training rows.")
    return train, held


def _source(
    settings: "VaDeSC", data: gw.Data, train: gw.Data, held: gw.Data, device: torch.device
) -> Source:
    if settings.backbone is not None:
        return sources.pretrained(
            settings.backbone, train, settings.layer, bool(settings.tune), device
        )
    front = sources.plain(data, train, device)
    if settings.encoder is None:
        return front
    return sources.autoencoder(
        front,
        settings.encoder,
        settings.decoder,
        (train, held),
        settings.batch_size or _NETWORK_BATCH,
        epochs=settings.epochs,
        patience=math.ceil(settings.patience / 2),
        learning_rate=settings.learning_rate / 3,
        seed=settings.seed,
    )


@torch.no_grad()
def _codes(network: Network, cohort: Cohort) -> Tensor:
    return torch.cat([network.encode(network.summary(f))[0] for f in cohort.features.split(4096)])
