"""The settings of VaDeSC."""

from typing import Any, ClassVar, Literal

import attrs
import numpy as np
import torch

import glasswork as gw
from glasswork_vadesc.model import SurvivalModel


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
    encoder: torch.nn.Module | Any = gw.setting(
        None, "Your own untrained module, from inputs to one vector a row."
    )
    decoder: torch.nn.Module | Any = gw.setting(
        None, "Your own module, from the encoder's output back to its input."
    )
    backbone: gw.Model | Any = gw.setting(
        None, "A pretrained model or module that gives the features."
    )
    layer: str | None = gw.setting(
        None, "The backbone's layer. By default the one before its head."
    )
    tune: bool | None = gw.setting(
        None, "Whether survival trains the features. By default an encoder's, not a backbone's."
    )
    restarts: int = gw.setting(12, "The random starts of the mixture.", at_least=1, at_most=100)
    epochs: int = gw.setting(40, "The most epochs of a stage.", at_least=1)
    patience: int = gw.setting(6, "The epochs without improvement after which to stop.", at_least=1)
    learning_rate: float = gw.setting(5e-3, "Of Adam, for the hidden layers.", above=0)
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
        from glasswork_vadesc import fitting

        return fitting.fit(self, data, device)
