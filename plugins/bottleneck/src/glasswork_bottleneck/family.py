"""The settings of a concept bottleneck."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import attrs
import torch

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck.model import Bottleneck

_WIDEST = 16_384


@attrs.frozen(kw_only=True, eq=False)
class ConceptBottleneck(gw.Family):
    """Predict named concepts, and the target from them, so that a user can read and correct both.

    The plain model is that of Koh et al. 2020. Views and the side representation follow
    Marcinkevičs 2024, chapter 5.

    `x` is a table, images, a backbone's input, `{"views": ...}` with any number of views a row, or
    a dict of such modalities. Concept labels and targets may be missing.
    """

    name: ClassVar[str] = "concept_bottleneck"
    needs: ClassVar[tuple[str, ...]] = ("y", "concepts")

    backbone: gw.Model | Any = gw.setting(
        None, "A model that encodes one view, or a dict by modality."
    )
    layer: str | Mapping[str, str] | None = gw.setting(
        None, "Where to cut the backbone. By default before its classifier."
    )
    tune: bool = gw.setting(False, "Whether the backbone is trained too.")
    fusion: Literal["mean", "lstm", "attention"] | None = gw.setting(
        None, "How a row's views are joined; by default their mean. Only 'lstm' sees their order."
    )
    specialise: bool = gw.setting(
        True, "Whether clearly different kinds of view each get their own first layer."
    )
    training: Literal["sequential", "independent", "joint"] = gw.setting(
        "sequential", "Whether the head learns from predicted concepts, true ones, or with them."
    )
    side: int = gw.setting(
        0, "The size of a representation for what the concepts miss.", at_least=0, at_most=_WIDEST
    )
    independence: float = gw.setting(
        0.1, "The weight of the adversary that keeps concepts out of that.", at_least=0
    )
    concept_weight: float = gw.setting(1.0, "The concept loss's weight in joint training.", above=0)
    corrections: float = gw.setting(
        0.5,
        "The share of rows in which the head trains on corrected concepts.",
        at_least=0,
        at_most=1,
    )
    balance: bool = gw.setting(True, "Whether rare classes weigh more in the losses.")
    kinds: str | Mapping[str, str] | None = gw.setting(
        None, "'binary', 'categorical' or 'continuous': for all concepts, or by name."
    )
    target_kind: Literal["binary", "categorical", "continuous"] | None = gw.setting(
        None, "The kind of y. By default it is read from the values."
    )
    positive: str | int | bool | float | None = gw.setting(
        None, "The positive class of a binary y."
    )
    hidden: int = gw.setting(
        256, "The encoder's width. With 0 the concepts are linear.", at_least=0, at_most=_WIDEST
    )
    target_hidden: int = gw.setting(
        64, "The head's width. With 0 the head is linear.", at_least=0, at_most=_WIDEST
    )
    dropout: float = gw.setting(
        0.2, "The share of features dropped in training.", at_least=0, below=1
    )
    weight_decay: float = gw.setting(1.0, "AdamW's decay of the encoder's weights.", at_least=0)
    learning_rate: float = gw.setting(3e-3, "The encoder's step size.", above=0)
    backbone_rate: float = gw.setting(5e-5, "A tuned backbone's step size.", above=0)
    batch_size: int | None = gw.setting(None, "Rows a step. By default 32 to 256.", at_least=1)
    epochs: int = gw.setting(200, "The most epochs of each phase.", at_least=1)
    patience: int | None = gw.setting(
        None, "The epochs without gain that end a phase. By default 2 to 4.", at_least=1
    )
    held_out: float = gw.setting(
        0.2, "The share of rows for stopping, calibration and the report.", above=0, below=1
    )
    seed: int = gw.setting(0, "Seeds the split, the weights and the batches.", at_least=0)

    def fit(self, data: gw.Data, device: torch.device) -> Bottleneck:
        """Fit the model, and score it on held-out rows."""
        from glasswork_bottleneck import fitting

        if self.tune and self.backbone is None:
            raise gw.SettingsError("tune=True needs a backbone= to tune.")
        if data.size is None and data.validation is None:
            data.take([0])  # Refuses a loader that may repeat rows, and asks for validation=.
        with kit.seeded(self.seed, device):
            return fitting.fit(self, data, device)
