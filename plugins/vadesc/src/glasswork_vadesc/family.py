"""The settings of VaDeSC, and its fit."""

import math
from typing import Any, ClassVar, Literal

import attrs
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

_HELD_OUT, _MOST_HELD_OUT = 0.15, 5000
_LEAST_ROWS, _LEAST_EVENTS = 10, 3
_RESCORED_ROWS = 20_000  # Beyond this, the held-out rows would add nothing to the Cox score.
_NETWORK_BATCH = 32


def _widths(value: Any) -> tuple[int, ...]:
    widths = tuple(value) if np.iterable(value) else (value,)
    if not widths or not all(isinstance(w, int | np.integer) and 0 < w <= 8192 for w in widths):
        raise gw.SettingsError(f"hidden must list widths from 1 to 8192, but is {value!r}.")
    return tuple(map(int, widths))


@attrs.frozen(kw_only=True, eq=False)
class VaDeSC(gw.Family):
    """Finds subgroups of patients that differ in their features and in their survival.

    A variational autoencoder with a Gaussian mixture prior and a Weibull model for each cluster
    (Marcinkevičs, *Explore, Support, and Interact*, 2024, chapter 4).
    """

    name: ClassVar[str] = "vadesc"
    needs: ClassVar[tuple[str, ...]] = ("time", "event")

    clusters: int | None = gw.setting(
        None,
        "The number of clusters. By default it is chosen on held-out rows.",
        at_least=1,
        at_most=50,
    )
    latent: int | None = gw.setting(
        None,
        "The size of the embedding. By default half the features, up to 16.",
        at_least=1,
        at_most=64,
    )
    hidden: tuple[int, ...] = gw.setting(
        (128, 128), "The widths of the encoder's hidden layers.", converter=_widths
    )
    shape: float | None = gw.setting(
        None,
        "A fixed Weibull shape. By default shapes and baseline are learnt.",
        at_least=0.01,
        at_most=50,
    )
    horizon: float | None = gw.setting(
        None, "The time of the output `survival`. By default the median event time.", above=0
    )
    variant: Literal["vadesc", "vade", "vae_weibull"] = gw.setting(
        "vadesc",
        "`vade` clusters without the times. `vae_weibull` clusters after training, by k-means.",
    )
    survival_weight: float = gw.setting(
        10.0, "The weight of the survival likelihood. 1 gives the plain bound.", at_least=1
    )
    encoder: Any = gw.setting(None, "Your own untrained module, from inputs to one vector a row.")
    decoder: Any = gw.setting(None, "Your own module, from the encoder's output back to its input.")
    backbone: Any = gw.setting(None, "A pretrained model or module that gives the features.")
    layer: str | None = gw.setting(
        None, "The backbone's layer. By default the one before its head."
    )
    tune: bool | None = gw.setting(
        None, "Whether survival trains the features. By default an encoder's, not a backbone's."
    )
    restarts: int = gw.setting(12, "The random starts of the mixture.", at_least=1, at_most=100)
    epochs: int = gw.setting(40, "The most epochs of a stage.", at_least=1)
    patience: int = gw.setting(8, "The epochs without improvement after which to stop.", at_least=1)
    learning_rate: float = gw.setting(3e-3, "Of Adam, for the hidden layers.", above=0)
    batch_size: int | None = gw.setting(
        None,
        "Rows a step. By default 256 or 512, and 32 through an encoder or backbone.",
        at_least=2,
    )
    seed: int = gw.setting(0, "Seeds the split, the starts and the training.", at_least=0)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        encoder, backbone = self.encoder is not None, self.backbone is not None
        conflicts = {
            "Give encoder= or backbone=, not both.": encoder and backbone,
            "decoder= needs the encoder= that it undoes.": self.decoder is not None and not encoder,
            "layer= names a layer of backbone=, which is not given.": self.layer and not backbone,
            "tune=True needs an encoder= or a backbone=.": self.tune and not (encoder or backbone),
            "variant='vade' keeps the times from the features, so it cannot tune them.": (
                self.tune and self.variant == "vade"
            ),
            "variant='vae_weibull' needs clusters=.": self.variant == "vae_weibull"
            and not self.clusters,
        }
        for message, conflict in conflicts.items():
            if conflict:
                raise gw.SettingsError(message)

    def fit(self, data: gw.Data, device: torch.device) -> SurvivalModel:
        """Fit on `data`, holding out some of its rows unless it has validation rows."""
        train, held = self._split(data)
        time, event = outcomes.of(train)
        earliest = float(time[time > 0].min()) / 2
        horizon = self.horizon or max(float(np.median(time[event])), earliest)
        tuned = self.encoder is not None if self.tune is None else self.tune
        tuned = tuned and self.variant != "vade"
        with kit.seeded(self.seed, device):
            source = self._source(data, train, held, device)
            cohort, held_cohort = (Cohort.of(source, part, earliest) for part in (train, held))
            network, rows = start.build(source, cohort, self.latent, self.hidden, horizon)
            trainer = Trainer(
                rows,
                start.rows_of(network, source, held_cohort),
                start.proportional(rows, 1, 1, self.shape),
                self.batch_size or (256 if len(rows) < 20_000 else 512),
                self.epochs,
                self.patience,
                self.learning_rate,
                self.survival_weight,
            )
            network, found = stages.train(self, network, trainer)
            if tuned:
                fetchers = map(source.fetcher, (train, held))
                found.history = trainer.end_to_end(
                    network, fetchers, self.batch_size or _NETWORK_BATCH
                )
                cohort, held_cohort = (Cohort.of(source, part, earliest) for part in (train, held))
            if self.variant == "vae_weibull":
                stages.cluster_afterwards(network, _codes(network, cohort), self.clusters or 1)
            scores = evaluate(
                network, _codes(network, held_cohort), held_cohort.log_time, held_cohort.event
            )
            if data.validation is None and not tuned and len(rows) <= _RESCORED_ROWS:
                start.rescore(network, cohort := cohort.join(held_cohort))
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

    def _split(self, data: gw.Data) -> tuple[gw.Data, gw.Data]:
        time, event = outcomes.of(data)
        if not event.any():
            raise gw.DataError("Every row is censored, so there is nothing to learn survival from.")
        train, held = data.hold_out(
            min(_HELD_OUT, _MOST_HELD_OUT / len(time)), seed=self.seed, stratify=event
        )
        time, event = outcomes.of(train)
        if len(time) < _LEAST_ROWS or event.sum() < _LEAST_EVENTS:
            raise gw.DataError(
                f"Training needs {_LEAST_ROWS} rows and {_LEAST_EVENTS} events besides those held "
                f"out, but has {len(time)} and {event.sum()}."
            )
        if not time.any():
            raise gw.DataError("Every time is 0.")
        if (self.clusters or 1) > len(time):
            raise gw.SettingsError(f"clusters is {self.clusters}, with {len(time)} training rows.")
        return train, held

    def _source(self, data: gw.Data, train: gw.Data, held: gw.Data, device: torch.device) -> Source:
        if self.backbone is not None:
            return sources.pretrained(self.backbone, train, self.layer, bool(self.tune), device)
        front = sources.plain(data, train, device)
        if self.encoder is None:
            return front
        return sources.autoencoder(
            front,
            self.encoder,
            self.decoder,
            (train, held),
            self.batch_size or _NETWORK_BATCH,
            epochs=self.epochs,
            patience=math.ceil(self.patience / 2),
            learning_rate=self.learning_rate / 2,
            seed=self.seed,
        )


@torch.no_grad()
def _codes(network: Network, cohort: Cohort) -> Tensor:
    return torch.cat([network.encode(network.summary(f))[0] for f in cohort.features.split(4096)])
