import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mixwell import InvalidArgumentError
from mixwell.tables.reader import ReadOptions, read_table

VALUES = np.array([[1.5, 1200.25], [-2.25, 980.5], [0.125, 15300.75], [4, 2.5], [-7.5, 44.125], [3.75, 3100]])
SITES = ["Côte", "Nord", "Côte", "Nord", "Nord", "Côte"]


def text(separator=",", number=str, names=("site", "höhe", "mass"), end="\n"):
    rows = [names, *([site, *map(number, row)] for site, row in zip(SITES, VALUES.tolist(), strict=True))]
    return "".join(separator.join(row) + end for row in rows)


def continental(value, thousands):
    return f"{value:,}".replace(",", "_").replace(".", ",").replace("_", thousands)


def read(tmp_path, content, **choices):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, ReadOptions(**choices))


HEADER, BODY = text().split("\n", 1)
SAVED = {
    "plain": text(),
    "tabs, Windows line ends": text("\t", end="\r\n"),
    "old Mac line ends": text(end="\r"),
    "aligned with spaces": text("   "),
    "byte-order mark": text().encode("utf-8-sig"),
    "UTF-16": text("\t").encode("utf-16"),
    "UTF-16 with no mark": text().encode("utf-16-be"),
    "UTF-16, little-endian, with no mark": text().encode("utf-16-le"),
    "UTF-32": text().encode("utf-32"),
    "ends with Ctrl-Z": text() + "\x1a",
    "padded with NULs": text().encode("cp1252") + bytes(20),
    "Windows-1252": text().encode("cp1252"),
    "colour codes in a title": "\x1b[1m\x1b[31mSurvey\x1b[0m\n\n" + text(),
    "decimal commas": text(";", lambda x: continental(x, "")),
    "thousands points": text(";", lambda x: continental(x, ".")),
    "thousands spaces": text(";", lambda x: continental(x, "\u202f")),
    "quoted thousands": text(",", lambda x: f'"{x:,}"'),
    "accounting negatives": text(",", lambda x: f"({-x})" if x < 0 else str(x)),
    "typographic minus": text().replace("-", "\u2212"),
    "declared separator": "sep=;\n" + text(";"),
    "titles": "Survey of 2024\n\n" + text(),
    "padded notes": "Survey,,\nRows,6,\n,,\n" + text(),
    "group names above": f",size,size\n{HEADER}\n{BODY}",
    "units below": f"{HEADER}\n,m,g\n{BODY}",
    "blank rows": f"{HEADER}\n\n  \n{BODY},,\n",
    "trailing separators": text(end=",\n"),
    "total and source": text() + "Total,-0.375,20628.125\nSource: field notes\n",
    "row names from R": HEADER
    + "\n"
    + "".join(f'"{7 * i}",{line}\n' for i, line in enumerate(BODY.splitlines())),
    "index from pandas": pd.read_csv(io.StringIO(text())).to_csv(),
    "row counter": "".join(f"{i or 'case'},{line}\n" for i, line in enumerate(text().splitlines())),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_give_the_clean_table(tmp_path, content):
    table = read(tmp_path, content)
    np.testing.assert_array_equal(table.values[table.used], VALUES)
    assert table.columns == ["höhe", "mass"] and table.left_out["site"] == "text"
    assert read(tmp_path, content, group_by="Site").groups == SITES


@pytest.mark.parametrize("cell", ["NA", "", "nan", "#N/A", "?"])
def test_rows_with_missing_cells_are_named(tmp_path, cell):
    content = text().replace("980.5", cell)
    table = read(tmp_path, content)
    np.testing.assert_array_equal(table.values[table.used], np.delete(VALUES, 1, 0))
    assert table.notes == ["left out because of missing cells: line 3"]
    assert read(tmp_path, content, missing="marginalize").used.all()
    with pytest.raises(InvalidArgumentError, match="line 3, column 'mass' is missing"):
        read(tmp_path, content, missing="error")


def test_an_unlabelled_total_is_left_out(tmp_path):
    table = read(tmp_path, text() + ",-0.375,20628.125\n")
    np.testing.assert_array_equal(table.values[table.used], VALUES)


def test_a_file_with_no_header_keeps_its_first_row(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, BODY).values, VALUES)
    np.testing.assert_array_equal(read(tmp_path, pd.DataFrame(VALUES).to_csv(index=False)).values, VALUES)
    assert read(tmp_path, "site,2019,2020\n" + BODY, header=True).columns == ["2019", "2020"]


