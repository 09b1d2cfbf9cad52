"""For each kind of model, the page gives what the same calls give in Python."""

import base64
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import glasswork as gw
from glasswork_workbench import page
from glasswork_workbench.page import demo
from tests import pretrained
from tests.plugins.workbench.page import subjects
from tests.plugins.workbench.page.visiting import served, upload

ROW, FRAME = ["55", "0.3", "1"], pd.DataFrame({"crp": [55.0], "pain": [0.3], "ward": ["west"]})
SAVED = Path(__file__).parents[2]


def close(tensor):
    return pytest.approx(tensor.flatten().tolist(), abs=1e-4)


def kinds(client):
    return [(one["kind"], one["several"]) for one in client.ask("page")["model"]["inputs"]]


def agrees(client, model, x, *inputs):
    """Compare the concepts, the prediction with the first concept present, and the ranking."""
    case, known = client.open(*inputs), {model.concepts.names[0]: 1}
    assert case["values"] == close(model.output("concepts").predict(x))
    after = model.intervener(x)(known)
    after = after if model.kind == "values" else model.spec.probabilities(after)
    shown = sorted(client.predict(case, {0: 1}), reverse=True)[:5]
    assert shown == close(after.flatten().sort(descending=True).values[:5])
    expected = gw.explain("next_concept", model, x, known=known).values[0].nan_to_num()
    ranked = client.rank(case, {0: 1})
    assert [one["change"] for one in ranked] == close(
        expected.sort(descending=True)[0][: len(ranked)]
    )
    assert len(ranked) == min((expected > 0).sum(), 3)
    assert all(expected[one["concept"]] == pytest.approx(one["change"], abs=1e-4) for one in ranked)
    return case


@pytest.fixture(scope="module")
def table():
    with served(subjects.table()) as client:
        yield client


@pytest.mark.parametrize(("classes", "groups"), [(2, 2), (3, 3), (8, 3), (0, 3)])
def test_a_bottleneck_on_a_table(classes, groups):
    model = subjects.table(classes)
    with served(model) as client:
        case = agrees(client, model, FRAME, [ROW])
    assert len(case["groups"]) == groups
    total = sum(torch.tensor(group["counts"]) for group in case["groups"])
    assert torch.equal(total, model.histograms.counts.sum(1))
    for group in case["groups"][:2]:
        position = model.histograms.classes.index(group["name"])
        assert group["counts"] == model.histograms.counts[:, position].tolist()


@given(st.none() | st.floats(0, 1), st.none() | st.integers(0, 2), st.none() | st.floats(-20, 20))
def test_any_corrections_give_what_intervene_gives(table, fluid, wall, size):
    model = subjects.table()
    expected = model.intervene(FRAME, {"fluid": fluid, "wall": wall, "size": size}).sigmoid()
    assert table.predict(table.open([ROW]), {0: fluid, 1: wall, 2: size})[1:] == close(expected)


def test_numbers_as_people_type_them(table):
    case = table.open([[" 55,0 ", "3e-1", "1"]])
    assert case["values"] == table.open([ROW])["values"]
    assert table.predict(case, {2: " 7,5"}) == table.predict(case, {2: 7.5})
    gaps = subjects.table().output("concepts").predict(FRAME.assign(crp=np.nan, ward=None))
    assert table.open([["n/a", "0.3", ""]])["values"] == close(gaps)


@pytest.mark.parametrize(
    ("views", "words"),
    [
        ([["high", "0", "1"]], "crp must be a number"),
        ([["1,234", "0", "1"]], "Type 1234 or 1.234"),
        ([["1", "0", "2"]], "ward takes only east, west"),
        ([["1e300", "0", "1"]], "out of range"),
        ([["", "", ""]], "empty"),
        ([ROW, ROW], "the most is 1"),
        ([["1"]], "does not fit"),
        ([[1, 2, 3]], "does not fit"),
    ],
)
def test_a_bad_row_is_named(table, views, words):
    assert words in table.refusal(views)


