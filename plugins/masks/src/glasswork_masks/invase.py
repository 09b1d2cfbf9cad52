"""INVASE: a selector of features for each row, as a model and as an explainer of another."""

import copy
from typing import TYPE_CHECKING, Any, ClassVar, cast

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_masks.learner import Learner, Stack, perceptron
from glasswork_masks.mask import Mask
from glasswork_masks.report import FitReport
from glasswork_masks.selection import Critic, Selective, draw, policy_loss

if TYPE_CHECKING:
    from glasswork_masks.rows import Rows

_RELEASE = 0.003


@attrs.frozen(kw_only=True, eq=False)
class Invase(Learner):
    """Select a few features for each row, and predict from those alone.

    After Yoon, Jordon and van der Schaar 2019. The critic learns from random selections and is then
    frozen, so that the selector cannot agree on a code with it (Jethani et al. 2021).
    """

    name: ClassVar[str] = "invase"

    model: gw.Model | nn.Module | None = gw.setting(
        None, "A fixed model to imitate, in place of y. With layer=, its channels are the features."
    )
    sparsity: float | None = gw.setting(
        None,
        "The loss that a feature must save to be selected. By default 0.005, and up to 0.02 for "
        "few rows, from which the critic learns more noise.",
        at_least=0,
    )
    samples: int = gw.setting(
        4, "The selections drawn for a row in a step.", at_least=2, at_most=256
    )

    def check(self, data: gw.Data) -> None:
        """Refuse data without labels, unless a model stands in for them."""
        if self.model is None and not all(d.has("y") for d in (data, data.validation) if d):
            raise gw.DataError("invase needs y: pass gw.Data(x, y=...), or a model= to imitate.")

    def fit(self, data: gw.Data, device: torch.device) -> gw.Model:
        """Train the critic, then the selector, and last adapt a predictor to its selections."""
        rows, histories = self._rows(data, device, self.model), dict[str, kit.History]()
        with kit.seeded(self.seed, device):
            critic = Critic(rows.encoder, self.hidden, rows.targets.width).to(device)
            selector = perceptron(len(critic.owners), self.hidden, len(rows.encoder.names))
            selector.to(device)
            histories["critic"] = self._critic(critic, rows)
            histories["selector"] = self._selector(selector, critic, rows)
        with torch.no_grad():
            train, held = ((selector(part.z) > 0).float() for part in (rows.train, rows.held))
        predictor = copy.deepcopy(critic)
        histories["predictor"] = self._train(
            predictor,
            rows,
            lambda some: rows.loss(
                predictor(rows.train.z[some], train[some]), rows.train.y[some]
            ).mean(),
            lambda: rows.loss(predictor(rows.held.z, held), rows.held.y).mean(),
            "the predictor",
            share=0.2,
            rate=0.3,
        )
        with torch.no_grad():
            rivals = {
                "": predictor(rows.held.z, held),
                "critic_": critic(rows.held.z, held),
                "all_features_": critic(rows.held.z, torch.ones_like(held)),
            }
        scores = {who + k: v for who, raw in rivals.items() for k, v in rows.scores(raw).items()}
        report = FitReport(
            dims=("feature",),
            names=rows.encoder.names,
            statistics={"share of rows selected": held.mean(0).cpu()},
            histories=histories,
            diagnostics={**scores, "features_selected": float(held.sum(1).mean())},
        )
        network = Selective(rows.encoder, selector, predictor, rows.targets)
        return rows.model(network, report, "selection")

    def _critic(self, critic: Critic, rows: "Rows") -> kit.History:
        """Learn to predict from any selection. Half of the rows keep all, the rest a part."""
        features, device = len(rows.encoder.names), critic.owners.device
        groups = torch.cat([critic.owners, torch.arange(features, device=device)])
        stack = Stack(critic.layers, groups, len(rows.train.z))

        def masked(z: Tensor) -> Tensor:
            return critic.join(z, draw(2 * torch.rand_like(z[:, :1]).expand(-1, features)))

        def loss(some: Tensor) -> Tensor:
            losses = rows.loss(stack(masked(rows.train.z[some])), rows.train.y[some])
            return losses.mean() + stack.penalty()

        held = masked(rows.held.z)

        def validate() -> Tensor:
            return rows.loss(stack(held), rows.held.y).mean(1)

        history = self._train(stack, rows, loss, lambda: validate().min(), "the critic")
        stack.give(validate().argmin(), critic.layers)
        return history

    def _selector(self, selector: nn.Module, critic: Critic, rows: "Rows") -> kit.History:
        """Learn cheap selections under which the critic predicts as it does from all features."""
        usual = min(max(25 / len(rows.train.z), 0.005), 0.02)
        price = usual if self.sparsity is None else self.sparsity
        every = rows.train.z.new_ones(1, len(rows.encoder.names))
        with torch.no_grad():
            train, held = (
                rows.targets.probabilities(critic(part.z, every.expand(len(part.z), -1)))
                for part in (rows.train, rows.held)
            )

        def loss(some: Tensor) -> Tensor:
            logits: Tensor = selector(z := rows.train.z[some])
            masks = draw(chances := logits.sigmoid(), self.samples)
            with torch.no_grad():
                costs = rows.loss(critic(z, masks), train[some])
            policy = policy_loss(logits, masks, costs)
            expected = costs.mean(0) + policy - policy.detach()
            # The expected count goes flat near 1, where a feature would stay selected for good.
            count = chances.add(F.softplus(logits), alpha=_RELEASE).sum(1)
            return expected.add(count, alpha=price).mean()

        def validate() -> Tensor:
            mask = torch.gt(selector(rows.held.z), 0).float()
            return (rows.loss(critic(rows.held.z, mask), held) + price * mask.sum(1)).mean()

        return self._train(selector, rows, loss, validate, "the selector", share=0.5, decay=0.1)


