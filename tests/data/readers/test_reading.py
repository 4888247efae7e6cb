"""Files as people save them give the clean file's rows, or a message that names the cause."""

import datetime
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import CASES, assistant, call, exchange, save, show, table_of, user

from tuneloft.data import limits
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import read_file
from tuneloft.data.importing import import_file
from tuneloft.data.table import Row
from tuneloft.errors import InputError, NotFoundError

EXPECTED = json.loads((CASES / "expected.json").read_bytes())
PAIRS = [("Café, or tea?", "007"), ('Say "hi"', "N/A"), ("Two\nlines", "0.50")]
CLEAN = {"examples": [exchange(*pair) for pair in PAIRS], "skipped": []}
ROWS = [{"q": prompt, "a": answer} for prompt, answer in PAIRS]
TEMPLATES = {"prompt": "{q}", "answer": "{a}"}


def rows_of(file, **mapping):
    return {key: value for key, value in show(file, **mapping).items() if key != "notes"}


def sheet_text(separator=",", header=("q", "a"), before="", between="", after=""):
    rows = [header, ('"Café, or tea?"', "007"), ('"Say ""hi"""', "N/A"), ('"Two\nlines"', "0.50")]
    return before + "".join(separator.join(row) + after + "\n" + between for row in rows)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def parquet(rows):
    return saved(lambda out: pq.write_table(pa.Table.from_pylist(rows), out))


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_reported_cases(name, gzipped, tmp_path):
    expected, file = EXPECTED[name], CASES / name
    if gzipped:
        file = save(tmp_path, name + ".gz", gzip.compress(file.read_bytes()))
    if "error_mentions" in expected:
        with pytest.raises(InputError) as refusal:
            show(file)
        assert any(
            word in str(refusal.value).replace(name, "").lower() for word in expected["error_mentions"]
        )
    else:
        document = show(file)
        assert document["examples"] == expected["examples"]
        assert len(document["skipped"]) == expected.get("skipped_rows", 0)


@pytest.mark.parametrize("header", [("q", "a"), ("Question", "ANSWER")])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"before": "Support questions\n"},
        {"before": "Support questions, spring; all teams\nExported 2024-01-02\n\n"},
        {"before": "\n\n", "between": "\n"},
        {"before": "```csv\n"},
    ],
)
def test_separators_titles_and_blank_rows_change_nothing(header, separator, change, tmp_path):
    file = save(tmp_path, "rows.csv", sheet_text(separator, header, **change))
    assert rows_of(file, **(TEMPLATES if header[0] == "q" else {})) == CLEAN


SAME_ROWS = {
    "padded-title.csv": sheet_text(before="Report,,\n,,\n", after=",", between=",,\n"),
    "dated-title.csv": sheet_text(before="Exported:,2024-01-02\n"),
    "excel-hint.csv": sheet_text(";", before="sep=;\n"),
    "windows.csv": sheet_text().replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": sheet_text().replace("\n", "\r"),
    "utf16.TSV": sheet_text("\t").encode("utf-16"),
    "commas.tsv": sheet_text(),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": ROWS,
    "lines.txt": ROWS,
    "utf16.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "commas.jsonl": "".join(json.dumps(row) + ",\n" for row in ROWS),
    "last-commas.jsonl": "".join(json.dumps(row | {"n": [1]})[:-2] + ", ],}\n" for row in ROWS),
    "last-commas.json": json.dumps({"data": ROWS}, indent=2).replace('"\n', '",\n').replace("}\n", "},\n"),
    "one-line.jsonl": "".join(map(json.dumps, ROWS)),
    "joined.jsonl": "".join("\ufeff" + json.dumps(row) + "\n" for row in ROWS),
    "joined.json": json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
    "pasted.json": f"```json\n// support\n{json.dumps(ROWS, indent=1)[:-2]},\n]\n```\n",
    "by-id.json": json.dumps({f"row-{i}": row for i, row in enumerate(ROWS)}),
    "by-column.json": json.dumps({name: [row[name] for row in ROWS] for name in "qa"}),
    "data-frame.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in "qa"}),
    "split-frame.json": json.dumps({"columns": ["q", "a"], "index": [0, 1, 2], "data": PAIRS}),
    "wrapped-twice.json": json.dumps({"result": {"count": 3, "items": ROWS}}),
    "no-suffix": parquet(ROWS),
    "hidden-gzip.csv": gzip.compress(sheet_text().encode()),
    "titled.xlsx": saved(workbook(Notes=[["Read me"]], Data=[["Report"], [], ["q", "a"], [], *PAIRS]).save),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_other_ways_to_save_the_same_rows(name, tmp_path):
    assert rows_of(save(tmp_path, name, SAME_ROWS[name]), **TEMPLATES) == CLEAN


def test_a_spreadsheets_unicode_text_is_a_table(tmp_path):
    content = sheet_text("\t", ("prompt", "completion")).encode("utf-16")
    assert rows_of(save(tmp_path, "rows.txt", content)) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accents_after_a_long_ascii_start(encoding, tmp_path):
    last = "Is crème brûlée on the menu at the café?"
    content = "question,answer\n" + "A plain question,A plain answer\n" * 10_000 + f"{last},Yes\n"
    table = table_of(tmp_path, content.encode(encoding), "rows.csv")
    assert table.row(10_002).cells["question"] == last


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Какая сегодня погода в городе? Сегодня тепло и солнечно.", "cp1251"),
        ("今日の天気はどうですか。今日は晴れていて暖かいです。", "shift_jis"),
        ("今天的天气怎么样？今天天气晴朗，非常暖和。", "gbk"),
        ("Use a+b-c or ~{x~} and +AGE- here", "ascii"),
    ],
)
def test_legacy_encodings(text, encoding, tmp_path):
    assert show(save(tmp_path, "rows.txt", text.encode(encoding)))["examples"] == [{"text": text}]