@pytest.mark.parametrize("wrong", [{0: 2}, {1: 0.5}, {1: 3}, {2: "wide"}, {2: 1e300}, {9: 1}, [1]])
def test_a_bad_correction_is_refused(table, wrong):
    assert table.ask(f"cases/{table.open([ROW])['id']}/prediction", 422, given=wrong)


def test_a_concept_comes_from_the_column_that_sets_it(table):
    for column, name in [(0, "crp"), (3, "pain")]:
        (part,) = table.locate(column, [["80", "1.5", "1"]])
        assert part["method"] == "Kernel SHAP"
        assert (part["views"][0]["cells"][0]["name"], part["views"][0]["cells"][0]["weight"]) == (
            name,
            1,
        )


def test_a_probed_network_on_a_table():
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    x, concepts, _ = subjects.patients()
    steps = (StandardScaler(), ["crp", "pain"]), (OneHotEncoder(), ["ward"])
    network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    wrapped = gw.wrap(network, preprocess=make_column_transformer(*steps).fit(x), reference=x)
    model = subjects.probed(wrapped, x, concepts.assign(noise=np.arange(300) % 2))
    with served(model) as client:
        agrees(client, model, FRAME, [ROW])
        assert "needs every value" in client.refusal([["", "0.3", "1"]])
        assert client.locate(0, [ROW])[0]["views"][0]["cells"][0]["name"] == "crp"
        weak = [concept["weak"] for concept in client.ask("page")["model"]["concepts"]]
    assert weak == [False, False, False, True]


def test_finding_the_input_leaves_a_users_preprocessing_on():
    x = torch.randn(100, 3)
    network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    concepts = {"a": x[:, 0] > 0, "b": x[:, 1] > 0}
    model = subjects.probed(gw.wrap(network, preprocess=lambda rows: rows * 3), x, concepts)
    before = model.predict(x)
    with served(model) as client:
        agrees(client, model, x[:1], [list(map(str, x[0].tolist()))])
        assert client.locate(0, [["1", "1", "1"]])[0]["method"] == "Kernel SHAP, against zeros"
    assert torch.equal(model.predict(x), before)


@pytest.mark.parametrize("white", [1, 255])
def test_an_upload_gets_the_size_and_scale_of_the_training_pixels(white):
    pixels, concepts = subjects.squares()
    x = torch.tensor(pixels[:, None]).float() * white / 255
    data = gw.Data(x, y=concepts["bright"] & concepts["dark"], concepts=concepts)
    model, picture = gw.fit("concept_bottleneck", data, **subjects.QUICK), subjects.picture()
    with served(model) as client:
        case = agrees(client, model, x[:1], [upload(picture)])
        large = picture.resize((480, 480), Image.Resampling.NEAREST).convert("RGB")
        assert client.open([upload(large, format="tiff")])["values"] == pytest.approx(
            case["values"], abs=0.05
        )


def test_a_probed_network_on_pictures_shows_the_planted_square():
    model, (pixels, concepts) = subjects.probed_pictures(), subjects.squares()
    row = int(np.argmax(concepts["bright"] & ~concepts["dark"]))
    files = [upload(subjects.picture(row))]
    with served(model) as client:
        agrees(client, model, torch.tensor(pixels[row, None, None]) / 255, files)
        (part,) = client.locate(0, files)
    assert (part["method"], part["views"][0]["peak"]) == ("Grad-CAM", "at the top left")


def test_normalised_pixels_need_the_users_transform():
    from torchvision import transforms

    steps = transforms.Grayscale(), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)
    read, concepts = transforms.Compose(steps), subjects.squares()[1]
    x = torch.stack([read(Image.fromarray(one)) for one in subjects.squares()[0]])
    model = subjects.probed(subjects.convolutions(), x, concepts, layer="1")
    with served(model) as client:
        assert kinds(client) == [("array", False)]
    with served(gw.wrap(model, preprocess=read)) as client:
        agrees(client, model, x[:1], [upload(subjects.picture())])