def _inherited(name: str) -> Any:
    """Declare a setting of the family again, for the explainer."""
    field = getattr(attrs.fields(Invase), name)
    return attrs.field(default=field.default, metadata=field.metadata)


@attrs.frozen(kw_only=True, eq=False)
class InvaseSelection(gw.Explainer):
    """The features that suffice for each row's prediction.

    A model fitted by `invase` gives its own selection. For any other model, a selector is first
    trained to imitate it on the corpus.
    """

    name: ClassVar[str] = "invase"

    corpus: gw.Data | Any = gw.setting(None, "Rows to train the selector on. They need no labels.")
    layer: str | None = gw.setting(None, "Select among this layer's channels, not the inputs.")
    sparsity: float | None = _inherited("sparsity")
    hidden: int = _inherited("hidden")
    epochs: int = _inherited("epochs")
    seed: int = _inherited("seed")

    def explain(self, model: gw.Model, data: gw.Data) -> Mask:
        """Explain one batch. The selector is trained once, for all batches."""
        from glasswork_masks.readout import Readout

        own = self.corpus is None
        if own and (self.layer is not None or not isinstance(model.module, Selective)):
            raise gw.SettingsError(
                "invase needs corpus=: rows, such as the training data, on which to train a "
                "selector for this model. Or keep one, from gw.fit('invase', rows, model=...)."
            )
        selective = model if own else model.remember(self, lambda: self._imitation(model))
        output, chances = model.predict(data.x), selective.output("selection").predict(data.x)
        diagnostics: dict[str, Any] = {"area": (chances > 0.5).float().mean(1)}
        if not own:
            numbers = model.kind in ("values", "embedding")
            imitation = selective.predict(data.x) if numbers else selective.probabilities(data.x)
            wanted = output if numbers else model.spec.probabilities(output)
            diagnostics["error"] = (
                (imitation.flatten() - wanted.flatten()).view(len(data), -1).abs().amax(1)
            )
        if selective.report is not None:
            diagnostics |= selective.report.diagnostics
        encoder = cast(Selective, selective.module).encoder
        return encoder.result(
            Mask, model, data, Readout.of(model, data, output, None).target, chances, diagnostics
        )

    def _imitation(self, model: gw.Model) -> gw.Model:
        settings = {k: v for k, v in attrs.asdict(self, recurse=False).items() if k != "corpus"}
        return gw.fit(Invase(model=model, **settings), self.corpus, device=model.device)
