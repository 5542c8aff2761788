"""Compressed tables and workbooks."""

import bz2
import datetime
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pytest
import xlwt

import mixwell as mx
from mixwell.tables import packed, workbooks
from mixwell.tables.reader import ReadOptions, read_table

TEXT = b"Plot 7\nsite;length;mass\nnorth;1,234;20\nsouth;0,1;NA\nnorth;2,5;31\n"
ROWS = [
    ["Survey of plot 7"],
    [],
    ["site", "day", "length\n(mm)", "mass"],
    ["north", datetime.datetime(2024, 3, 1), 1.234, 20],
    ["south", datetime.datetime(2024, 3, 2), 0.1 + 0.2, None],
    ["north", datetime.datetime(2024, 3, 3), 2.5e-9, "31"],
]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "table").write_bytes(content)
        return read_table(path, ReadOptions(**options))

    return read


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_macos_zips(content):
    return zipped({"data/": b"", "data/table.csv": content, "__MACOSX/data/._table.csv": b"\0\5"})


def xlsx(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def xls(**sheets):
    book, styles = xlwt.Workbook(), {datetime.datetime: [xlwt.easyxf(num_format_str="YYYY-MM-DD")]}
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for i, row in enumerate(rows):
            for j, value in enumerate(row):
                sheet.write(i, j, value, *styles.get(type(value), []))
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


PACKERS = [gzip.compress, bz2.compress, lzma.compress, as_macos_zips]


@pytest.mark.parametrize("pack", PACKERS)
def test_a_compressed_table_reads_as_a_plain_one(read, pack):
    table = read(pack(TEXT))
    np.testing.assert_array_equal(table.values, [[1.234, 20], [0.1, np.nan], [2.5, 31]])
    assert (table.columns, table.notes) == (["length", "mass"], read(TEXT).notes)
    with pytest.raises(mx.InvalidArgumentError, match="cannot be unpacked"):
        read(pack(TEXT)[:-30])


@pytest.mark.parametrize("pack", [*PACKERS, lambda _: xlsx(data=ROWS)])
def test_what_unpacks_past_the_limit_is_refused(read, pack, monkeypatch):
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(mx.InvalidArgumentError, match="unpacks to more than"):
        read(pack(TEXT + b"\n" * 1000))


def test_an_archive_of_several_files_names_them(read):
    with pytest.raises(mx.InvalidArgumentError, match=r"archive of \['a.csv', 'b.csv'\]"):
        read(zipped({"a.csv": TEXT, "b.csv": TEXT}))


@pytest.mark.parametrize("workbook", [xlsx, xls, lambda **sheets: as_macos_zips(xlsx(**sheets))])
def test_a_workbook_keeps_its_values_and_row_numbers(read, workbook):
    table = read(workbook(notes=[["Measured in spring"]], data=ROWS), group_by="day")
    np.testing.assert_allclose(table.values, [[1.234, 20], [0.3, np.nan], [2.5e-9, 31]], rtol=1e-15)
    assert table.columns == ["length (mm)", "mass"] and table.positions.tolist() == [4, 5, 6]
    assert table.groups == ["2024-03-01", "2024-03-02", "2024-03-03"]


@pytest.mark.parametrize("workbook", [xlsx, xls])
def test_several_sheets_of_numbers_need_a_choice(read, workbook):
    content = workbook(March=ROWS, April=[["x"], [5.5], [7.5]])
    assert read(content, sheet="april").values.tolist() == [[5.5], [7.5]]
    with pytest.raises(mx.InvalidArgumentError, match=r"\['March', 'April'\] all hold numbers"):
        read(content)
    with pytest.raises(mx.InvalidArgumentError, match="'May', which is not a sheet"):
        read(content, sheet="May")


def test_a_stray_cell_far_away_and_a_document_that_is_no_workbook(read, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_CELLS", 1000)
    with pytest.raises(mx.InvalidArgumentError, match="spans over 1,000 cells"):
        read(xlsx(data=[*ROWS, *[[]] * 50, [None] * 50 + [1]]))
    with pytest.raises(mx.InvalidArgumentError, match="no readable Excel workbook"):
        read(zipped({"[Content_Types].xml": b"<Types/>", "word/document.xml": b""}))