def test_a_damaged_byte_costs_its_row_or_shows_in_the_note(tmp_path):
    start, damaged = "text\nUn café crème\n".encode(), b"Cut \xc3\n"
    early = table_of(tmp_path, start + damaged, "a.csv")
    assert f"as in “{early.row(2).cells['text'].removeprefix('Un ')}" in early.table.notes[0]
    late = table_of(tmp_path, start + b"Plain\n" * 30_000 + damaged, "a.csv")
    assert (late.row(2).cells, late.unreadable()[0].row) == ({"text": "Un café crème"}, 30_003)


def test_utf16_without_its_mark_is_a_guess_and_says_so(tmp_path):
    assert "utf-16-le" in table_of(tmp_path, sheet_text().encode("utf-16-le"), "a.csv").table.notes[0]


def test_a_comma_before_a_bracket_is_kept_inside_a_text(tmp_path):
    document = show(save(tmp_path, "a.jsonl", '{"q": "[1, ]", "a": "{x,}",}\n'), **TEMPLATES)
    assert document["examples"] == [exchange("[1, ]", "{x,}")]


def test_json_numbers_keep_their_spelling(tmp_path):
    lines = "".join(f'{{"q": "?", "a": {value}}}\n' for value in ("0.50", "1e3", "10", "true", "NaN", "null"))
    document = show(save(tmp_path, "rows.jsonl", lines), **TEMPLATES)
    assert document["examples"] == [exchange("?", answer) for answer in ("0.50", "1e3", "10", "true")]
    assert [skip["row"] for skip in document["skipped"]] == [5, 6]


def test_a_number_in_a_turn_keeps_its_spelling(tmp_path):
    line = json.dumps(exchange("?", 0.5)).replace("0.5", "0.50")
    assert show(save(tmp_path, "rows.jsonl", line))["examples"] == [exchange("?", "0.50")]


def test_a_repeated_or_a_missing_header_is_named(tmp_path):
    table = table_of(tmp_path, "question,answer,answer\nHi,One,Two\n", "a.csv").table
    assert table.notes == ['The name "answer" is repeated, so column 3 is called "answer_3".']
    with pytest.raises(InputError, match="add a header row"):
        show(save(tmp_path, "a.csv", "Capital of Peru?,Lima\nTwo and two?,4\n"))


def test_workbook_cells_read_as_the_sheet_shows_them(tmp_path):
    cells = [(7, "000"), (0.5, "0.00"), (0.15, "0%"), (0.1 + 0.2, "General"), (True, "General")]
    cells += [(datetime.date(2024, 2, 29), "d/m/yyyy")]
    book = workbook(Data=[["q", "a"], *(["?", value] for value, _ in cells)])
    for number, (_, format) in enumerate(cells, 2):
        book["Data"].cell(number, 2).number_format = format
    table = table_of(tmp_path, saved(book.save), "rows.xlsx")
    assert [row.cells["a"] for row in table] == ["007", "0.50", "15%", "0.3", "TRUE", "2024-02-29"]