@pytest.mark.parametrize(
    ("content", "choices", "message"),
    [
        ("", {}, "empty"),
        (HEADER, {}, "no rows of numbers"),
        (np.random.default_rng(0).bytes(5000), {}, "does not look like text"),
        (text().encode("utf-16")[:-1], {}, "cannot be read as utf-16"),
        (b"PK\x03\x04rest", {}, "cannot be unpacked"),
        (text().replace("980.5", "980 kg"), {}, "line 3, column 'mass' is '980 kg'"),
        (text().replace("980.5", "inf"), {}, "line 3, column 'mass' is infinite"),
        (text().replace(",980.5", ""), {}, "line 3 has 2 cells"),
        (text().replace("980.5", "980,5"), {}, "line 3 has 4 cells"),
        ("a;b\n1.200;5\n3.400;9\n", {}, "decimals or for thousands"),
        ("a\n1,5\n2,25\n7,0\n", {}, "one number or two"),
        (text(), {"columns": ["weight"]}, "--columns names 'weight'"),
        (text(), {"columns": ["site"]}, "line 2, column 'site' is 'Côte'"),
        (text(), {"encoding": "ascii"}, "cannot be read as ascii"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, choices, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, content, **choices)


@pytest.mark.parametrize(("encoding", "noted"), [("utf-8", False), ("cp1252", True)])
def test_the_only_accent_may_be_in_the_last_row_of_a_long_file(tmp_path, encoding, noted):
    content = "x,site\n" + f"1.5,{'a' * 200}\n" * 5000 + "2.5,café"
    table = read(tmp_path, content.encode(encoding), group_by="site")
    assert table.groups[-1] == "café" and any("Windows-1252" in note for note in table.notes) == noted


def test_other_encodings_keep_their_numbers_and_distinct_names(tmp_path):
    content = "体\u3001,体\u3002\n1.5,2\n4,2.5\n".encode("shift_jis")  # has bytes that Windows-1252 lacks
    table = read(tmp_path, content)
    assert table.values.tolist() == [[1.5, 2], [4, 2.5]]
    assert table.columns == [
        "\u2018Ì\\x81A",
        "\u2018Ì\\x81B",
    ]
    assert read(tmp_path, content, encoding="shift_jis").columns == ["体\u3001", "体\u3002"]


def test_options_settle_what_is_ambiguous(tmp_path):
    assert read(tmp_path, "a;b\n1.200;5\n3.400;9\n", decimal=",").values[:, 0].tolist() == [1200, 3400]
    assert read(tmp_path, "a\n1,5\n2,25\n7,0\n", separator=";").values[:, 0].tolist() == [1.5, 2.25, 7]


def test_parquet_and_npy_keep_their_numbers(tmp_path):
    frame = pd.DataFrame(VALUES, columns=["a", "b"], index=[9, 4, 7, 1, 3, 8])
    frame.assign(site=SITES, day=pd.Timestamp("2024-05-01"), seen=True).to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet", ReadOptions(group_by="site"))
    np.testing.assert_array_equal(table.values, VALUES)
    assert table.groups == SITES
    np.save(tmp_path / "t.npy", VALUES.astype("f4"))
    values = read_table(tmp_path / "t.npy", ReadOptions(columns=["1"])).values
    np.testing.assert_array_equal(values, VALUES[:, 1:].astype("f4"), strict=True)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(InvalidArgumentError, match=r"no \.npy table"):
        read_table(tmp_path / "objects.npy", ReadOptions())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,note\n1.5,a\n2,b\n7,c\n3,"d\n4,e\n5,f\n', "line 5 opens a quote"),
        ('note,x\na,1.5\nb,2\nc,7\n"d,3\ne,4\nf,5\n', "line 5 opens a quote"),
        ('x,note\n1.5,a\n2,"\n7,"\n3,d\n', "line 3 opens a quote"),
        ("x,y\n<0.1,3\n2.5,1\n3.5,7\n4.5,2\n", "line 2, column 'x' is '<0.1'"),
        ("x\n<0.1\n2.5\n3.5\n4.5\n", "line 2, column 'x' is '<0.1'"),
    ],
)
def test_rows_are_not_lost_to_a_stray_quote_or_taken_for_units(tmp_path, content, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, content)


