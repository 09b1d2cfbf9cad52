import pytest
import torch
from torch import nn

import glasswork as gw
from tests.plugins.bottleneck.cases import cohort, fitted

X = cohort(20, seed=1).x


def test_effects_equal_interventions_by_hand():
    model = fitted()
    found = gw.explain("concept_effects", model, X, target="True")
    size = found.values[:, 4] + model.concepts.labels[2].scale
    for column, given in (0, {"fluid": "yes"}), (2, {"wall": "thick"}), (4, {"size": size}):
        torch.testing.assert_close(found.if_present[:, column], model.intervene(X, given).sigmoid())
    torch.testing.assert_close(found.if_absent[:, 0], model.intervene(X, {"fluid": 0}).sigmoid())
    typical = float(model.output("concepts").predict(cohort().x)[:, 0].mean())
    wanted = model.predict(X).sigmoid() - model.intervene(X, {"fluid": typical}).sigmoid()
    torch.testing.assert_close(found.effects[:, 0], wanted, atol=0.03, rtol=0)
    assert (found.if_present[:, 0] > found.if_absent[:, 0]).all()
    assert (
        found.to_frame().query("id == 3 and concept == 'size'").value.item() == found.values[3, 4]
    )


def test_the_predicted_class_is_explained_by_default():
    found = gw.explain("concept_effects", fitted(), X)
    torch.testing.assert_close(found.prediction, fitted().probabilities(X).amax(1))
    assert found.explained == [str(bool(logit > 0)) for logit in fitted().predict(X)]


@pytest.mark.parametrize("target", [lambda c: 3 * c["size"], lambda c: c.fluid + c.wall])
def test_other_targets_are_drawn_with_users_text_as_text(target):
    data = cohort(100)
    data = data.replace(y=target(data.concepts), concepts=data.concepts.add_prefix(r"_$\bad$ "))
    found = gw.explain("concept_effects", gw.fit("concept_bottleneck", data, epochs=2), X)
    figure = found.plot(row=2)
    figure.canvas.draw()
    assert any(r"_$\bad$ size" in axes.get_ylabel() for axes in figure.axes)


def test_a_model_without_concepts_is_refused():
    with pytest.raises(gw.ModelError, match="needs a model with concepts"):
        gw.explain("concept_effects", nn.Linear(2, 1), torch.zeros(1, 2))


def test_a_summary_of_many_rows_keeps_the_concepts_apart(tmp_path):
    table = gw.explain_into(tmp_path / "shards", "concept_effects", fitted(), X).summary().table
    effects = gw.explain("concept_effects", fitted(), X).effects
    wanted = dict(zip(("fluid", "wall", "size"), effects.abs().mean(0).tolist(), strict=True))
    assert table["mean_abs"].to_dict() == pytest.approx(wanted, abs=1e-5)