def test_parquet_adds_no_null_arguments_to_calls(tmp_path):
    calls = [call("set_timer", minutes=10), call("switch_lamp", place="porch")]
    rows = [{"messages": [user("Go"), assistant("", tool_calls=[one])]} for one in calls]
    assert show(save(tmp_path, "rows.parquet", parquet(rows)))["examples"] == rows


def test_a_list_of_turns_on_each_line(tmp_path):
    assert rows_of(save(tmp_path, "rows.jsonl", [row["messages"] for row in CLEAN["examples"]])) == CLEAN


def test_a_single_row_is_not_taken_for_a_wrapper(tmp_path):
    row = exchange("Hi", "Hello")
    assert show(save(tmp_path, "row.json", json.dumps(row, indent=2)))["examples"] == [row]


def test_a_wrapped_list_larger_than_a_row_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    content = json.dumps({"tags": ["a"], "data": ROWS * 2000, "version": 1.5})
    assert show(save(tmp_path, "rows.json", content), **TEMPLATES)["examples"] == CLEAN["examples"] * 2000


def test_text_is_read_by_paragraph_and_markdown_by_section(tmp_path):
    text = table_of(tmp_path, "One\nwraps.\n\n\nTwo.\n", "a.txt")
    assert list(text) == [Row(1, {"text": "One\nwraps."}), Row(5, {"text": "Two."})]
    first = "# Book\n\n## One\n\n```sh\n# a comment\n```\n\nMore."
    markdown = table_of(tmp_path, f"{first}\n\n## Two\nEnd.\n", "a.md")
    assert list(markdown) == [Row(1, {"text": first}), Row(11, {"text": "## Two\nEnd."})]


def test_one_column_of_text_keeps_its_commas(tmp_path):
    document = show(save(tmp_path, "a.csv", 'text\nSlow, but sure\n"Yes, it is"\nWell, well\n'))
    assert [row["text"] for row in document["examples"]] == ["Slow, but sure", "Yes, it is", "Well, well"]


GOOD = '{"q": "Hi", "a": "Hello"}'


@pytest.mark.parametrize(
    ("name", "content", "row", "reason"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"q": "cut off\n{GOOD}\n', 3, "not valid JSON"),
        ("a.jsonl", f'{{"q": "x", "a":\n{GOOD}\n{GOOD}\n', 1, "not valid JSON"),
        ("a.jsonl", f'{GOOD}\n{GOOD}\n{{"q": "x", "a": "y', 3, "not valid JSON"),
        ("a.jsonl", f"{GOOD}\n12 apples\n{GOOD}\n", 2, "not valid JSON"),
        ("a.jsonl", f'{GOOD}\n"a string"\n{GOOD}\n', 2, "not a JSON object"),
        ("a.jsonl", f'{GOOD}\n{{"q": "\\ud83d", "a": "x"}}\n{GOOD}\n', 2, "broken character"),
        ("a.json", f'[\n  {GOOD},\n  {{\n    "q": "a "b" c"\n  }},\n  {GOOD}\n]', 2, "on line 4"),
        ("a.json", f'{{"data": [\n  {GOOD},\n  {GOOD},\n  {{"q": }}\n]}}', 3, "not valid JSON"),
        ("a.csv", "q,a\nHi,Hello\nWell, then,No\nHi,Hello\n", 3, "more cells"),
        ("a.csv", 'q,a\n"Open,No\nHi,Hello\nHi,"Hello"\n', 2, "not closed"),
        ("a.csv", "q,a\nHi,Hello\nq,a\nHi,Hello\n", 3, "repeats the header"),
        ("a.csv", "Title\nq,a\nHi,Hello\n\nShort\nHi,Hello\n", 5, "answer is empty"),
    ],
)
def test_a_bad_row_costs_only_itself(name, content, row, reason, tmp_path):
    document = show(save(tmp_path, name, content), **TEMPLATES)
    assert document["examples"] == [exchange("Hi", "Hello")] * 2
    (skip,) = document["skipped"]
    assert skip["row"] == row
    assert reason in skip["reason"]


def test_every_line_may_have_a_stray_quotation_mark(tmp_path):
    table = table_of(tmp_path, "q,a\nHi,Hello\n" + 'a","b\n' * 5000, "a.csv")
    assert (table.table.rows, table.table.unreadable) == (1, 5000)
    assert table.unreadable(4999)[0].row == 5002


