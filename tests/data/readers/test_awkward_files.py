"""Files that are damaged, huge or arranged for the eye read as they show, or the user is told."""

import datetime
import io
import json
import re
import zipfile

import openpyxl
import pytest
from data_helpers import exchange, save, show, table_of

from tuneloft.data import limits
from tuneloft.data.table import fold
from tuneloft.errors import InputError

ROWS = [{"q": f"Question {i}", "a": f"Answer {i}"} for i in range(4000)]
FRAMES = {
    "columns": {name: {str(i): row[name] for i, row in enumerate(ROWS)} for name in "qa"},
    "index": dict(enumerate(ROWS)),
    "split": {"columns": ["q", "a"], "index": list(range(4000)), "data": [[*row.values()] for row in ROWS]},
    "lists": {name: [row[name] for row in ROWS] for name in "qa"},
    "wrapped twice": {"result": {"items": ROWS}},
}


def sheet_of(folder, rows, arrange):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    arrange(book.active)
    book.save(out)
    return table_of(folder, out.getvalue(), "a.xlsx")


@pytest.mark.parametrize(
    ("value", "format", "shown"),
    [
        (-1234.5, "#,##0.00_);(#,##0.00)", "(1,234.50)"),
        (1e300, "0.00", "1e+300"),
        (1.005, "0.00", "1.01"),
        (3, '0" kg"', "3 kg"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (datetime.time(13, 5), "h:mm AM/PM", "1:05 PM"),
        (datetime.date(2024, 2, 29), "mmmm yyyy", "February 2024"),
        (datetime.date(2024, 2, 29), "mm-dd-yy", "2024-02-29"),
        (datetime.datetime(2024, 2, 29, 13, 5), r"dd\.mm\.yyyy hh:mm", "2024-02-29 13:05"),
    ],
)
def test_a_cell_reads_in_its_format(value, format, shown, tmp_path):
    table = sheet_of(
        tmp_path, [["q", "a"], ["?", value]], lambda s: setattr(s["B2"], "number_format", format)
    )
    assert table.row(2).cells["a"] == shown


def test_a_merged_cell_fills_its_rows_and_a_merged_title_stays_a_title(tmp_path):
    rows = [
        ["Report"],
        ["topic", "q", "a"],
        ["Tea", "Q1", "Yes"],
        [None, "Q2"],
        [None, "Q3", "No"],
        [None, "Q4"],
    ]
    table = sheet_of(tmp_path, rows, lambda sheet: list(map(sheet.merge_cells, ("A1:C1", "A3:A5", "C3:C4"))))
    assert [list(row.cells.values()) for row in table] == [
        ["Tea", "Q1", "Yes"],
        ["Tea", "Q2", "Yes"],
        ["Tea", "Q3", "No"],
        ["", "Q4", ""],
    ]


def test_only_a_formula_with_no_result_is_named(tmp_path):
    book, plain, calculated = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [["question", "answer"], ["Q", "=1+1"], ["Q", "=2+2"]]:
        book.active.append(row)
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(calculated, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"(1\+1</f>)<v ?(/>|></v>)", rb"\1<v>2</v>", source.read(name)))

    table = table_of(tmp_path, calculated.getvalue(), "a.xlsx")
    assert [row.cells["answer"] for row in table] == ["2", ""]
    assert "never calculated are read as blank, and the sheet has 1." in table.table.notes[0]


def test_hidden_rows_are_named(tmp_path):
    rows = [["question", "answer"], ["Q", "A"], ["Old", "B"]]
    table = sheet_of(tmp_path, rows, lambda sheet: setattr(sheet.row_dimensions[3], "hidden", True))
    (note,) = table.table.notes
    assert "Hidden or filtered rows are read too, and the sheet has 1." in note


@pytest.mark.parametrize(
    ("content", "is_noted"),
    [
        ("Where is my card?,card\nIt was stolen,card\nTop me up,money\n", True),
        ("hello,bonjour\ncat,chat\n", True),
        ("A first story.\nAnd a second one.\n", True),
        ("text,category\nHi,a\n", False),
        ("casual,formal\nI am gonna go now,I am going to go now\n", False),
        ("word,count\ncat,3\n", False),
    ],
)
def test_a_first_row_that_may_be_no_header_is_named(content, is_noted, tmp_path):
    notes = table_of(tmp_path, content, "a.csv").table.notes
    assert [note.startswith("Row 1 was taken for the header") for note in notes] == [True] * is_noted


def test_a_cell_of_several_lines_of_prose_needs_no_note(tmp_path):
    content = 'question,answer\nWrite,"Dear Al\nYes, I will come\nBest, Bo"\n'
    assert table_of(tmp_path, content, "a.csv").table.notes == []


def test_a_quoted_cell_past_the_limit_is_refused_and_a_stray_mark_costs_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    start = 'question,answer\nQ,"' + "some,words\n" * 500
    with pytest.raises(InputError, match="Row 2 is over the limit"):
        table_of(tmp_path, start + 'the end"\nQ,A\n', "a.csv")
    table = table_of(tmp_path, start + 'Q,"A"\n', "a.csv").table
    assert (table.rows, table.unreadable) == (500, 1)


@pytest.mark.parametrize("form", FRAMES)
def test_a_data_frame_larger_than_a_row_is_read(form, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    assert [row.cells for row in table_of(tmp_path, json.dumps(FRAMES[form]), "a.json")] == ROWS


def test_a_data_frame_past_its_own_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "MAX_DOCUMENT_CHARACTERS", 2000)
    with pytest.raises(InputError, match=r"over 2,000 characters.*JSONL"):
        table_of(tmp_path, json.dumps(FRAMES["columns"]), "a.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "Café crème"}\n{"text": "Thé"}'),
        ("a.json", '[{"text": "Café crème"}, {"text": "Thé"}]'),
        ("a.csv", "text\nCafé crème\nThé\nCut o"),
        ("a.txt", "Café crème\n\nThé\n\n"),
    ],
)
def test_a_tail_of_zero_bytes_costs_only_itself(name, content, encoding, tmp_path):
    table = table_of(tmp_path, content.encode(encoding) + bytes(70_000), name)
    assert [row.cells["text"] for row in table] == ["Café crème", "Thé"]
    assert ["zero bytes" in skip.reason for skip in table.unreadable()] == [True]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_half_a_million_columns_are_refused_without_looking_at_each(name, tmp_path):
    names = [f"c{i}" for i in range(500_000)]
    content = [dict.fromkeys(names, 1)] if name == "a.jsonl" else ",".join(names) + "\n" + "1," * 500_000
    before = fold.cache_info().misses
    with pytest.raises(InputError, match="over 2,000 columns"):
        table_of(tmp_path, content, name)
    assert fold.cache_info().misses - before < 10_000


def test_utf_16_that_is_cut_off_inside_a_character_loses_only_its_last_row(tmp_path):
    content = "question,answer\nWhere?,Here\nWhen?,Later".encode("utf-16")[:-1]
    shown = show(save(tmp_path, "rows.csv", content))

    assert shown["examples"] == [exchange("Where?", "Here")]
    assert [(skip["row"], "broken character" in skip["reason"]) for skip in shown["skipped"]] == [(3, True)]
