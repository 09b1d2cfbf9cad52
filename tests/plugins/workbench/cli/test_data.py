"""Roles, arrays and images."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_workbench import data, images
from glasswork_workbench.roles import Roles, Use


@pytest.fixture
def read(tmp_path):
    def read(text, model=None, needs=(), **roles):
        (tmp_path / "table.csv").write_text(text)
        return data.read(tmp_path / "table.csv", Roles(**roles), Use(model=model, needs=needs))

    return read


def test_a_column_with_a_role_is_no_input(read):
    rows = read(
        "Age,CRP,Ill,Sex,note\n1,2,yes,f,1\n3,4,no,m,x\n",
        y=("ill",),
        protected=("sex",),
        drop=("note",),
    )
    assert list(rows.x) == ["Age", "CRP"]
    assert (rows.y.tolist(), rows.protected.tolist()) == (["yes", "no"], ["f", "m"])
    with pytest.raises(gw.SettingsError, match="both"):
        read("a,b\n1,2\n", x=("a", "b"), y=("b",))
    with pytest.raises(gw.DataError, match="Did you mean 'status'"):
        read("a,status\n1,2\n", y=("stauts",))


def test_a_needed_role_is_asked_for_unless_a_column_has_its_name(read):
    assert list(read("a,Time,Event\n1,2,1\n", needs=("time", "event")).x) == ["a"]
    with pytest.raises(gw.DataError, match="--event"):
        read("a,time,dead\n1,2,1\n", needs=("time", "event"))


def test_identifiers_never_become_inputs(read):
    rows = read(",a\n5,1\n6,2\n")
    assert (list(rows.x), list(rows.ids)) == (["a"], ["5", "6"])
    with pytest.raises(gw.DataError, match="--subject"):
        read("patient_id,a\n1,1\n1,2\n")
    assert read("patient_id,a\n1,1\n1,2\n", subject="patient_id").subjects().tolist() == [0, 0]
    assert list(read("lipid,a\n1,1\n2,2\n").x) == ["lipid", "a"]


@pytest.mark.parametrize("name", ["MRN", "StudyID", "Patient No.", "record_number", "subject"])
def test_identifiers_under_other_names(read, name):
    assert list(read(f"{name},a\n5,1\n6,2\n").x) == ["a"]
    with pytest.raises(gw.DataError, match="--subject"):
        read(f"{name},a\n5,1\n5,2\n")


def test_what_may_number_the_rows_is_asked_about(read):
    rows = "".join(f"{n},{n / 7},{n % 3},{n % 2}\n" for n in range(30))
    text = "US_Number,NO,node number,ill\n" + rows
    with pytest.raises(gw.DataError, match="'US_Number' seems to number"):
        read(text, y=("ill",))
    assert list(read(text, y=("ill",), ids="US_Number").x) == ["NO", "node number"]
    assert list(read(text, y=("ill",), x=("*", "US_Number")).x) == list(read(text).x)[:3]


def test_a_star_takes_no_identifier_in(read):
    text = "id,MRN,a\n5,7,1\n6,8,2\n"
    assert list(read(text, x=("*",)).x) == ["a"]
    assert list(read(text, x=("*", "mrn")).x) == ["MRN", "a"]


def test_no_column_is_left_out_in_silence(read, capsys):
    with pytest.raises(gw.DataError, match=r"--x '\*,AoID'"):
        read("AoID,a\n2.9,1\n3.1,2\n")
    assert list(read("id,case number,a\n5,70,1\n6,85,2\n").x) == ["a"]
    assert "Left out 'case number'" in capsys.readouterr().out


def test_categorical_keeps_subjects_apart(read):
    text, roles = "code,a\naB,1\nAb,2\n", {"subject": "code"}
    assert read(text, **roles).subjects().tolist() == [0, 0]
    assert read(text, categorical=("code",), **roles).subjects().tolist() == [1, 0]


def test_a_star_takes_no_label_in(read):
    text = "us_size,us_fluid,sex,us_ill\n1,0,f,1\n2,1,m,0\n"
    roles = {"y": ("us_ill",), "protected": ("sex",)}
    assert list(read(text, x=("*",), concepts=("us_fluid",), **roles).x) == ["us_size", "sex"]
    with pytest.raises(gw.SettingsError, match="us_ill cannot be both a concept and y"):
        read(text, concepts=("us_*",), **roles)


def test_a_misspelt_categorical_column_is_refused(read):
    with pytest.raises(gw.DataError, match="Did you mean 'stage'"):
        read("stage,a\n1,2\n", categorical=("stgae",))


def test_numbered_codes_can_be_categories(shell):
    Path("c.csv").write_text("ward,y\n" + "".join(f"{n % 12},{n % 5 % 2}\n" for n in range(60)))
    shell("fit senn c.csv --categorical ward --epochs 1 --no-report")
    assert len(gw.load("senn.glass").columns.levels["ward"]) == 12


def test_advice_names_the_option(shell):
    Path("c.csv").write_text("a,time,event\n" + "1,2024-01-31,1\n2,2024-02-20,0\n" * 20)
    assert "--since" in shell.fails("fit vadesc c.csv")
    assert "--x" in shell.fails("explain saliency nets:linear rows.csv --drop c")
    Path("c.csv").write_text("a,time,event\n" + "".join(f"{n},{n},1\n" for n in range(1, 40)))
    assert "--drop" in shell.fails("fit vadesc c.csv")
    codes = [*range(100, 112), *["V45"] * 28]
    Path("c.csv").write_text("icd,y\n" + "".join(f"{c},{n % 2}\n" for n, c in enumerate(codes)))
    assert "as --categorical" in shell.fails("fit senn c.csv")


def test_a_class_that_is_named_by_a_number(shell):
    line = "explain saliency nets:linear rows.csv --classes 1,2 --no-report --target"
    assert "'class 1' or 'class 2'" in shell.fails(f"{line} 1")
    shell(f"{line} 'class 1'")
    assert gw.load("saliency.glass").labels == [["1"], ["1"]]


def test_the_event_is_never_guessed(read, shell):
    text = "a,days,status,censored\n1,5,1,0\n2,6,2,1\n3,7,,1\n"
    np.testing.assert_array_equal(
        read(text, event="status", event_value=("2",)).event, [0, 1, np.nan]
    )
    with pytest.raises(gw.DataError, match="--event-value"):
        read(text, event="censored")
    Path("c.csv").write_text(
        "a,time,status\n" + "".join(f"{n},{n + 1},{1 + n % 2}\n" for n in range(40))
    )
    assert "--event-value" in shell.fails("fit vadesc c.csv --event status")


def test_days_between_dates(read):
    rows = read("a,in,out\n1,30.12.2023,2024-01-04\n", time="out", since="in")
    assert (rows.time.tolist(), list(rows.x)) == ([5], ["a"])


def test_a_model_s_columns_and_levels_are_matched_in_any_case(read):
    model = gw.Model(
        nn.Identity(), columns=gw.Columns(("sex", "month", "smoker"), {"sex": ("F", "M")})
    )
    rows = read("Smoker,note,Month,SEX\nyes,1,01,m\nno,?!,02,f\n", model)
    assert model.predict(rows).tolist() == [[1, 1, 1], [0, 2, 0]]
    with pytest.raises(gw.DataError, match="'sex' holds 'x' in row 4"):
        read("smoker,month,sex\n1,1,\n\n1,1,x\n", model)
    with pytest.raises(gw.SettingsError, match="cannot change"):
        read("smoker,month,sex\n1,1,m\n", model, drop=("sex",))


def test_gaps_that_a_network_cannot_take_are_refused(shell):
    Path("gaps.csv").write_text("a,b,c\n1,,3\n4,5,6\n")
    assert "gaps in 'b' (1)" in shell.fails("explain saliency nets:linear gaps.csv")


def test_arrays(tmp_path):
    path, x = tmp_path / "rows.npz", np.ones((4, 2))
    np.savez(path, X=x, y=np.arange(4), group=np.zeros(4), graph=np.eye(2))
    rows = data.read(path, Roles(protected=("group",)), Use())
    assert (rows.x.shape, rows.y[3], rows.protected[0]) == ((4, 2), 3, 0)
    np.savez(path, first=x, second=x)
    with pytest.raises(gw.DataError, match="--x"):
        data.read(path, Roles(), Use())
    assert list(data.read(path, Roles(x=("first", "second")), Use()).x) == ["first", "second"]
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(gw.DataError, match="Cannot read"):
        data.read(path, Roles(), Use())


def test_an_array_that_is_explained_row_by_row_stays_on_disk(shell, monkeypatch):
    np.save("rows.npy", x := np.arange(30, dtype=np.float32).reshape(10, 3))
    monkeypatch.setattr(data, "_MOST_ARRAY_BYTES", 100)
    line = "explain input_x_gradient nets:linear rows.npy --target 1 --shards parts --no-report"
    assert "Warning" not in shell(line)
    np.testing.assert_allclose(gw.Shards("parts").take(range(10)).values, x * [1, -2, 3])
    assert "limit" in shell.fails("fit gvar rows.npy")


def test_a_folder_of_images_by_class(shell):
    for name, red in (("ill/b.PNG", 255), ("well/a.png", 0)):
        Path("scans", name).parent.mkdir(parents=True)
        Image.new("RGB", (20, 10), (red, 0, 0)).save(Path("scans", name), "PNG")
    Path("scans/ill/._b.png").write_bytes(b"a fork")
    rows = data.read(Path("scans"), Roles(pixels=(8,)), Use())
    assert (rows.y, list(rows.ids)) == (["ill", "well"], ["ill/b.PNG", "well/a.png"])
    assert next(rows.batches(2)).x.mean((2, 3)).tolist() == [[1, 0, 0], [0, 0, 0]]
    assert "--pixels" in shell.fails("explain saliency nets:pictures scans")
    shell("explain saliency nets:pictures scans --pixels 8 --no-report")
    assert gw.load("saliency.glass").values.shape == (2, 3, 8, 8)


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return io.BytesIO(file.getvalue())


def test_an_image_is_read_upright_and_opaque():
    (exif := Image.Exif())[0x0112] = 6
    assert images.read_image(saved(Image.new("RGB", (4, 2)), "JPEG", exif=exif), "a").size == (2, 4)
    clear = images.read_image(saved(Image.new("RGBA", (2, 2))), "a")
    assert clear.getpixel((0, 0)) == (255, 255, 255)
    deep = images.read_image(saved(Image.fromarray(np.full((2, 2), 13107, np.uint16))), "a")
    torch.testing.assert_close(
        images.pixels(deep, kit.Picture((3, 1, 1), 255)), torch.full((3, 1, 1), 51.0)
    )


def test_what_is_not_one_image_is_refused():
    noise = Image.effect_noise((40, 40), 50)
    cases = {
        "not an image": io.BytesIO(b"%!PS-Adobe-3.0"),
        "Cannot read": io.BytesIO(saved(noise).read(500)),
        "several": saved(noise, "TIFF", save_all=True, append_images=[noise]),
        "more than 2,000 pixels": saved(Image.new("L", (50, 50))),
    }
    for message, file in cases.items():
        with pytest.raises(gw.DataError, match=message):
            images.read_image(file, "scan", most_pixels=2000)