def test_the_user_is_told_what_was_chosen_for_them(tmp_path):
    notes = []
    list(read_file(save(tmp_path, "a.xlsx", SAME_ROWS["titled.xlsx"]), Mapping(**TEMPLATES), notes.append))
    list(read_file(CASES / "qa_windows1252.csv", Mapping(), notes.append))
    assert all(fact in note for fact, note in zip(('"Data" was read', "row 3", "cp1252"), notes, strict=True))


def test_a_binary_column_is_left_out(tmp_path):
    table = table_of(tmp_path, parquet([{"text": b"Caf\xc3\xa9", "picture": b"\xff\xd8"}]), "a.parquet")
    assert table.page()[0].cells == {"text": "Café"}
    assert '"picture"' in table.table.notes[0]


def zipped(name, content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return out.getvalue()


REFUSED = {
    "empty.csv": (b"", "is empty"),
    "header.csv": ("q,a\n", "only names its columns"),
    "list.json": ("[]", "empty"),
    "prose.jsonl": ("Hello\nthere\n", "not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-20], "cut off"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), '"train", "test"'),
    "cut.jsonl.gz": (gzip.compress(json.dumps(ROWS).encode())[:-12], "gzip"),
    "cut.parquet": (parquet(ROWS)[:-20], "damaged or cut off"),
    "cut.xlsx": (SAME_ROWS["titled.xlsx"][:-200], "damaged"),
    "page.csv": ("<!DOCTYPE html><html></html>", "web page"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(100), "Save it as plain XLSX"),
    "rows.zip": (zipped("rows.csv", "q,a"), "Nothing in rows.zip can be read. rows.csv. No usable rows"),
    "picture.csv": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "binary"),
    "rows.yaml": ("- q: Hi\n", "format that is not read"),
    "deep.jsonl": (f'{GOOD}\n{{"q": {"[" * 70}{"]" * 70}}}', "Row 2 is nested more than 64"),
    "deeper.json": ("[" * 200_000, "nested more than 64"),
    "wide.jsonl": ([{f"column{i}": "x"} for i in range(2001)], "2,000 columns"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause_and_leaves_nothing(name, tmp_path):
    content, cause = REFUSED[name]
    file = save(tmp_path, name, content)
    with pytest.raises(InputError, match=cause):
        import_file(file, file.parent / "table")
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("name", "shape"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_row_size_limit(name, shape, tmp_path):
    assert table_of(tmp_path, shape % ("x" * 1_000_000), name).page()[0].cells == {"text": "x" * 1_000_000}
    with pytest.raises(InputError, match="8,000,000 characters"):
        table_of(tmp_path, shape % ("x" * 8_000_001), name)


def test_file_size_limit(tmp_path):
    file = tmp_path / "sparse.jsonl"
    with file.open("wb") as stream:
        stream.truncate(limits.MAX_UPLOAD_BYTES + 1)
    with pytest.raises(InputError, match="10 GB"):
        show(file)


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: zipped("xl/sharedStrings.xml", content)])
def test_decompressed_size_limit(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(InputError, match="decompresses to over 200 times"):
        table_of(tmp_path, pack(b"\n" * 2**22), "rows")


def test_a_value_that_parquet_stores_once_counts_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(InputError, match="decompresses to over 200 times"):
        table_of(tmp_path, parquet([{"text": "x" * 10_000}] * 1000), "a.parquet")


def test_browsing_and_searching(tmp_path):
    rows = [{"q": f"Row {i}", "tags": ["even" if i % 2 == 0 else 'Ödd "one"']} for i in range(1, 11)]
    table = table_of(tmp_path, "".join(json.dumps(row) + "\n\n" for row in rows) + "{broken\n")
    assert (table.table.columns, table.table.rows, table.table.unreadable) == (["q", "tags"], 10, 1)
    assert [row.number for row in table.page(8, 5)] == [17, 19]
    assert table.page(10) == table.page(-1) == []
    assert table.row(5).cells == rows[2]
    assert [row.cells["q"] for row in table.search('ödd "ONE', offset=1, limit=2)] == ["Row 3", "Row 5"]
    assert table.search("tags") == []
    assert table.unreadable()[0].row == 21
    with pytest.raises(NotFoundError):
        table.row(2)


def test_the_checksum_follows_the_rows_and_not_the_bytes(tmp_path):
    contents = (sheet_text(), sheet_text(";").encode("utf-16"), sheet_text().replace("007", "7"))
    plain, other_bytes, other_rows = (table_of(tmp_path, c, "a.csv").table.checksum for c in contents)
    assert plain == other_bytes != other_rows