def test_views_of_tables_and_texts():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(128, 8)

        def forward(self, ids):
            return self.embedding(ids).mean(1)

    x, concepts, risk = subjects.patients(60)
    letters = gw.wrap(Words(), preprocess=lambda text: torch.tensor(list(text.ljust(14).encode())))
    notes = [["fluid" if fluid else "dry", "seen"] for fluid in concepts.fluid]
    visits = [x.iloc[i : i + 2] for i in range(60)]
    data = gw.Data(
        {"notes": {"views": notes}, "visits": {"views": visits}}, y=risk > 0, concepts=concepts
    )
    model = gw.fit("concept_bottleneck", data, backbone={"notes": letters}, **subjects.QUICK)
    with served(model) as client:
        assert kinds(client) == [("text", True), ("table", True)]
        both = {"notes": {"views": [["fluid", "dry"]]}, "visits": {"views": [FRAME]}}
        agrees(client, model, both, ["fluid", " dry "], [ROW, ["", "", ""]])
        agrees(client, model, {**both, "notes": {"views": [[]]}}, [""], [ROW])
        parts = client.locate(0, ["fluid", "dry"], [ROW])
    assert [[view["kind"] for view in part["views"]] for part in parts] == [
        ["tokens"] * 2,
        ["cells"],
    ]


def test_any_other_input_is_a_numpy_file():
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.last = nn.Linear(2, 8), nn.Linear(8, 2)

        def forward(self, x):
            return self.last(self.step(x).tanh().mean(1))

    x = torch.randn(100, 30, 2) + torch.randn(100, 1, 2)
    model = subjects.probed(Sequence(), x, (x.mean(1) > 0).int(), layer="step")
    with served(model) as client:
        assert kinds(client) == [("array", False)]
        agrees(client, model, x[:1], [upload(x[0].numpy().astype(">f8"))])
        assert client.locate(0, [upload(x[0].numpy())])[0]["views"][0]["kind"] == "picture"
        assert "not a .npy file" in client.refusal([upload(np.array([{}]), "objects.npy")])
        assert "The model failed" in client.refusal([upload(np.zeros((30, 5)))])


def test_a_model_with_nothing_but_intervene():
    model, x = subjects.bare(), torch.tensor([[1.0, 2, 3]])
    with served(model) as client:
        case = client.open([["1", "2", "3"]])
        assert case["groups"] == []
        assert client.predict(case, {}) == close(model.predict(x))
        assert client.predict(case, {1: 0}) == close(
            model.intervene(x, torch.tensor([[np.nan, 0]]))
        )
        assert [one["concept"] for one in client.rank(case, {1: 0})] == [0]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("bottleneck/saved/table", [("table", False)]),
        ("bottleneck/saved/lstm", [("table", True), ("array", False)]),
        ("interventions/saved/appended", [("table", False)]),
    ],
)
def test_files_of_the_first_release_are_served(file, expected):
    with served(gw.load(SAVED / f"{file}.glass")) as client:
        assert kinds(client) == expected


@pytest.mark.pretrained
@pytest.mark.parametrize("kind", ["probe", "views"])
def test_a_pretrained_resnet(kind):
    resnet, photo = pretrained.resnet18(), pretrained.photograph()
    turned = [photo.rotate(180 * (i % 2) + i) for i in range(12)]
    concepts = {"upright": np.arange(12) % 2 == 0, "tilted": np.arange(12) > 5}
    if kind == "probe":
        model, x = subjects.probed(resnet, turned, concepts, layer="layer4"), [photo]
    else:
        data = gw.Data([[one] for one in turned], y=concepts["upright"], concepts=concepts)
        model = gw.fit("concept_bottleneck", data, backbone=resnet, **subjects.QUICK)
        x = [[photo, turned[1]]]
    files = [upload(one, compress_level=1) for one in (x if kind == "probe" else x[0])]
    with served(model) as client:
        case = agrees(client, model, x, files)
        (part,) = client.locate(0, files)
    assert part["method"] == {"probe": "Grad-CAM", "views": "HiResCAM"}[kind]
    assert len({view["overlay"] for view in part["views"]}) == len(files)
    best = model.classes[int(model.predict(x).argmax())]
    assert kind == "views" or case["prediction"]["rows"][0]["name"] == best
    seen = Image.open(io.BytesIO(base64.b64decode(part["views"][0]["input"].partition(",")[2])))
    assert np.mean(seen, (0, 1)) == pytest.approx(np.mean(photo, (0, 1)), abs=12)


