"""Tables as people save them."""

import contextlib
import datetime as dt
import gzip
import math
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import glasswork as gw
from glasswork_workbench import grids
from glasswork_workbench.cells import read_number
from glasswork_workbench.tables import Format, read_table

CLEAN = """\
id,seen,age,crp,état
007,2024-01-15,34,4.25,décédé
008,2024-01-16,1250,12.5,guéri
009,2024-02-03,58,,décédé
010,2024-03-25,71,1080.75,décédé
"""
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "008", "009", "010"],
        "seen": pd.to_datetime(["2024-01-15", "2024-01-16", "2024-02-03", "2024-03-25"]),
        "age": [34, 1250, 58, 71],
        "crp": [4.25, 12.5, np.nan, 1080.75],
        "état": ["décédé", "guéri", "décédé", "décédé"],
    }
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(form):
    text = CLEAN
    for day in EXPECTED.seen:
        text = text.replace(f"{day:%Y-%m-%d}", f"{day:{form}}")
    return text


def frame_of(path, **form):
    table = read_table(path, Format(**form))
    return pd.DataFrame({name: table.column(name) for name in table.names})


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    assert [d.kind for d in found.dtypes] == [d.kind for d in expected.dtypes]


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **form):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return frame_of(tmp_path / name, **form)

    return read


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Cohort, 2024\n\n" + CLEAN,
    "padded title": "sep=;\nCohort;;;;\n;;;;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n009", "\n\n,,,,\n  \n009") + ",,,,\n\n",
    "last separator": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", ", ").replace("guéri", '"guéri" '.strip()),
    "thousands points": GERMAN.replace("1250", "1.250").replace("1080", "1.080"),
    "thousands commas": CLEAN.replace("1250", '"1,250"').replace("1080.75", '"1,080.75"'),
    "thousands spaces": GERMAN.replace("1080", "1\u00a0080"),
    "no units": CLEAN.replace("\n007", "\n-,-,-,-,\n007"),
    "gap as a word": CLEAN.replace(",,", ",n/a,"),
    "whole with a point": CLEAN.replace(",34,", ",34.0,"),
    "letter case": CLEAN.replace("4.25,décédé", "4.25, De\u0301cédé."),
    **{form: dated(form) for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y")},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_table(read, name):
    assert_same(read(SPELLINGS[name]), EXPECTED)


def test_other_formats_give_it_too(read, tmp_path):
    assert_same(read(gzip.compress(CLEAN.encode()), "table.CSV.gz"), EXPECTED)
    EXPECTED.to_excel(tmp_path / "t.xlsx", index=False, startrow=3, startcol=1)
    assert_same(frame_of(tmp_path / "t.xlsx"), EXPECTED)
    typed = EXPECTED.assign(seen=EXPECTED.seen.dt.date, age=EXPECTED.age.map(Decimal))
    typed.set_index("id").to_parquet(tmp_path / "t.parquet")
    assert_same(frame_of(tmp_path / "t.parquet")[list(EXPECTED)], EXPECTED)


@pytest.mark.parametrize("suffix", ["xlsb", "xls", "ods"])
def test_other_kinds_of_workbook_give_it_too(suffix):
    # The files hold EXPECTED, as pyxlsbwriter, xlwt and odfpy write it.
    assert_same(frame_of(Path(__file__).parent / "workbooks" / f"table.{suffix}"), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;x\n2,500;y\n", "row 2: 'a' holds '1,234', which has two readings"),
        ("a;b\n7;x\n2.500;y\n", "row 3.*--decimal"),
        ('a,b\n"1,234",x\n', "--decimal"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "'01/02/2024'.*--dates"),
        ("a,b\n13/02/2024,1\n02/13/2024,2\n", "not a date like the others"),
        ("a,b\n2024-02-30,1\n2024-02-03,2\n", "row 2.*not a date"),
        ("a,b\n1,1\nabout 3,2\n2,3\n", "row 3: 'a' holds 'about 3'"),
        ("a,b\n1,1\ninf,2\n", "'inf'"),
        ("a,b\nmg/l,s\n1,2\n3,4\n", "row 2: 'a' holds 'mg/l'"),
        ("a,b\n" + "".join(f"{n}%,1\n" for n in range(20)), "'0%'"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row 4.*sum up"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "row 4 has 2 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2: a quoted cell"),
        ("1.5,2.5\n3.5,4.5\n", "--header-row"),
        ("a,a\n1,2\n", "several columns called 'a'"),
        ("a,b\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_unclear_is_named(read, text, message):
    with pytest.raises(gw.DataError, match=message):
        read(text)


def test_options_settle_what_is_unclear(read):
    assert read("a;b\n1,234;x\n", decimal="comma").a[0] == 1.234
    assert read("a;b\n1,234;x\n", decimal="point").a[0] == 1234
    assert read("a;b\n1,234;0,5\n").a[0] == 1.234
    assert read("a,b\n1.234,x\n").a[0] == 1.234
    assert read("a\n01/02/2024\n", dates="month-first").a[0] == dt.datetime(2024, 1, 2)
    assert read("1.5,2.5\n3.5,4.5\n", header_row=0).x1.tolist() == [2.5, 4.5]
    assert read("g,g2\nAA,1\nAa,2a\n", categorical=("g*",)).to_numpy().tolist() == [
        ["AA", "1"],
        ["Aa", "2a"],
    ]
    assert read("a,b\nµ,1\n".encode("mac_roman"), encoding="mac_roman").a[0] == "µ"


def test_day_numbers_are_dates_under_that_name(read):
    assert read("visit_date,cost\n45306,45306\n").iloc[0].tolist() == [
        dt.datetime(2024, 1, 15),
        45306,
    ]


def test_long_numbers_stay_text(read):
    assert read("a,b\n12345678901234567,1\n").a[0] == "12345678901234567"


def test_a_workbook_s_long_ids_keep_their_digits(tmp_path):
    pd.DataFrame({"id": [123456789010, 7], "a": 1}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read_table(tmp_path / "t.xlsx", Format()).written("id").tolist() == ["123456789010", "7"]


def test_a_workbook_with_merged_cells_errors_and_several_sheets(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        book.add_worksheet("Notes").write_row(0, 0, ["Read me", "first"])
        sheet = book.add_worksheet("Data")
        sheet.merge_range(1, 0, 2, 0, "ward 1")
        for row, cells in enumerate([("dose", "ratio"), (1.234, 2), ("2,5",), ("n/a", 3)]):
            sheet.write_row(row, 1, cells)
        sheet.write(0, 0, "ward")
        sheet.write_formula(2, 2, "=1/0", None, "#DIV/0!")
    with pytest.raises(gw.DataError, match=r"'Notes', 'Data'.*--sheet"):
        read_table(path, Format())
    table = read_table(path, Format(sheet="data"))
    assert table.column("ward")[:2].tolist() == ["ward 1", "ward 1"]
    np.testing.assert_array_equal(table.column("dose"), [1.234, 2.5, np.nan])
    with pytest.raises(gw.DataError, match="row 3: 'ratio' holds '#DIV/0!'"):
        table.column("ratio")


def test_limits(read, monkeypatch):
    monkeypatch.setattr(grids, "MOST_CELLS", 20)
    with pytest.raises(gw.DataError, match="limits"):
        read(CLEAN)
    monkeypatch.setattr(grids, "MOST_BYTES", 2**20)
    with pytest.raises(gw.DataError, match="unpacks"):
        read(gzip.compress(bytes(2**22)), "bomb.csv.gz")


@given(
    st.lists(
        st.tuples(st.floats(-1e9, 1e9), st.sampled_from(["a;b", 'x, "y"', "ü\nz"])), max_size=6
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("|", "."), (",", ",")]),
)
def test_what_pandas_writes_is_read_back(tmp_path_factory, rows, dialect):
    frame = pd.DataFrame([(0.5, "first"), *rows], columns=["value", "label"])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame.to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    assert_same(frame_of(path), frame.replace("ü\nz", "ü z"))


@settings(max_examples=120)
@given(st.sampled_from([".csv", ".xlsx", ".parquet", ".csv.gz"]), st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, suffix, data):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    if not (whole := path.with_name(f"whole{suffix}")).exists():
        writer = {".xlsx": "to_excel", ".parquet": "to_parquet"}.get(suffix, "to_csv")
        getattr(EXPECTED, writer)(whole, index=False)
    raw = whole.read_bytes()
    start = data.draw(st.integers(0, len(raw)))
    rest = raw[start + data.draw(st.sampled_from([0, 1, 9, len(raw)])) :]
    path.write_bytes(raw[:start] + data.draw(st.binary(max_size=4)) + rest)
    with contextlib.suppress(gw.DataError):
        assert len(frame_of(path)) <= len(EXPECTED) + 4


def test_a_typed_number():
    typed = {"37,5": 37.5, " 1e3 ": 1000, "1.234": 1.234, "1 234,5": 1234.5, "\u22122": -2}
    assert {text: read_number(text, "crp") for text in typed} == typed
    assert math.isnan(read_number("", "crp"))
    for text in ("1,234", "high", "inf", "1e999", "1_0"):
        with pytest.raises(gw.DataError, match="crp"):
            read_number(text, "crp")


@pytest.mark.parametrize(
    ("header", "encoding"),
    [
        ("Temp (°C);Dose (µg)", "cp1252"),
        ("BMI kg/m²;durée", "utf-16"),
        ("płeć;ciśnienie", "cp1250"),
        ("возраст;t °C", "cp1251"),
        ("年齢;性別", "cp932"),
    ],
)
def test_another_encoding_is_asked_for_and_never_guessed(read, header, encoding):
    content = f"{header}\r\n1,5;2\r\n".encode(encoding)
    with pytest.raises(gw.DataError, match=r"not UTF-8.*--encoding"):
        read(content)
    assert read(content, encoding=encoding).to_dict("list") == dict(
        zip(header.split(";"), [[1.5], [2]], strict=True)
    )
