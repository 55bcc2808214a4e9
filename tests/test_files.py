"""Files as people save them give the clean file's table, or a message that names the cause."""

import gzip
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlflow_conformal as mc
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.inputs.table import Schema

CLEAN = pd.DataFrame(
    {
        "Lot Area": [1200, 31770, 950, 12],
        "price": [1234.5, 0.25, -3.125, np.nan],
        "town": ["Málaga", "Köln, Süd", np.nan, "L’Aquila"],
        "sold": pd.to_datetime(["2024-01-02", "2024-03-25", "2023-12-01", "2024-02-03"]),
        "garden": [True, False, True, True],
    }
)
TEXT = CLEAN.to_csv(index=False)
EUROPEAN = CLEAN.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
VARIANTS = {
    "plain.csv": TEXT.encode(),
    "tabs.tsv": CLEAN.to_csv(index=False, sep="\t").encode(),
    "pipes.txt": CLEAN.to_csv(index=False, sep="|").encode(),
    "zipped.CSV.GZ": gzip.compress(TEXT.encode()),
    "decomposed.csv": unicodedata.normalize("NFD", TEXT).replace("950", "９５０").encode(),
    "bom.csv": TEXT.encode("utf-8-sig"),
    "windows.csv": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": TEXT.replace("\n", "\r").encode(),
    "unicode.txt": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "hint.csv": f"sep=;\n{EUROPEAN}".encode(),
    "title.csv": f"Sales, by town\nExported today\n\n{TEXT}".encode(),
    "padded title.csv": f"Sales;;;;\n;;;;\n{EUROPEAN};;;;\n;;;;\n".encode(),
    "blank rows.csv": TEXT.replace("\n", "\n\n  \n").encode(),
    "case.csv": TEXT.replace("Lot Area,price", " lot_area , PRICE").encode(),
    "spaces.csv": EUROPEAN.replace(";", " ; ").encode(),
    "index.csv": CLEAN.to_csv().encode(),
    "trailing.csv": TEXT.replace("\n", ",\n").encode(),
    "quoted.csv": CLEAN.to_csv(index=False, quoting=1, decimal=",").encode(),
    "thousands.csv": TEXT.replace("31770", '"31,770"').replace("1234.5", '"$1,234.50"').encode(),
    "points.csv": EUROPEAN.replace("31770", "31.770").replace("1234,5", "1 234,5").encode(),
    "american.csv": CLEAN.to_csv(index=False, date_format="%m/%d/%Y", na_rep="N/A")
    .replace("True", "TRUE")
    .encode(),
    "months.csv": CLEAN.to_csv(index=False, date_format="%d-%b-%y").encode(),
    "lines.jsonl": CLEAN.to_json(orient="records", lines=True, date_format="iso").encode(),
    "table.parquet": CLEAN.to_parquet(),
}


def assert_clean(table):
    table = table.assign(
        sold=table["sold"].astype(CLEAN["sold"].dtype), town=table["town"].fillna(np.nan)
    )
    pd.testing.assert_frame_equal(table, CLEAN)


@pytest.fixture
def read(tmp_path):
    def read_bytes(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Reader(infer_dates=True, **options).read(tmp_path / name)

    return read_bytes


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("known", [False, True])
def test_variants(read, name, known):
    types = Schema.of(CLEAN).types if known else {}
    assert_clean(read(VARIANTS[name], name, required=["Lot Area", "price"], types=types))


def test_excel(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame([["Sales"]]).to_excel(book, sheet_name="data", header=False, index=False)
        CLEAN.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
        CLEAN[:1].to_excel(book, sheet_name="other")
    assert_clean(Reader(["price"], sheet="data", infer_dates=True).read(tmp_path / "t.xlsx"))
    with pytest.raises(mc.ConformalError, match=r"'data', 'other'\. Name one with --sheet"):
        Reader().read(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "Several columns are named 'a'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "3 cells where the header has 2: '3,4,5'"),
        ("a;b\n1,234;x\n", "--decimal"),
        ("a;b\n1.234;x\n", "--decimal"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "day first or month first"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row of totals"),
        ("a,b\n3.5 kg,1\n4 kg,2\n", "'3.5 kg'"),
        ("a,b\n12%,1\n13%,2\n", "'12%'"),
        ("a,b\n" + "1,2\n" * 30 + "Total,60\n", "'Total', first in data row 31"),
        (b"a,b\n" + b"x,1\n" * 300_000 + "é,2\n".encode("cp1252"), "--encoding"),
    ],
    ids=range(12),
)
def test_what_is_ambiguous_or_broken_is_named(read, content, message):
    with pytest.raises(mc.ConformalError, match=re.escape(message)):
        read(content)


def test_options_settle_ambiguity(read):
    assert read("a;b\n1,234;1.234\n", decimal=",").iloc[0].tolist() == [1.234, 1234]
    assert read("a,b\n01/02/2024,1\n", date_format="%d/%m/%Y")["a"][0] == pd.Timestamp("2024-02-01")


def test_leading_zeros_are_kept_where_they_tell_values_apart(read):
    assert read("a,b\n01234,020\n1234,060\n").to_numpy().tolist() == [["01234", 20], ["1234", 60]]


def test_a_models_text_stays_text(read):
    seen = {"code": ["007", "NA", "WD "], "other": ["x", None, "y"], "job": [" a", " b", " c"]}
    content = "code,other,job\n007,1.50,a\nNA,NA, b\nWD , true,NA\n"
    table = read(content, types=Schema.of(pd.DataFrame(seen)).types)
    assert table.fillna("gap").to_numpy().tolist() == [
        ["007", "1.50", " a"],
        ["NA", "gap", " b"],
        ["WD ", "true", "gap"],
    ]


def test_a_time_without_a_zone_is_not_read_as_utc(read):
    with pytest.raises(mc.ConformalError, match="'a' has time zones, but none in 1 row"):
        read("a,b\n2024-05-01T09:00+02:00,1\n2024-05-01T09:00,2\n")


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20),
    st.sampled_from([(",", "."), (";", ","), ("\t", ",")]),
)
def test_numbers_come_back_exactly(tmp_path_factory, values, marks):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    pd.DataFrame({"a": values, "b": 0.5}).to_csv(path, index=False, sep=marks[0], decimal=marks[1])
    assert Reader(["a"]).read(path)["a"].tolist() == values


def test_real_tables_read_as_pandas_reads_them(data_path):
    for name in ("ames_housing.csv", "adult.csv.gz", "qsar_biodeg.csv"):
        expected = pd.read_csv(data_path(name))
        pd.testing.assert_frame_equal(Reader().read(data_path(name)), expected)