@pytest.mark.pretrained
def test_a_probed_text_classifier():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    pairs = [
        (a, b) for a in ("nurse", "ward", "meal") for b in ("kind", "superb", "rude", "awful")
    ] * 2
    concepts = {
        "praise": [b in ("kind", "superb") for _, b in pairs],
        "staff": [a == "nurse" for a, _ in pairs],
    }
    texts, text = [f"The {a} was {b}." for a, b in pairs], "The tagine was superb."
    wrapped = gw.wrap(module, preprocess=tokenizer)
    model = subjects.probed(wrapped, texts, concepts, layer="distilbert.transformer.layer.4")
    with served(model) as client:
        agrees(client, model, [text], [text])
        (view,) = client.locate(0, [text])[0]["views"]
        assert "tokens, but the model takes" in client.refusal(["word " * 600])
    assert view["tokens"] == ["the", "tagine", "was", "superb", "."]
    assert view["tokens"][np.argmax(view["weights"])] == "superb"


def test_the_demo_reads_its_samples():
    with served() as client:
        described = client.ask("page")
        borderline, clear, calm = (client.open(*one["inputs"]) for one in described["samples"])
        assert 0.3 < client.predict(borderline, {})[1] < 0.7 < client.predict(borderline, {0: 1})[1]
        assert client.predict(calm, {})[1] < 0.1 < 0.85 < client.predict(clear, {})[1]
        scans, labs = described["samples"][0]["inputs"]
        ring, values = (client.locate(c, scans, labs)[1]["views"][0]["cells"][0] for c in (5, 6))
        assert abs(ring["weight"]) < abs(values["weight"]) / 2  # Lab values say little of the size.
        assert "also needs Lab values" in client.refusal(scans, [])
        assert [part["name"] for part in client.locate(4, [], labs)] == ["Lab values"]


def test_the_demo_can_be_fitted_again():
    assert demo.fit(rows=40, epochs=1).concepts.columns == demo.model().concepts.columns


@pytest.mark.parametrize("model", [nn.Linear(2, 2), gw.wrap(nn.Linear(2, 2))])
def test_a_model_without_concepts_is_refused(model):
    with pytest.raises(gw.ModelError, match="concept_probe"):
        page.start(model)


def test_a_missing_plugin_is_named(table, monkeypatch):
    monkeypatch.setattr(gw, "methods", list)
    case = table.open([ROW])
    assert "interventions plugin" in table.ask(f"cases/{case['id']}/next", 422, given={})
    assert "attribution plugin" in table.ask("source", 422, inputs=[[ROW]], column=0)
    assert table.predict(case, {0: 1}) != table.predict(case, {0: 0})
    with pytest.raises(gw.PluginError, match="bottleneck plugin"):
        page.start()


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_answers(table):
    with served(subjects.table().to("cuda")) as client:
        case, expected = client.open([ROW]), table.open([ROW])
        assert client.predict(case, {0: 1}) == pytest.approx(
            table.predict(expected, {0: 1}), abs=1e-4
        )
        assert client.rank(case, {})[0]["concept"] == table.rank(expected, {})[0]["concept"]
        assert client.locate(0, [ROW])[0]["views"]


def test_concepts_may_be_named_by_numbers():
    with served(subjects.bare(("1", "2"))) as client:
        for column in (0, 1):
            (part,) = client.locate(column, [["1", "2", "3"]])
            assert part["views"][0]["cells"]
