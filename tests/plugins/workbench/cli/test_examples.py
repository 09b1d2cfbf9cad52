"""Whole tasks, each in one line."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from matplotlib import cbook
from PIL import Image

import glasswork as gw
from tests import pretrained


def assert_reported(path, *words):
    page = Path(path).read_text("utf-8")
    assert "data:image/png" in page
    assert "could not be shown" not in page
    assert all(word in page for word in words)


def series():
    noise = np.random.default_rng(0).normal(size=(300, 3))
    noise[1:, 1] += 0.9 * noise[:-1, 0]
    frame = pd.DataFrame(noise.round(4), columns=["dose", "Glukose", "pulse"])
    return frame.assign(day=pd.date_range("2024-01-01", periods=300)).sample(frac=1, random_state=0)


def test_a_granger_graph_from_a_spreadsheet(shell):
    with pd.ExcelWriter("series.xlsx") as book:
        series().to_excel(book, startrow=2, index=False)
        book.sheets["Sheet1"].write(0, 0, "Ward 3")
    shell(
        "fit gvar series.xlsx --lags 1 --sparsity 0.1 --smoothness 0 --steps 60 "
        "--explain granger --out graph.glass"
    )
    graph = gw.load("graph.glass")["granger"].graph
    assert list(graph.edges) == [("dose", "Glukose")]
    assert graph["dose"]["Glukose"]["sign"] == 1
    assert_reported("graph.html", "Glukose")

    # The shuffled rows are put in order by their dates, although the model has no such column.
    series().to_csv("series.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    shell("explain granger graph.glass series.csv --out again.glass --no-report")
    np.testing.assert_allclose(
        gw.load("again.glass").strength, gw.load("graph.glass")["granger"].strength
    )


def test_survival_clusters_from_a_cohort_table(shell):
    rng = np.random.default_rng(0)
    frail = rng.integers(2, size=300)
    days = np.where(frail, 100, 2000) * rng.weibull(2, 300)
    cohort = pd.DataFrame(
        {
            "Patient ID": [f"{n:03}" for n in range(300)],
            "age": rng.normal(50 + 25 * frail, 4).round(),
            "crp": rng.normal(3 + 20 * frail, 1).round(1),
            "Größe": rng.choice(["groß", "klein"], 300),
            "days": days.clip(1, 2500).round(),
            "status": np.where(days < 2500, "Dead", "alive"),
        }
    )
    cohort.to_csv("cohort.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    shell(
        "fit vadesc cohort.csv --time days --event status --clusters 2 --epochs 3 --restarts 1 "
        "--encoding cp1252 --explain prototypes --out clusters.glass"
    )
    saved = gw.load("clusters.glass")
    assert saved["vadesc"].columns.names == ("age", "crp", "Größe")
    assert (np.asarray(saved["prototypes"].clusters) == frail).mean() > 0.95
    assert saved["prototypes"].ids[7] == "007"
    assert_reported("clusters.html", "Größe")

    cohort.to_csv("saved.csv", encoding="utf-8-sig", index=False)
    shell("explain ablation clusters.glass saved.csv --output time --rows 007,012 --no-report")
    assert list(gw.load("ablation.glass").ids) == ["007", "012"]


def test_debiasing_a_checkpoint(shell, checkpoint):
    table, net = checkpoint
    out = shell(
        "edit bias_finetuning nets:Risk referrals.csv --weights net.pt --y referred "
        "--protected sex --out fair.glass --weights-out fair.safetensors"
    )
    fair = gw.load("fair.glass", base=net)
    assert f"above {fair.report.threshold:.6g}" in out
    assert_reported("fair.html", "Before the repair")

    plain = copy.deepcopy(net)
    plain.load_state_dict(safetensors.torch.load_file("fair.safetensors"))
    x = torch.tensor(table.iloc[:, :3].to_numpy()).float()

    def gap(decisions):
        return abs(pd.Series(decisions[:, 0].numpy()).groupby(table.sex).mean().diff().iloc[1])

    assert gap(plain(x).sigmoid() > fair.report.threshold) < 0.08 < 0.2 < gap(net(x) > 0)

    # The saved model takes its columns by name, and needs its code again.
    table.iloc[:, ::-1].to_csv("other.csv", index=False)
    line = "explain fairness fair.glass other.csv --y referred --protected sex --no-report"
    assert "made from with --base" in shell.fails(line)
    shell(f"{line} --base nets:Risk")
    assert abs(gw.load("fairness.glass").gap.value) < 0.08


@pytest.mark.pretrained
def test_a_heat_map_for_a_photograph(shell):
    module = pretrained.resnet18()
    shutil.copy(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), "portrait.JPG")
    shell("explain grad_cam timm/resnet18.a1_in1k portrait.JPG --out map.glass")
    saved, direct = gw.load("map.glass"), gw.explain("grad_cam", module, pretrained.photograph())
    torch.testing.assert_close(saved.values, direct.values)
    assert list(saved.ids) == ["portrait.JPG"]
    assert_reported("map.html")


def test_lines_of_text_with_a_transformers_folder(shell):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "care"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    module = transformers.BertForSequenceClassification(config).eval()
    for part in (module, tokenizer):
        part.save_pretrained("bert")
    Path("notes.txt").write_text("good care\r\n\r\nbad, bad care\r\n", "utf-8-sig")
    Path("notes.csv").write_text('id,note\n1,good care\n3,"bad, bad care"\n')
    shell.capsys.readouterr()
    direct = gw.explain(
        "ablation", gw.wrap(module, preprocess=tokenizer), ["good care", "bad, bad care"]
    )
    for data in ("notes.txt", "notes.csv --text note"):
        shell(f"explain ablation bert {data} --out words.glass --no-report")
        torch.testing.assert_close(gw.load("words.glass").values, direct.values)
        assert list(map(int, gw.load("words.glass").ids)) == [1, 3]
    assert "--text" in shell.fails("explain ablation bert notes.csv")
    assert "is an input" in shell.fails("explain ablation bert notes.txt --out bert/config.json")


def test_a_bottleneck_on_images_named_in_a_table(shell):
    rng, rows = np.random.default_rng(0), []
    Path("scans").mkdir()
    for n in range(40):
        red, blue = n % 2, n // 2 % 2
        colours = rng.integers(50, size=(12, 12, 3)) + 200 * np.array([red, 0, blue])
        Image.fromarray(colours.astype(np.uint8)).save(f"scans/{n}.png")
        rows.append((f"scans\\{n}.png", red, blue, ["well", "ill"][red]))
    pd.DataFrame(rows, columns=["file", "c_red", "c_blue", "y"]).to_csv("labels.csv", index=False)
    line = "fit concept_bottleneck labels.csv --images file --concepts 'c_*' --positive ill"
    line += " --epochs 2 --no-report"
    assert "--pixels" in shell.fails(line)
    shell(f"{line} --pixels 8 --out model.glass")
    assert gw.load("model.glass").concepts.names == ("c_red", "c_blue")
    shell("explain concept_effects model.glass scans --no-report")
    assert len(gw.load("concept_effects.glass").ids) == 40

    shell(f"{line} --pixels 8 --backbone nets:pictures --layer 1 --out probed.glass")
    assert "concepts" in shell("report probed.glass --base nets:pictures --table concepts.xlsx")
