"""Spreadsheets: a sheet gives what the same table gives as CSV, or a message that names the cause."""

import datetime
import io
import zipfile

import openpyxl
import pytest

from moro_core.data.preview import preview
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from tests.support.reading import read

HEADER = ["question", "answer"]
TABLE = [HEADER, ["Knots?", "Four."]]


def workbook(hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def archive(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as packed:
        for name, member in files.items():
            packed.writestr(name, member)
    return content.getvalue()


def with_xml_replaced(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as packed:
        return archive({name: packed.read(name).replace(old, new) for name in packed.namelist()})


def answers(found):
    return [found.learned(index)[0].removesuffix("<|im_end|>") for index in found.corpus.kept]


def test_a_sheet_as_people_lay_it_out_gives_the_rows_and_lines_of_its_csv(tmp_path):
    rows = [
        [],
        [None, "Harbour quiz"],
        [],
        [None, "Question ", "Answer"],
        [None, "Knots?", 4],
        [],
        [None, "Why?", "a, b"],
    ]
    sheet = read(tmp_path, workbook(Quiz=rows, Empty=[]), "QUIZ.XLSX")
    table = read(tmp_path, ',,\n,Harbour quiz,\n,,\n,Question ,Answer\n,Knots?,4\n,,\n,Why?,"a, b"\n', "quiz.csv")
    assert (sheet.samples, sheet.lines) == (table.samples, [5, 7])
    assert sheet.remarks == "QUIZ.XLSX line 4: this is the header, and the lines above it are not read"


def test_each_kind_of_cell_is_written_as_text(tmp_path):
    cells = [
        (4.0, "4"),
        (0, "0"),
        (0.1 + 0.7, "0.8"),
        (0.00001, "0.00001"),
        (123456789012345, "123456789012345"),
        ("007", "007"),
        (False, "FALSE"),
        (datetime.date(2025, 3, 4), "2025-03-04"),
        (datetime.datetime(2025, 3, 4, 5, 6), "2025-03-04 05:06:00"),
        (datetime.time(5, 6), "05:06:00"),
        (datetime.timedelta(hours=30), "30:00:00"),
        ("a\nb", "a\nb"),
        ("c_x000D_\nd", "c\nd"),
        (6, "6"),
    ]
    content = workbook(Quiz=[HEADER, *(["What?", value] for value, _ in cells)])
    calculated = with_xml_replaced(content, b"<v>6</v>", b"<f>2*3</f><v>6</v>")  # openpyxl calculates no formula
    found = read(tmp_path, calculated, "a.xlsx")
    assert answers(found) == [text for _, text in cells]
    assert "without its cell's format" in found.remarks


def test_an_error_costs_its_row_only_in_a_column_that_is_read(tmp_path):
    rows = [[*HEADER, "ratio"], ["Knots?", "#N/A", 1], ["Knots?", "Four.", "#DIV/0!", "a note"], [*HEADER, "ratio"]]
    found = read(tmp_path, workbook(Quiz=rows), "a.xlsx")
    assert found.lines == [3] and "column without a name" in found.remarks
    assert "line 2: answer is the error #N/A" in found.skips[0] and "line 4: this is the header" in found.skips[1]


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("Quiz", "sheet Test; not read: Notes, Quiz, Old (hidden)"), ("Train", "not read: Notes, Test")],
)
def test_one_sheet_is_read_and_the_others_are_named(tmp_path, name, left_out):
    sheets = {"Notes": [["Fill in the quiz."]], "Old": TABLE, "Test": [HEADER, ["Which?", "Test"]]}
    found = read(tmp_path, workbook(["Old"], **sheets, **{name: [HEADER, ["Which?", name]]}), "a.xlsx")
    assert answers(found) == ["Train" if name == "Train" else "Test"]
    assert left_out in found.remarks


def test_named_columns_lead_to_their_sheet(tmp_path):
    content = workbook(Quiz=TABLE, Log=[["said", "did"], ["Stop.", "Stopped."]])
    assert answers(read(tmp_path, content, "a.xlsx", columns={"prompt": "said", "completion": "did"})) == ["Stopped."]


UNREADABLE = {
    "a document": archive({"word/document.xml": "<a/>"}),
    "an archive": archive({"a.csv": "text\na"}),
    "damaged or has a password": workbook(Quiz=TABLE)[:-200],
    "has a password": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600),
    "sheet Quiz is damaged": with_xml_replaced(workbook(Quiz=TABLE), b'r="B2"', b'r="!"'),
    "stray cells": with_xml_replaced(workbook(Quiz=TABLE), b'r="B2"', b'r="XFD1048576"'),
    "no rows": workbook(Quiz=[]),
    "two columns are named text": workbook(Quiz=[["text", "text"], ["a", "b"]]),
    "line 2: a row may hold": with_xml_replaced(workbook(Quiz=TABLE), b"Four.", b"a" * 8_000_000),
}


@pytest.mark.parametrize("says", UNREADABLE)
def test_a_workbook_that_cannot_be_read_is_refused_with_the_cause(tmp_path, says):
    with pytest.raises(BadInput, match=rf"a\.xlsx.*{says}"):
        read(tmp_path, UNREADABLE[says], "a.xlsx")


def test_a_preview_shows_the_row_of_that_number(tmp_path):
    (path := tmp_path / "a.xlsx").write_bytes(workbook(Quiz=[[], *TABLE, [], ["Masts?", 2]]))
    assert preview(Origin(str(path), 5), "auto") == "Masts? | 2"
