"""Files as people save them give the clean file's table, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import re
import unicodedata
from pathlib import Path

import loops
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlflow_conformal as mc
from mlflow_conformal.cli.tables import kinds, label_type
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.inputs.table import Schema

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:.*Those rows are skipped")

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
    "packed.csv.bz2": bz2.compress(TEXT.encode()),
    "bom.csv": TEXT.encode("utf-8-sig"),
    "windows.csv": EUROPEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": TEXT.replace("\n", "\r").encode(),
    "unicode.txt": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "hint.csv": f"sep=;\n{EUROPEAN}".encode(),
    "title.csv": f"Sales, by town\nExported today\n\n{TEXT}".encode(),
    "padded title.csv": f"Sales;;;;\n;;;;\n{EUROPEAN};;;;\n;;;;\n".encode(),
    "blank rows.csv": TEXT.replace("\n", "\n\n  \n").encode(),
    "case.csv": TEXT.replace("Lot Area,price", " lot_area , PRICE").encode(),
    "spaces.csv": EUROPEAN.replace(";", " ; ").encode(),
    "spaces outside quotes.csv": re.sub(',(?![" ])', ", ", TEXT).encode(),
    "index.csv": CLEAN.to_csv().encode(),
    "trailing.csv": TEXT.replace("\n", ",\n").encode(),
    "space after the last separator.csv": EUROPEAN.replace("e\n", "e; \n").encode(),
    "accounts.csv": TEXT.replace("-3.125", "($3.125)").replace("0.25", "$0.25 ").encode(),
    "minus signs.csv": TEXT.replace("-3.125", "$−3.125").replace("0.25", "25e−2").encode(),
    "en dash.csv": TEXT.replace("-3.125", "–3.125").encode(),
    "quoted.csv": CLEAN.to_csv(index=False, quoting=1, decimal=",").encode(),
    "thousands.csv": TEXT.replace("31770", '"31,770"').replace("1234.5", '"$1,234.50"').encode(),
    "points.csv": EUROPEAN.replace("31770", "31.770").replace("1234,5", "1 234,5").encode(),
    "american.csv": CLEAN.to_csv(index=False, date_format="%m/%d/%Y", na_rep="N/A")
    .replace("True", "TRUE")
    .encode(),
    "months.csv": CLEAN.to_csv(index=False, date_format="%d-%b-%y").encode(),
    "lines.jsonl": CLEAN.to_json(orient="records", lines=True, date_format="iso").encode(),
    "array.json": CLEAN.to_json(orient="records", indent=2, date_format="iso").encode(),
    "spaced quotes.csv": CLEAN.to_csv(index=False, quoting=1).replace('","', '", "').encode(),
    "aligned quotes.csv": CLEAN.to_csv(index=False, quoting=1).replace('","', '" , "').encode(),
    "commas after rows.csv": TEXT.replace("e\n", "e,\n").encode(),
    "rupees.csv": TEXT.replace("1234.5", "₹1234.50").replace("-3.125", "-₹3.125").encode(),
    "francs.csv": TEXT.replace("1234.5", "CHF 1'234.50").encode(),
    "R write.csv": CLEAN.to_csv(quoting=2, na_rep="NA").replace("True", "TRUE").encode(),
    "R write.table": CLEAN.rename(index=str)
    .to_csv(sep=" ", quoting=2, na_rep="NA", index_label=False)
    .encode(),
    "mysql.tsv": CLEAN.to_csv(index=False, sep="\t", na_rep=r"\N").encode(),
    "psql.txt": (CLEAN.to_csv(index=False, sep="|").replace("|", " | ") + "(4 rows)\n\n")
    .replace("garden\n", "garden\n-----+-----+---+---+---\n")
    .encode(),
    "sqlcmd.csv": (TEXT + "\n(4 rows affected)\n")
    .replace("garden\n", "garden\n----,--,--,--,--\n")
    .encode(),
    "two files in one.csv": (CLEAN[:2].to_csv() + CLEAN[2:].to_csv()).encode(),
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


@pytest.mark.parametrize(("name", "engine"), [("t.xlsx", "openpyxl"), ("t.ods", "odf")])
def test_workbooks(tmp_path, name, engine):
    with pd.ExcelWriter(tmp_path / name, engine) as book:
        pd.DataFrame([["Sales"]]).to_excel(book, sheet_name="data", header=False, index=False)
        CLEAN.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
        CLEAN[:1].to_excel(book, sheet_name="other")
    assert_clean(Reader(["price"], sheet="data", infer_dates=True).read(tmp_path / name))
    with pytest.raises(mc.ConformalError, match=r"'data', 'other'\. Name one with --sheet"):
        Reader().read(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "Several columns are named 'a'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells where the header has 2: '3', '4', '5'"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "Line 3 has 2 cells"),
        ("id,y\n1,10,5\n2,20,25\n", "Line 2 has 3 cells"),
        ("\ufeff", "empty"),
        ('a,b\n1,"5" disk"\n', "A quote in line 2"),
        ('tags,b\n"1,2",0.5\n3,1.5\n', "'1,2', and the file does not show one decimal mark"),
        ('a\tb\n"Best" film\t1\n', "--no-quotes"),
        ("1990,1995,2001\n1980,1985,1999\n", "no header"),
        ("0,1\n1,1\n0,0\n", "no header"),
        ("a,b\n16.4°C,1\n17°C,2\n", "'16.4°C'"),
        ("a,b\nPLN 16.40,1\nPLN 3.10,2\n", "'PLN 16.40'"),
        ("a,b\n$16.40,1\n€3.10,2\n", "'€3.10'"),
        ("a,b\n13/02/2024,1\n02/13/2024,2\n", "first in line 3: '02/13/2024'"),
        ("a,b\nx,1\ny,2\nz,4\nSumme,7\n", "row of totals, in line 5"),
        ("a,b\nx,1\ny,2\nz,4\n,7\n", "row of totals"),
        ("a,b\n1,2\n".encode("utf-16-le"), "--encoding"),
        ("a;b\n1,234;x\n", "--decimal"),
        ("a;b\n1.234;x\n", "--decimal"),
        ("a\tb\n1.250\tx\n950\ty\n", "--decimal"),
        ("a,b\n23-11-05,1\n23-11-14,2\n", "'%d-%m-%y' or '%y-%m-%d'"),
        ("a;b\n1;2;\n3;4;check\n", "Line 3 has 3 cells"),
        ("a;b\n609.57;144;1\n12.5;90;1\n", "Line 2 has 3 cells"),
        ("a,b\nTotal,7\nx,1\ny,2\nz,4\n", "row of totals, in line 2"),
        ("a,b\nx,1\ny,-2\nz,-4\nSum,-5\n", "row of totals, in line 5"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "--date-format '%d/%m/%Y' or '%m/%d/%Y'"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row of totals"),
        ("a,b\n3.5 kg,1\n4 kg,2\n", "'3.5 kg'"),
        ("a,b\n12%,1\n13%,2\n", "'12%'"),
        ("a,b\n" + "1,2\n" * 30 + "many,2\n", "first in line 32: 'many'"),
        (b"a,b\n" + b"x,1\n" * 300_000 + "é,2\n".encode("cp1252"), "Line 300002 is not UTF-8"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_ambiguous_or_broken_is_named(read, content, message):
    with pytest.raises(mc.ConformalError, match=re.escape(message)):
        read(content)


def test_an_empty_workbook(read, tmp_path):
    with pytest.raises(mc.ConformalError, match="The file is empty"):
        read(b"", "t.xlsx")
    openpyxl.Workbook().save(tmp_path / "t.xlsx")
    with pytest.raises(mc.ConformalError, match="The file is empty"):
        Reader().read(tmp_path / "t.xlsx")


def test_options_settle_ambiguity(read):
    assert read("a;b\n1,234;1.234\n", decimal=",").iloc[0].tolist() == [1.234, 1234]
    assert read("a,b\n01/02/2024,1\n", date_format="%d/%m/%Y")["a"][0] == pd.Timestamp("2024-02-01")


def test_leading_zeros_are_kept_where_they_tell_values_apart(read):
    assert read("a,b\n01234,020\n1234,060\n").to_numpy().tolist() == [["01234", 20], ["1234", 60]]


def test_codes_that_numbers_would_merge_or_respell_stay_text(read):
    long = [str(2**53), "", str(2**53 + 1)]
    table = read(
        "id,well\n" + "".join(f"{one},1E5\n" for one in long), types=kinds(["well"], "label")
    )
    assert table.fillna("").to_dict("list") == {"id": long, "well": ["1E5"] * 3}
    assert read(f"id\n{2**53}\n{2**53 + 1}\n")["id"].tolist() == [2**53, 2**53 + 1]


def test_quotes_escaped_as_by_r_and_mysql(read):
    content = '"a","b"\n"1","the \\"old\\", red mill","C:\\"\n"2","disk 5\\"",x\n'
    assert read(content).to_numpy().tolist() == [['the "old", red mill', "C:\\"], ['disk 5"', "x"]]


def test_row_names_without_quotes(read):
    assert read("a\tb\nr1\t1\t2\nr2\t3\t4\n").to_dict("list") == {"a": [1, 3], "b": [2, 4]}


def test_postgresqls_t_and_f_are_truth_values_only_for_a_model_that_has_those(read):
    assert read("a,b\nt,t\nf,f\n", types=kinds("a", "boolean")).to_dict("list") == {
        "a": [True, False],
        "b": ["t", "f"],
    }


def test_a_value_that_is_also_the_targets_name_makes_no_header(read):
    with pytest.raises(mc.ConformalError, match="no header"):
        read("1.5,spam\n2.5,ham\n3.5,spam\n", required=["spam"])


def test_a_gap_does_not_make_codes_numbers(read):
    assert read("a,b\n01234,1\n1234,2\nNA,3\n")["a"].dropna().tolist() == ["01234", "1234"]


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


def rows(separator, **changed):
    """A header and 150 rows, with other text in the rows that are named, as in ``r11``."""
    cells = [[str(k), changed.get(f"r{k}", "used"), f"{k}.5"] for k in range(1, 151)]
    return "".join(separator.join(row) + "\n" for row in [["id", "state", "price"], *cells])


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (rows("\t", r11='"as new'), 12),
        (rows("\t", r150='"as new'), 151),
        (rows(",", r11='"', r91='"'), 12),
        (rows(",", r11='"', r12='"'), 12),
        (rows(",", r11='"', r91='"').replace("50.5\n", "50.5,\n", 1), 12),
        (rows(";", r11='"as new', r20='disk of 5"'), 12),
        ('id,state\n1,used\n2,"as new', 3),
        ("id,state\n" + "1,used\n" * 300 + '2,"as new\n', 302),
    ],
    ids=range(8),
)
def test_a_stray_quote_swallows_no_rows(read, content, line):
    with pytest.raises(mc.ConformalError, match=f"A quote in line {line} .* --no-quotes"):
        read(content)
    assert len(read(content, quotes=False)) == len(content.splitlines()) - 1


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nBye",
        "1 Main St,\nOslo",
        "1,000 thanks, Al\n\nB\nC",
        "Works (mostly), thanks.\nBob",
        "Paid 1,200 for it.\nNever again",
    ],
)
def test_a_quoted_cell_may_span_lines(read, text):
    assert read(f'text,label\n"{text}",a\nb,c\n')["text"].tolist() == [text, "b"]


@given(
    st.lists(st.tuples(*[st.text('ab "\n,\\', max_size=6)] * 2), min_size=1, max_size=12),
    st.sampled_from([1, 3000, 10**6]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_cells_come_back_wherever_blocks_end(tmp_path_factory, cells, block, ending):
    expected = [[f"<{a}>", f"<{b}>", str(k)] for k, (a, b) in enumerate(cells)]
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "cells.csv"
    csv.writer(text, delimiter=";", lineterminator=ending).writerows([list("abc"), *expected])
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlflow_conformal.files.text._BLOCK_BYTES", block)
        table = pd.concat(one for one, _ in Reader([*"abc"], kinds("abc", "verbatim")).chunks(path))
    assert table.to_numpy().tolist() == expected


def test_a_space_before_a_quote_is_skipped_in_any_row(read):
    assert read(rows(",", r140=' "Oslo"'))["state"][139] == "Oslo"


def test_long_rows_come_in_smaller_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow_conformal.files.text._BLOCK_BYTES", 100_000)
    (tmp_path / "t.csv").write_text("id,text\n" + f"1,{'word' * 2500}\n" * 100)
    assert [len(one) for one, _ in Reader().chunks(tmp_path / "t.csv")] == [10] * 10


def test_a_file_without_a_header(read):
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 40, (150, 10)))
    content = table.to_csv(index=False, header=False)
    for required in (["9"], []):
        with pytest.raises(mc.ConformalError, match=r"has no header.*--no-header"):
            read(content, required=required)
    assert read(content, required=["9"], header=False).equals(table.rename(columns=str))
    assert read(table.to_csv(index=False), required=["9"]).equals(table.rename(columns=str))
    assert list(read("400,450,475\n1,2,3\n", header=True)) == ["400", "450", "475"]


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        ("|1x3 Cross validator\n25, Private, 226802\n38, Local-gov, ?\n\n", None),
        ('  25   "Private"   226802 \n  38   "Local-gov"   ?\n', " "),
    ],
)
def test_files_of_the_uci_archive(read, content, separator):
    table = read(content, header=False, separator=separator).fillna(0)
    assert table.to_numpy().tolist() == [[25, "Private", 226802], [38, "Local-gov", 0]]


def test_only_a_title_is_skipped_above_the_header(read):
    with pytest.raises(mc.ConformalError, match="data stands above the header: '0', 'new'"):
        read("0,new,3.5\n" + rows(","), required=["price"])
    with pytest.warns(UserWarning, match="Skipped 1 row above the table: 'Sales  2024'"):
        assert len(read("Sales, 2024\n" + rows(","), required=["price"])) == 150


@pytest.mark.parametrize(
    ("town", "encoding"),
    [
        ("Málaga", "cp1252"),
        ("Łódź", "cp1250"),
        ("Омск", "cp1251"),
        ("東京", "sjis"),
        ("北京", "gbk"),
    ],
)
def test_no_code_page_is_guessed(read, town, encoding):
    content = f"town,n\nOslo,1\n{town},2\n".encode(encoding)
    with pytest.raises(mc.ConformalError, match=r"Line 3 is not UTF-8.*,2'.* --encoding cp1252"):
        read(content)
    assert read(content, encoding=encoding)["town"].tolist() == ["Oslo", town]


def test_totals_are_told_from_data(read, tmp_path):
    only_price = {"required": ["price"], "only_required": True}
    with pytest.raises(mc.ConformalError, match="row of totals, in line 152"):
        read(rows(",") + "Total,,11400\n", **only_price)
    with pytest.raises(mc.ConformalError, match="row of totals"):
        list(Reader(**only_price).chunks(tmp_path / "t.csv"))
    assert len(read("word,n\nmin,1\nmax,2\nabs,3\nsum,4\n")) == 4


def test_a_table_of_one_column(read):
    for content in ["x\n1,5\n2,25\n", ",x\n0,1.5\n1,2.25\n", "x\nid,x\n0,1.5\n1,2.25\n"]:
        assert read(content, required=["x"])["x"].tolist() == [1.5, 2.25]


def test_levels_that_start_as_numbers_are_text(read):
    assert read("a,n\n1. Yes,0\n2. No,0\n")["a"].tolist() == ["1. Yes", "2. No"]
    table = read("rooms,n\n" + "1,0\n2,0\n3,0\n" * 20 + "4+,0\n")
    assert set(table["rooms"]) == {"1", "2", "3", "4+"}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("04-May-2011", "13-Jun-2011", ["2011-05-04", "2011-06-13"]),
        ("04-MAY-2011", "13-JUN-2011", ["2011-05-04", "2011-06-13"]),
        ("May 4, 2011", "June 13, 2011", ["2011-05-04", "2011-06-13"]),
        ("01/01/2011 10:00 PM", "01/13/2011 12:30 AM", ["2011-01-01 22:00", "2011-01-13 00:30"]),
        ("2011-01-01 12:00:01 pm", "2011-01-02 12:00:00 am", ["2011-01-01 12:00:01", "2011-01-02"]),
        ("1/2/11 9:05", "13/2/11 0:00", ["2011-02-01 09:05", "2011-02-13"]),
        (
            "2011-01-01 10:00:00 UTC",
            "2011-01-01 10:00:00+02",
            ["2011-01-01 10:00Z", "2011-01-01 08:00Z"],
        ),
    ],
)
def test_spellings_of_dates(read, first, second, expected):
    assert read(f"a;b\n{first};1\n{second};2\n")["a"].tolist() == list(map(pd.Timestamp, expected))


def test_a_date_format_needs_no_time(read):
    dotted = read("a,b\n01/02/2024 10.30,1\n", date_format="%d/%m/%Y %H.%M")
    assert dotted["a"][0] == pd.Timestamp("2024-02-01 10:30")
    table = read("a,b\n01/02/2024 9:00 PM,04-May-2011\n", date_format="%d/%m/%Y")
    assert table.iloc[0].tolist() == [pd.Timestamp("2024-02-01 21:00"), pd.Timestamp("2011-05-04")]


def test_empty_rows_are_counted(read, tmp_path):
    with pytest.warns(UserWarning, match="Skipped 2 rows, first in line 152"):
        assert len(read(rows(",") + ",,\n,,\n")) == 150
    assert sum(len(one) for one, _ in Reader().chunks(tmp_path / "t.csv")) == 150


@pytest.mark.parametrize(
    ("content", "name", "place"),
    [
        ("x,y\n1,0\n2,NA\n3,1\n", "t.csv", "line 3"),
        ('[{"x":1,"y":0},{"x":2},{"x":3,"y":1}]', "t.json", "row 2"),
    ],
)
def test_rows_without_a_target(read, content, name, place):
    with pytest.raises(mc.ConformalError, match=f"1 row, first in {place}.* --skip-unlabelled"):
        read(content, name, targets=["y"])
    with pytest.warns(UserWarning, match=f"1 row, first in {place}"):
        table = read(content, name, targets=["y"], skip_unlabelled=True)
    assert table.equals(pd.DataFrame({"x": [1, 3], "y": [0, 1]}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": \n', "Line 2 is not valid"),
        ("[1, 2]", "other than rows"),
        (CLEAN.to_json(date_format="iso"), "other than rows"),
    ],
    ids=range(3),
)
def test_json_that_is_no_list_of_rows(read, content, message):
    with pytest.raises(mc.ConformalError, match=message):
        read(content, "t.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda sheet: sheet.merge_cells("B3:B4"), "Cell B4 is merged"),
        (lambda sheet: sheet.cell(3, 2, "#DIV/0!"), "Cell B3 holds the error #DIV/0!"),
        (lambda sheet: sheet.cell(4, 2, "=A4*2"), "Cell B4 has a formula that was never computed"),
    ],
)
def test_cells_of_a_workbook_that_only_seem_empty(tmp_path, change, message):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in [["Sales"], ["a", "b", "c"], [1, 2, 3], [4, 5, 6]]:
        book.active.append(row)
    book.active.merge_cells("A1:C1")
    change(book.active)
    book.save(path)
    with pytest.raises(mc.ConformalError, match=re.escape(message)):
        Reader().read(path)
    assert Reader(["a", "c"], only_required=True).read(path)["c"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("name", "ending"), [("prices", "Did you mean 'price'?"), ("zone", "'zone'.")]
)
def test_a_missing_column_gets_the_nearest_name_or_none(read, name, ending):
    with pytest.raises(mc.ConformalError, match=re.escape(ending) + "$"):
        read(rows(","), required=[name])


def test_the_label_na_is_a_class_unless_rows_without_a_label_are_skipped(read):
    content, options = "y\nEU\nNA\nNone\n", {"types": kinds("y", "label"), "targets": ["y"]}
    with pytest.warns(UserWarning, match=r"NULL or \? in 1 row, first in line 3"):
        assert read(content, **options)["y"].tolist() == ["EU", "NA", "None"]
    with pytest.warns(UserWarning, match="are skipped"):
        assert read(content, skip_unlabelled=True, **options)["y"].tolist() == ["EU", "None"]


@pytest.mark.parametrize(
    "times",
    [["10:00", "22:30:05"], ["10 AM", "11 PM"], ["9.30 am", "1.15 pm"], ["18.00.00", "19.00.00"]],
)
def test_times_of_day_are_text(read, times):
    assert read("\n".join(["start", *times]), required=["start"])["start"].tolist() == times


def test_spaces_separate_columns_but_not_words(read):
    table = read("a b\n1  2.5\n3 4.5\n", required=["b"])
    assert table.to_dict("list") == {"a": [1, 3], "b": [2.5, 4.5]}
    assert read("text\nhello world\ngood day\n")["text"].tolist() == ["hello world", "good day"]
    content = '18.0   8\t"ford torino"\n15.0   6\t"buick"\n'
    with pytest.raises(mc.ConformalError, match="pass --separator ' '"):
        read(content, required=["2"], header=False)
    cars = read(content, header=False, separator=" ")
    assert cars.to_numpy().tolist() == [[18, 8, "ford torino"], [15, 6, "buick"]]


def test_the_flags_that_messages_name_work_in_every_command(cli):
    rng = np.random.default_rng(0)
    for name in ("old.data", "new.data"):
        x = rng.normal(size=300).round(3)
        table = pd.DataFrame({"x": x, "town": "Málaga", "y": (x + rng.normal(size=300)).round(3)})
        table.loc[4, ["town", "y"]] = '"', np.nan
        table.to_csv(
            name, sep=":", header=False, index=False, encoding="cp1252", quoting=3, quotechar="'"
        )
    command, flags = (
        ["calibrate", "old.data", "--target", "2", "--model", "column:0"],
        ["--separator", ":"],
    )
    for more in (["--encoding", "cp1252"], ["--no-quotes"], ["--no-header"], ["--skip-unlabelled"]):
        assert more[0] in cli(*command, *flags, status=2).stderr
        flags += more
    with pytest.warns(UserWarning, match="missing in 1 row, first in line 5"):
        cli(*command, *flags, "--register", "m", "--no-plots")
    assert cli("predict", "models:/m/1", "new.data", *flags[:-1]).stdout.count("\n") == 301
    assert (
        "--skip-unlabelled" in cli("check", "models:/m/1", "new.data", *flags[:-1], status=2).stderr
    )
    with pytest.warns(UserWarning, match="Those rows are skipped"):
        cli("check", "models:/m/1", "new.data", *flags)
    for name in ("compare", "promote", "recalibrate"):
        assert "--skip-unlabelled" in cli(name, "--help").stdout


def test_feedback_skips_labels_that_are_not_known_yet(cli):
    loops.live(metadata={"target": "price"})
    X, y = loops.rows(100, 1)
    loops.endpoint(key="order").predict(X)
    X.assign(price=[*y[:90], *[np.nan] * 10]).to_csv("labels.csv", index=False)
    assert "--skip-unlabelled" in cli("feedback", loops.URI, "labels.csv", status=2).stderr
    with pytest.warns(UserWarning, match="missing in 10 rows"):
        result = cli("feedback", loops.URI, "labels.csv", "--skip-unlabelled", "--json")
    assert json.loads(result.stdout)["matched"] == 90


def test_only_feedback_takes_a_file_without_rows(cli):
    loops.live(metadata={"target": "price"})
    X, y = loops.rows(100, 1)
    loops.endpoint(key="order").predict(X)
    quiet = X.assign(price=y)[:0]
    quiet.to_csv("labels.csv", index=False)
    quiet.to_excel("labels.xlsx", index=False)
    quiet.to_parquet("labels.parquet")
    quiet.to_json("labels.json", orient="records")
    X.assign(price=np.nan).to_csv("unknown.csv", index=False)
    for name in ("labels.csv", "labels.xlsx", "labels.parquet", "labels.json", "unknown.csv"):
        facts = json.loads(cli("feedback", loops.URI, name, "--skip-unlabelled", "--json").stdout)
        assert (facts["matched"], facts["waiting"]) == (0, 100)
    assert "a header but no rows" in cli("check", loops.URI, "labels.csv", status=2).stderr


def test_feedback_matches_keys_that_a_database_client_has_aligned(cli):
    loops.live(metadata={"target": "price"})
    X, y = loops.rows(100, 1)
    loops.endpoint(key="order").predict(X)
    lines = (f" {order} | {price}\n" for order, price in zip(X["order"], y, strict=True))
    Path("labels.txt").write_text(" order | price\n-------+------\n" + "".join(lines))
    assert json.loads(cli("feedback", loops.URI, "labels.txt", "--json").stdout)["matched"] == 100


def test_two_separators_that_fit_a_file_without_a_header_are_asked_about(read):
    content = "1,5;2,5;3,5\n4,5;5,5;6,5\n"
    with pytest.raises(mc.ConformalError, match="',', ';' all split its rows evenly"):
        read(content, header=False)
    assert read(content, header=False, separator=";").iloc[0].tolist() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    "spelling", ["{}kg", "{} m2", "{} sq ft", "${}.1M", "1,{:02},000", "{}.5-", "<0.{}"]
)
def test_many_numbers_with_a_unit_or_a_sign_are_no_text_unless_asked(read, spelling):
    content = "a;b\n" + "".join(f"{spelling.format(k)};1\n" for k in range(30))
    with pytest.raises(mc.ConformalError, match=r"Column 'a' holds numbers.* --text 'a'"):
        read(content)


def test_a_few_such_values_are_levels(read):
    assert read("a,b\n36 months,2wd\n60 months,4wd\n").iloc[0].tolist() == ["36 months", "2wd"]


def test_a_word_for_a_gap_among_the_numbers_of_json(read):
    table = read('{"a": 1.5}\n{"a": "NA"}\n{"a": null}\n{"a": 2}\n', "t.jsonl")
    np.testing.assert_array_equal(table["a"], [1.5, np.nan, np.nan, 2])


def test_excels_padded_dash_is_zero_and_a_bare_one_a_gap(read):
    table = read("a,b,c\n 1.50 , $2.50 ,3\n -   , $-   ,-\n")
    np.testing.assert_array_equal(table, [[1.5, 2.5, 3], [0, 0, np.nan]])


@pytest.mark.parametrize(
    "ending",
    [
        'Sum,,"11,400.00"',
        "All,,11400",
        "151,used,11400",
        "Total,,9\nSource: a survey,,",
        "Total,,11400\nAverage,,76",
        ",used Total,9",
    ],
)
def test_totals_under_any_title(read, ending):
    with pytest.raises(mc.ConformalError, match="row of totals, in line 152"):
        read(f"{rows(',')}{ending}\n")


def test_all_blocks_have_one_decimal_mark(tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow_conformal.files.text._BLOCK_BYTES", 8000)
    (tmp_path / "t.csv").write_text("a,b\n" + "1.250,1\n" * 100 + "1.250.000,1\n")
    with pytest.raises(mc.ConformalError, match="--decimal"):
        list(Reader().chunks(tmp_path / "t.csv"))


@pytest.mark.parametrize(
    ("cells", "stated", "expected"),
    [
        (["2023-05-11"], "%Y-%d-%m", ["2023-11-05"]),
        (["23-11-05"], "%y-%m-%d", ["2023-11-05"]),
        (["01Jan2023"], "%d%b%Y", ["2023-01-01"]),
        (["11/15/2023", "11/15/2023 13:00"], None, ["2023-11-15", "2023-11-15 13:00"]),
        (["13/01/2023T10:00"], None, ["2023-01-13 10:00"]),
    ],
)
def test_dates_as_stated_or_shown(read, cells, stated, expected):
    table = read("\n".join(["a", *cells]), required=["a"], date_format=stated)
    assert table["a"].tolist() == list(map(pd.Timestamp, expected))


def test_dates_that_contradict_the_stated_format_are_refused(read):
    with pytest.raises(mc.ConformalError, match="holds dates, but not in 2 rows"):
        read("a,b\n13/05/2023,1\n11/05/2023,2\n", date_format="%m/%d/%Y")


@pytest.mark.parametrize(
    ("gap", "types"), [("?", kinds("y", "label")), (r"\N", label_type("y", np.array(["a", "b"])))]
)
def test_other_marks_of_a_missing_label(read, gap, types):
    table = read(f"y\na\n{gap}\nb\n", types=types, targets=["y"], skip_unlabelled=True)
    assert table["y"].tolist() == ["a", "b"]


def test_a_cell_that_looks_like_rows_is_read_on_request(read):
    content = 'address,price\nCorso Como,1.5\n"Via Roma,12\n00184 Roma",2.5\n'
    with pytest.raises(mc.ConformalError, match="or --quotes if it does"):
        read(content)
    assert read(content, quotes=True)["price"].tolist() == [1.5, 2.5]


def test_a_company_named_total_is_data_above_the_last_row(read):
    assert len(read("name,sales\nShell,3\nBP,2\nEni,1\nTotal,2\nOMV,1\n")) == 5