def test_quoted_text_may_span_lines(tmp_path):
    table = read(tmp_path, text().replace("Nord", '"Nord,\nupper slope"'))
    np.testing.assert_array_equal(table.values, VALUES)


def test_decimal_commas_between_spaces(tmp_path):
    table = read(tmp_path, text(" ", lambda x: continental(x, "")))
    np.testing.assert_array_equal(table.values, VALUES)
    assert read(tmp_path, "a b\n1,5 2,25\n3,5 4,75\n").values.tolist() == [[1.5, 2.25], [3.5, 4.75]]


def test_a_last_group_named_like_a_summary_is_kept(tmp_path):
    table = read(tmp_path, "g,x\nlow,1.5\nlow,2.5\naverage,4.5\naverage,4.25\n", group_by="g")
    assert table.groups == ["low", "low", "average", "average"] and table.used.all()
    assert table.notes[0].startswith("fitted, though labelled like a total or an average: lines 4, 5")


@pytest.mark.parametrize("labels", [("Subtotal", "Subtotal", "Total"), ("a Total", "b Total", "Grand Total")])
def test_subtotals_are_left_out(tmp_path, labels):
    table = read(tmp_path, "g,x\na,1.5\na,2.5\n{},4\nb,9\nb,4.5\n{},13.5\n{},17.5\n".format(*labels))
    assert table.values[table.used, 0].tolist() == [1.5, 2.5, 9, 4.5]
    assert "left out because it is a subtotal: lines 4, 7" in table.notes


def test_parquet_nulls_join_no_group_and_times_are_no_measurements(tmp_path):
    columns = {
        "site": pd.Categorical(["a", None, "b", "a"]),
        "sensor_id": pd.array([2**60, None, 2**60 + 1, 7], "Int64"),
        "time": np.array([1, 5, 9, 20], "datetime64[ns]"),
        "wait": np.array([1, 5, 9, 20], "timedelta64[ns]"),
        "count": pd.array([3, 9, None, 4], "Int64"),
    }
    pd.DataFrame(columns).to_parquet(path := tmp_path / "t.parquet")
    table = read_table(path, ReadOptions(group_by="site"))
    assert table.groups == ["a", "", "b", "a"] and table.columns == ["count"]
    assert table.values[table.used, 0].tolist() == [3, 4]
    assert read_table(path, ReadOptions(group_by="sensor_id")).groups == [str(2**60), "", str(2**60 + 1), "7"]


@pytest.mark.parametrize("unit", [" mm", "kg", " °C", " m/s2"])
def test_numbers_with_one_unit_are_read_once_named(tmp_path: Path, unit: str) -> None:
    content = f"a;b\n1,5;18,5{unit}\n2,5;NA\n0,5;2e1{unit}\n4,5;-3{unit}\n"
    table = read(tmp_path, content)
    assert table.columns == ["a"] and "name it in --columns" in table.notes[0]
    np.testing.assert_array_equal(read(tmp_path, content, columns=["b"]).values[:, 0], [18.5, np.nan, 20, -3])
    with pytest.raises(InvalidArgumentError, match="line 2, column 'b'"):
        read(tmp_path, content + "1,5;7 ft\n", columns=["b"])
