"""What results show, what they hold of the corpus, and pretrained models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import glasswork as gw
from tests import models, pretrained
from tests.plugins.cases.cases import CASES

SAVED = Path(__file__).parent / "saved"
WITH_CORPUS = ["simplex", "nearest_neighbours", "nearest_miss", "tracin", "influence"]


def texts_of(figure):
    figure.canvas.draw()
    return " ".join(text.get_text() for text in figure.findobj(lambda o: hasattr(o, "get_text")))


@pytest.mark.parametrize("method", WITH_CORPUS)
def test_a_file_and_a_report_hold_no_input_and_only_the_chosen_ids(method, tmp_path):
    notes = [f"confidential note {i}" for i in range(20)]
    vectors = dict(zip([*notes, "new"], torch.randn(21, 6), strict=True))
    model = gw.wrap(models.mlp(), preprocess=vectors.__getitem__)
    corpus = gw.Data(notes, ids=[f"id-{i:02}" for i in range(20)])
    for given in (notes, corpus):
        result = gw.explain(method, model, ["new"], corpus=given, count=2)
        gw.save(result, tmp_path / "result.glass")
        held = (tmp_path / "result.glass").read_bytes()
        assert b"confidential" not in held
        assert not any(v.numpy().tobytes() in held for vector in vectors.values() for v in vector)
    held += result._repr_html_().encode()
    assert b"confidential" not in held
    assert {name for name in corpus.ids if name.encode() in held} == set(result.member_ids[0])


def test_members_are_shown_only_from_the_corpus_that_was_used():
    frame = pd.DataFrame(
        torch.randn(30, 6).numpy(), columns=[*"abcde", "$x^$"], index=range(100, 130)
    )
    corpus = gw.Data(frame, y=["well", "ill"] * 15)
    result = gw.explain("nearest_neighbours", models.mlp(), frame[:2], corpus=corpus)
    shown = texts_of(result.plot(1, corpus=corpus, data=frame[:2]))
    assert all(part in shown for part in ("$x^$", "y = ill", f"{frame.a[101]:.5g}"))
    with pytest.raises(gw.DataError, match="another order"):
        result.plot(corpus=frame[::-1])
    with pytest.raises(gw.DataError, match="made from 30"):
        result.plot(corpus=frame[:9])
    with pytest.raises(gw.SettingsError, match="row="):
        result.plot(2)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 8, 8), (20, 2), (50,), (2, 3, 8, 8)])
def test_galleries_of_images_and_series(shape):
    net, x = nn.Sequential(nn.Flatten(), models.mlp(np.prod(shape))), torch.randn(9, *shape)
    figure = gw.explain("mmd_critic", net, x, prototypes=2, criticisms=1).plot(data=x)
    assert [len(ax.images) + len(ax.lines) > 0 for ax in figure.axes] == [True] * 3


def test_files_of_the_first_release_load():
    examples = gw.load(SAVED / "examples.glass")
    assert examples.weights[0].tolist() == pytest.approx([0.25, 0.5, 0.25, 0], abs=1e-5)
    assert examples.member_ids == [["b", "a", "c"]]
    assert float(examples.projections[0].values.sum()) == pytest.approx(1, abs=1e-4)
    summary = gw.load(SAVED / "summary.glass")
    assert summary.to_frame().role.tolist() == ["prototype", "prototype", "criticism"]
    assert summary.prototypes.tolist() == [1, 4]
    changes = gw.load(SAVED / "counterfactuals.glass").changes()
    assert changes.to_numpy().tolist() == [["ward", "icu", "day"], ["age", 70, 49]]


@pytest.mark.pretrained
def test_a_pretrained_image_model():
    from PIL import Image

    model, photo = gw.wrap(pretrained.resnet18()), pretrained.photograph()
    corpus = [Image.new("RGB", (64, 64), "blue"), photo.transpose(0), photo.crop((0, 0, 150, 150))]
    result = gw.explain("simplex", model, photo, corpus=corpus)
    assert result.weights[0, 1] > 0.8
    assert len(result.plot(corpus=corpus, data=photo).axes[0].images) == 1
    own = gw.explain("influence", model, corpus[1], corpus=corpus, samples=64)
    assert own.weights[0, 1] == pytest.approx(own.diagnostics["self_influence"].item(), rel=0.01)
    assert (own.members[0, 0], own.diagnostics["layers"]) == (1, "fc")
    changed = gw.explain("counterfactual", model, photo, layer="global_pool", target="bow tie")
    assert model.classes[int(model.module.fc(changed.values).argmax())].startswith("bow tie")


@pytest.mark.pretrained
def test_a_pretrained_text_model():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    model = gw.wrap(module, preprocess=tokenizer)
    corpus, text = ["Superb care.", "A dull, awful film.", "Fine, I guess."], "Wonderful nurses!"
    result = gw.explain("simplex", model, text, corpus=corpus, count=1, projections=True, steps=12)
    (projection,) = result.projections
    assert projection.tokens[0][int(projection.values[0].argmax())] == "superb"
    assert "Superb care." in texts_of(result.plot(corpus=corpus, data=text))
    assert gw.explain("nearest_miss", model, text, corpus=corpus).members[0, 0] == 1
    assert gw.explain("tracin", model, text, corpus=corpus).weights[0, 1] < 0


@pytest.mark.gpu
@pytest.mark.parametrize("method", [*WITH_CORPUS, "mmd_critic", "counterfactual"])
def test_a_gpu_gives_the_cpus_result(method):
    model, x, settings = gw.wrap(models.mlp()), torch.randn(20, 6), CASES.get(method, dict)()
    here, there = (
        gw.explain(method, m, x, **settings).to_frame() for m in (model, model.to("cuda"))
    )
    pd.testing.assert_frame_equal(here, there, atol=0.02)
