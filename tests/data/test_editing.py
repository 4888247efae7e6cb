"""An edited table reads as a table that was written with those rows would."""

import csv
import io
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuneloft.data.downloading import written_as
from tuneloft.data.editing import shares_rows, write_edited
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.reversing import cells_for
from tuneloft.data.importing import import_file
from tuneloft.data.table import Row, Skip, TableFolder, write_table

CELLS = st.fixed_dictionaries({"text": st.text("ab\n\u2028é", max_size=3)})
NUMBERS = st.integers(1, 14)


def table_of(folder, *rows):
    write_table(folder, [Row(number, cells) for number, cells in enumerate(rows, 1)], "JSON", [])
    return TableFolder(folder)


@settings(max_examples=60, deadline=None)
@given(
    st.dictionaries(NUMBERS, CELLS | st.just("It is broken.")),
    st.lists(st.dictionaries(NUMBERS, CELLS | st.none(), min_size=1), min_size=1, max_size=3),
)
def test_any_edits_read_as_the_rows_that_they_leave(source, edits):
    source = source | {20: {"text": "stays"}}
    with tempfile.TemporaryDirectory() as scratch:
        items = [
            (Skip if isinstance(row, str) else Row)(number, row) for number, row in sorted(source.items())
        ]
        write_table(Path(scratch, "0"), items, "JSON", [])
        table = TableFolder(Path(scratch, "0"))
        for place, changes in enumerate(edits, 1):
            earlier = table.table.checksum
            write_edited(table, changes, Path(scratch, str(place)))
            table, source = TableFolder(Path(scratch, str(place))), source | changes
            assert table.table.checksum != earlier
        rows = [Row(number, row) for number, row in sorted(source.items()) if isinstance(row, dict)]
        skips = [Skip(number, row) for number, row in sorted(source.items()) if isinstance(row, str)]

        assert (list(table), table.unreadable()) == (rows, skips)
        assert (table.table.rows, table.table.unreadable) == (len(rows), len(skips))
        assert [table.page(at, 3) for at in range(17)] == [rows[at : at + 3] for at in range(17)]
        assert {n: cells for n in range(22) if (cells := table.cells(n))} == {r.number: r.cells for r in rows}
        assert table.search("A") == [row for row in rows if "a" in row.cells["text"]]


def test_a_disk_without_hard_links_gets_a_copy(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    table = table_of(tmp_path / "first", {"a": "1"}, {"a": "2"})
    monkeypatch.setattr(os, "link", refuse)
    write_edited(table, {1: None}, tmp_path / "second")

    assert list(TableFolder(tmp_path / "second")) == [Row(2, {"a": "2"})]
    assert not shares_rows(tmp_path / "first", tmp_path / "second")


def test_a_download_is_read_again_as_the_same_rows(tmp_path):
    rows = [{"q": 'Say "é",\r\nthen\u2028stop', "a": "007"}, {"q": "=SUM(A1)", "a": [{"b": 1.5}]}]
    (tmp_path / "again.jsonl").write_text("".join(written_as(table_of(tmp_path / "first", *rows), "jsonl")))
    import_file(tmp_path / "again.jsonl", tmp_path / "again")

    assert [row.cells for row in TableFolder(tmp_path / "again")] == rows


def test_a_csv_holds_no_formula_and_keeps_numbers_and_lists(tmp_path):
    table = table_of(tmp_path, {"=q": "=1+1", "a": "-5"}, {"=q": "-1+2", "a": ["x", "y"]}, {"a": "é\nf"})
    text = "".join(written_as(table, "csv")).removeprefix("\ufeff")

    assert list(csv.reader(io.StringIO(text))) == [
        ["'=q", "a"],
        ["'=1+1", "-5"],
        ["'-1+2", '["x", "y"]'],
        ["", "é\nf"],
    ]


EXCHANGE = [{"role": "user", "content": "From Ann: Hello"}, {"role": "assistant", "content": "greeting"}]
LETTER = {"who": "Bo", "body": "Hi", "kind": "x"}


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"question": "q", "answer": "a"}, None, {"question": "From Ann: Hello", "answer": "greeting"}),
        ({"messages": [{"role": "user", "content": "q"}]}, None, {"messages": EXCHANGE}),
        (
            {"prompt": "q", "chosen": "a", "rejected": "b"},
            None,
            {"prompt": "From Ann: Hello", "rejected": "greeting"},
        ),
        (LETTER, "From {who}: {body}", {"who": "Ann", "body": "Hello", "kind": "greeting"}),
        (LETTER, "Sort this: {body}", {"body": "From Ann: Hello", "kind": "greeting"}),
        (LETTER, "{who} says {body}", {"kind": "greeting"}),
    ],
)
def test_an_exchange_fills_the_cells_that_can_be_told(tmp_path, row, prompt, expected):
    mapping = Mapping(prompt=prompt, answer=prompt and "{kind}")

    assert cells_for(table_of(tmp_path, row), mapping, EXCHANGE) == expected
