"""Self-explaining neural networks: linear models whose coefficients vary slowly with the input."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_masks.encoder import Encoder
from glasswork_masks.learner import Learner, perceptron
from glasswork_masks.report import FitReport

if TYPE_CHECKING:
    from glasswork_masks.rows import Rows

_MOST_COEFFICIENTS, _PROTOTYPES, _RIDGE = 200_000, 5, 2.0


@gw.saveable("masks.self_explaining")
class SelfExplaining(nn.Module):
    """Predicts an intercept plus the sum of coefficients(x) times concepts(x) (Eq. 3.3).

    Attributes:
        continuous: 1 for the encoded inputs along which a gradient means something. So coefficients
            may differ freely between the levels of a category or of a flag.
    """

    continuous: Tensor

    def __init__(
        self, encoder: Encoder, label: kit.Label, hidden: int, concepts: int | None
    ) -> None:
        super().__init__()
        width = len(encoder.owners)
        self.encoder, self.label, self.learnt = encoder, label, concepts is not None
        self.concepts = perceptron(width, hidden, concepts) if concepts else nn.Identity()
        self.coefficients = perceptron(width, hidden, label.width * (concepts or width))
        self.register_buffer("continuous", torch.ones(width, device="cpu"))
        self.offset = nn.Parameter(torch.zeros(label.width, device="cpu"))
        for parameter in self.coefficients[-1].parameters():
            nn.init.zeros_(parameter)

    @property
    def intercept(self) -> Tensor:
        """The raw intercept. It learns quickly, or else useless features would stand in for it."""
        return 10 * self.offset

    def terms(self, z: Tensor, *, held: bool = False) -> tuple[Tensor, Tensor]:
        """Give (N, outputs, K) coefficients and (N, 1, K) concepts, on the standardised scale.

        If `held`, no gradient reaches z through the concepts.
        """
        coefficients = self.coefficients(z).unflatten(1, (self.label.width, -1))
        return coefficients, self.concepts(z.detach() if held else z)[:, None]

    def steepness(self, z: Tensor, raw: Tensor, weights: Tensor) -> Tensor:
        """Give each row's |grad f|, where f is the sum of (N, outputs) `raw` under `weights`.

        With the concepts held, that is the gap |grad f - coefficients' Jacobian(concepts)| of
        Eq. 3.5, by the product rule. So no Jacobian is formed.
        """
        (slope,) = torch.autograd.grad((raw * weights).sum(), z, create_graph=True)
        return ((slope * slope) @ self.continuous + 1e-12).sqrt()

    def relative_gap(self, z: Tensor, weights: Tensor) -> Tensor:
        """Give the gap as a share of the gradient's norm."""
        z = z.detach().requires_grad_()
        gap, whole = (
            self.steepness(z, torch.mul(*self.terms(z, held=held)).sum(2), weights).detach()
            for held in (True, False)
        )
        return gap / (whole + 1e-3)

    def forward(self, x: Any) -> dict[str, Tensor]:
        """Give the `target`, and the `coefficients` and `concepts` in the user's units."""
        coefficients, concepts = self.terms(self.encoder(x))
        raw = (coefficients * concepts).sum(2) + self.intercept
        unit = 1 if self.learnt else self.encoder.table.scale
        return {
            "target": (raw * self.label.scale + self.label.mean).squeeze(1),
            "coefficients": (coefficients * self.label.scale / unit).squeeze(1),
            "concepts": concepts[:, 0] * unit,
        }

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the concepts."""
        if self.learnt:
            count = len(list(self.concepts.parameters())[-1])
            return tuple(f"concept {i}" for i in range(count))
        levels = self.encoder.table.columns.levels
        return tuple(
            name if level is None else f"{name} = {level}"
            for name in self.encoder.names
            for level in levels.get(name) or [None]
        )


@attrs.frozen(kw_only=True, eq=False)
class Senn(Learner):
    """A linear model whose coefficients are a slowly varying function of the input.

    After Alvarez-Melis and Jaakkola 2018, as defined in Marcinkevičs 2024, section 3.1.2.
    """

    name: ClassVar[str] = "senn"
    needs: ClassVar[tuple[str, ...]] = ("y",)

    robustness: float = gw.setting(
        0.1, "The weight that makes the coefficients the prediction's gradient.", at_least=0
    )
    concepts: int | None = gw.setting(
        None, "How many concepts to learn. By default the features serve.", at_least=1, at_most=4096
    )
    reconstruction: float = gw.setting(
        1.0, "The weight that makes learnt concepts describe the features.", at_least=0
    )
    sparsity: float = gw.setting(0.002, "The weight of the contributions' size.", at_least=0)

    def fit(self, data: gw.Data, device: torch.device) -> gw.Model:
        """Fit the network, and describe its coefficients on held-out rows."""
        rows = self._rows(data, device)
        label, width = rows.targets.labels[0], len(rows.encoder.owners)
        if (count := label.width * (self.concepts or width)) > _MOST_COEFFICIENTS:
            raise gw.SettingsError(
                f"A row would have {count} coefficients, one for each class and concept; the most "
                f"is {_MOST_COEFFICIENTS}. Learn fewer concepts, with concepts=."
            )
        with kit.seeded(self.seed, device):
            network = SelfExplaining(rows.encoder, label, self.hidden, self.concepts).to(device)
            decoder = perceptron(self.concepts or 1, self.hidden, width).to(device)
            fixed = _signs(rows.held.y)
        seen = rows.train.z  # Besides its two values, a flag has 0 where it was missing.
        network.continuous.copy_(
            ((seen > seen.amin(0)) & (seen < seen.amax(0)) & (seen != 0)).any(0)
        )

        def loss(z: Tensor, y: Tensor, signs: Tensor) -> Tensor:
            with torch.enable_grad():
                coefficients, concepts = network.terms(z := z.detach().requires_grad_(), held=True)
                raw = (parts := coefficients * concepts).sum(2)
                gap = network.steepness(z, raw, signs) if self.robustness else 0
            total = rows.loss(raw + network.intercept, y).add(gap, alpha=self.robustness)
            total = total.add(parts.abs().sum((1, 2)), alpha=self.sparsity / label.width)
            if self.concepts:
                total = total + self.reconstruction * (decoder(concepts[:, 0]) - z).square().mean(1)
            return total.mean()

        histories = {} if network.learnt else {"linear": self._linear(network, rows)}
        trained = nn.ModuleList([network, *[decoder] * network.learnt])
        histories["network"] = self._train(
            trained,
            rows,
            lambda some: loss(rows.train.z[some], y := rows.train.y[some], _signs(y)),
            lambda: loss(rows.held.z, rows.held.y, fixed),
            "the self-explaining network",
        )
        return rows.model(
            network, _report(network, rows, histories, fixed), "coefficients", "concepts"
        )

    def _linear(self, network: SelfExplaining, rows: "Rows") -> kit.History:
        """Start from a ridge regression, which stays if the rows are too few for anything more."""
        slopes = network.coefficients[-1].get_parameter("bias")

        def loss(z: Tensor, y: Tensor) -> Tensor:
            raw = F.linear(z, slopes.view(network.label.width, -1), network.intercept)
            return rows.loss(raw, y).mean()

        ridge = _RIDGE / len(rows.train.z)
        return self._train(
            nn.ParameterList([slopes, network.offset]),
            rows,
            lambda some: loss(rows.train.z[some], rows.train.y[some]) + ridge * slopes @ slopes,
            lambda: loss(rows.held.z, rows.held.y),
            "the linear model",
            share=0.2,
        )


def _signs(y: Tensor) -> Tensor:
    """Mix the outputs at random, so that one backward pass serves all classes."""
    return (torch.rand_like(y) - 0.5).sign() / math.sqrt(y.shape[1])


def _report(
    network: SelfExplaining, rows: "Rows", histories: dict[str, kit.History], signs: Tensor
) -> FitReport:
    gaps = network.relative_gap(rows.held.z, signs)
    with torch.no_grad():
        coefficients, concepts = network.terms(rows.held.z)
        parts, scale = coefficients * concepts, network.label.scale
        statistics = {"mean absolute contribution": scale * parts.abs().mean((0, 1))}
        if network.label.width == 1:
            own = coefficients[:, 0] * scale / (1 if network.learnt else rows.encoder.table.scale)
            statistics |= {
                "mean coefficient": own.mean(0),
                "its deviation": own.std(0, correction=0),
            }
        prototypes = None
        if network.learnt:
            top = network.concepts(rows.train.z).topk(min(_PROTOTYPES, len(rows.train.z)), 0)[1]
            prototypes = rows.train.ids[top.T.cpu().numpy()]
    return FitReport(
        dims=("concept",),
        names=network.names,
        statistics=gw.tree.apply(Tensor.cpu, statistics),
        histories=histories,
        prototypes=prototypes,
        diagnostics={
            **rows.scores(parts.sum(2) + network.intercept),
            "gradient_gap": float(gaps.median()),
        },
    )


@attrs.frozen(kw_only=True, eq=False)
class SennContributions(gw.Explainer):
    """A self-explaining network's own terms, which with its intercept sum to the prediction."""

    name: ClassVar[str] = "senn"

    target: Any = gw.setting(
        None, "A class's number or name, or a list with one for each row. By default the predicted."
    )

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch."""
        network = model.module
        if not isinstance(network, SelfExplaining) or next(iter(model.outputs)) != "target":
            raise gw.ModelError(
                "senn reads the prediction of a model made by gw.fit('senn', ...). To build one on "
                "your model's features, pass it there as backbone=."
            )

        def run(rows: slice) -> tuple[Tensor, ...]:
            with torch.no_grad():
                found, z = model.tap(
                    gw.tree.take(data.x, rows), ["encoder"], lambda _, z: z.clone()
                )
            return found["target"], z["encoder"]

        output, z = gw.tree.concat(list(model.in_batches(run, len(data), data.x)))
        target = gw.Target.resolve(model, data, self.target, None, output)
        probe = output.new_zeros(len(z), network.label.width).requires_grad_()
        (weights,) = torch.autograd.grad(target.score(probe).sum(), probe)  # It is linear.
        coefficients, concepts = network.terms(z)
        values = network.label.scale * (weights[..., None] * coefficients * concepts).sum(1)
        intercept = network.intercept * network.label.scale + network.label.mean
        diagnostics = {
            "intercept": weights @ intercept,
            "gradient_gap": network.relative_gap(z, weights),
        }
        encoder, names = network.encoder, network.names if network.learnt else None
        if names is None:
            total = values.new_zeros(len(z), len(encoder.names))
            values = total.index_add(1, encoder.owners, values)
        return encoder.result(kit.Attribution, model, data, target, values, diagnostics, names)
