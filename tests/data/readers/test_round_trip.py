"""Any table written in each format reads back the same."""

import csv
import gzip
import io
import json
import tempfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import table_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

AWKWARD = ["007", "N/A", "None", "null", "1e3", "2024-02-29", "=1+1", "#N/A", *"\"',;|\t\n\\ {}[]#", "\u2028"]
LETTERS = st.characters(exclude_categories=["Cs", "Cc", "Cn"])
CELLS = st.lists(st.sampled_from(AWKWARD) | st.text(LETTERS, max_size=6), max_size=4).map("".join)
NAMES = st.from_regex(r"[A-Za-zéж名][a-z0-9_]{0,8}", fullmatch=True)


@st.composite
def tables(draw):
    columns = draw(st.lists(NAMES, min_size=2, max_size=5, unique=True))
    row = st.fixed_dictionaries(dict.fromkeys(columns, CELLS))
    # A blank row, or the header again, is by design not a row.
    real = row.filter(lambda row: "".join(row.values()).strip() and list(row.values()) != columns)
    return [{name: row[name] for name in columns} for row in draw(st.lists(real, min_size=1, max_size=8))]


def delimited(separator, encoding="utf-8", quoting=csv.QUOTE_MINIMAL):
    def write(rows):
        out = io.StringIO()
        writer = csv.DictWriter(out, rows[0], delimiter=separator, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
        return out.getvalue().encode(encoding)

    return write


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def xlsx(rows):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for number, values in enumerate([rows[0], *(row.values() for row in rows)], 1):
        for position, value in enumerate(values, 1):
            book.active.cell(number, position, value).data_type = "s"
    book.save(out)
    return out.getvalue()


WRITERS = {
    "rows.csv": delimited(","),
    "quoted.csv": delimited(",", "utf-8-sig", csv.QUOTE_ALL),
    "semicolons.csv": delimited(";"),
    "rows.tsv": delimited("\t"),
    "utf16.tsv": delimited("\t", "utf-16"),
    "rows.json": json.dumps,
    "wrapped.json": lambda rows: json.dumps({"rows": rows}, indent=2, ensure_ascii=False),
    "rows.jsonl": jsonl,
    "rows.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "rows.parquet": parquet,
    "rows.xlsx": xlsx,
}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(rows=tables())
def test_a_table_reads_back_the_same(name, rows):
    with tempfile.TemporaryDirectory() as scratch:
        table = table_of(scratch, WRITERS[name](rows), name)
        assert [row.cells for row in table] == rows
        assert table.table.unreadable == 0
