"""A folder or a zip becomes one table, and says what it left out."""

import gzip
import io
import os
import zipfile

import pytest
from data_helpers import save
from documents import SCAN, folder_of, manuals, pdf, zip_of

from tuneloft.data import limits
from tuneloft.data.importing import import_file
from tuneloft.data.readers import folders
from tuneloft.data.readers import pdf as pdf_reader
from tuneloft.data.table import Skip, TableFolder
from tuneloft.errors import InputError


def imported(source):
    import_file(source, source.parent / "table")
    return TableFolder(source.parent / "table")


@pytest.fixture(params=["folder", "zip"])
def read(request, tmp_path):
    if request.param == "zip":
        return lambda files: imported(save(tmp_path, "data.zip", zip_of(files)))
    return lambda files: imported(folder_of(tmp_path / "data", files))


def left_out(table):
    return [note.removeprefix("Left out: ") for note in table.table.notes if note.startswith("Left out: ")]


def test_documents_become_passages_and_each_bad_file_is_listed(read):
    bad = {
        "scan.pdf": pdf(SCAN),
        "locked.pdf": pdf(["Secret."], encrypt="password"),
        "cut.docx": manuals()["returns.docx"][:500],
        "logo.png": b"\x89PNG",
        "old.doc": b"",
        "prices.csv": "item,price\nKettle,20\n",
    }
    hidden = {".git/notes.md": "No.", "__MACOSX/._kettle.pdf": "No.", "~$returns.docx": "No."}
    hidden |= {"Icon\r": "", "shop/Desktop.ini": "No."}
    table = read(manuals() | bad | hidden)

    assert table.table.columns == ["text", "file", "page", "heading"]
    assert [(row.number, row.cells["file"], row.cells["page"], row.cells["heading"]) for row in table] == [
        (1, "kettle.pdf", "1", "Filling"),
        (2, "kettle.pdf", "2", "Descaling"),
        (3, "returns.docx", None, "Returns"),
        (4, "returns.docx", None, "Refunds"),
        (5, "shop/hours.md", None, "Weekdays"),
        (6, "shop/hours.md", None, "Sundays"),
    ]
    assert sorted(note.split(". ")[0] for note in left_out(table)) == [
        "cut.docx is damaged or cut off",
        "locked.pdf is encrypted",
        "logo.png is in no format that is read.",
        "old.doc is an old Word file",
        "prices.csv, since this is a set of documents",
        "scan.pdf is scanned: it has pictures and no text",
    ]


def test_shards_join_in_the_order_that_people_count(read):
    table = read(
        {
            "part-10.jsonl.gz": gzip.compress(b'{"question": "c", "answer": "3", "system": "s"}'),
            "part-2.jsonl": '{"question": "b", "answer": "2"}\n{broken\n{"question": "b", "answer": "02"}',
            "part-1.csv": "question,Answer\na,007\n",
        }
    )

    assert table.table.columns == ["question", "Answer", "system"]
    assert [(row.number, row.cells["Answer"]) for row in table] == [(2, "007"), (3, "2"), (5, "02"), (6, "3")]
    (skip,) = table.unreadable()
    assert skip == Skip(4, skip.reason) and skip.reason.startswith("part-2.jsonl, row 2: ")
    assert left_out(table) == []


def test_a_downloaded_dataset_gives_its_training_rows_alone(read):
    table = read(
        {
            "README.md": "# About",
            "dataset_info.json": '[{"name": "a"}, {"name": "b"}]',
            "data/train-00000.csv": "question,answer\na,1\n",
            "data/test-00000.csv": "question,answer\nb,2\n",
        }
    )

    assert [row.cells for row in table] == [{"question": "a", "answer": "1"}]
    assert [note.split(",")[0] for note in left_out(table)] == [
        "README.md",
        "data/test-00000.csv",
        "dataset_info.json",
    ]


def test_a_file_is_of_the_split_that_its_own_name_says(read):
    table = read({f"training_data/{name}.csv": f"question,answer\n{name},1\n" for name in ("train", "test")})

    assert [row.cells["question"] for row in table] == ["train"]


def test_metadata_does_not_displace_a_document_nor_make_a_zip_a_word_file(read):
    table = read({"word/a.docx": manuals()["returns.docx"], "word/a.xml": "", "meta.json": '{"year": 2020}'})

    assert {row.cells["file"] for row in table} == {"word/a.docx"}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("取扱説明書の表紙", "cp932"), ("Инструкция", "cp866"), ("Rückgabe", "cp850"), ("Café", "utf-8")],
)
def test_a_zip_may_not_say_how_its_names_are_encoded(name, encoding, tmp_path):
    stand_in = "x" * len(name.encode(encoding))
    content = zip_of({f"{stand_in}.md": "Text."}).replace(stand_in.encode(), name.encode(encoding))

    assert [row.cells["file"] for row in imported(save(tmp_path, "a.zip", content))] == [f"{name}.md"]


def test_names_that_are_not_utf_8_stay_apart():
    members = folders.checked(folders.Member(os.fsdecode(name)) for name in (b"caf\xe8.md", b"caf\xe9.md"))

    assert [member.name for member in members] == ["caf%E8.md", "caf%E9.md"]


def test_a_shard_that_fails_half_way_gives_no_rows(read):
    table = read({"a.jsonl": '{"q": "kept"}', "b.jsonl": '{"q": "lost"}\n{"q": ' + "[" * 70 + "]" * 70 + "}"})

    assert [row.cells["q"] for row in table] == ["kept"]
    assert left_out(table)[0].startswith("b.jsonl. Row 2 is nested")


@pytest.mark.parametrize(
    ("files", "cause"), [({}, "holds no files"), ({"a.pdf": pdf(SCAN)}, "a.pdf is scanned")]
)
def test_nothing_readable_is_refused_with_the_reasons(read, files, cause):
    with pytest.raises(InputError, match=cause):
        read(files)


def test_no_entry_of_a_zip_leaves_its_folder(tmp_path):
    link = zipfile.ZipInfo("link.md")
    link.external_attr = 0o120777 << 16
    outside = ["../up.md", "a/../../up.md", f"{tmp_path}/absolute.md", "..\\back.md"]
    file = save(
        tmp_path, "a.zip", zip_of({"good.md": "Good.", link: "good.md"} | dict.fromkeys(outside, "Bad."))
    )
    table = imported(file)

    assert [row.cells["text"] for row in table] == ["Good."]
    assert sum("leads out of its folder" in note for note in left_out(table)) == 4
    assert "link.md is a link" in " ".join(left_out(table))
    assert list(tmp_path.rglob("*.md")) == []
    assert sorted(path.name for path in file.parent.iterdir()) == ["a.zip", "table"]


def test_links_and_pipes_in_a_folder_are_not_opened(tmp_path):
    folder = folder_of(tmp_path / "data", {"good.md": "Good."})
    (tmp_path / "private.md").write_text("Private.")
    (folder / "link.md").symlink_to(tmp_path / "private.md")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.txt")
    table = imported(folder)

    assert [row.cells["text"] for row in table] == ["Good."]
    assert [note.split()[0] for note in left_out(table)] == ["link.md", "loop", "pipe.txt"]


def test_damaged_encrypted_and_nested_entries_are_listed(tmp_path):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name in ("good.md", "damaged.md", "locked.md", "inner.zip"):
            archive.writestr(name, f"Text of {name}")
        archive.getinfo("locked.md").flag_bits |= 1
    table = imported(save(tmp_path, "a.zip", out.getvalue().replace(b"Text of damaged", b"Test of damaged")))

    assert [row.cells["file"] for row in table] == ["good.md"]
    assert [note.split(". ")[0] for note in left_out(table)] == [
        "damaged.md is damaged in the zip",
        "inner.zip is a zip inside a folder or a zip",
        "locked.md is encrypted in the zip",
    ]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_FILES", 2, "over 2 files"),
        ("MAX_PAGES", 5, "over 5 pages"),
        ("MAX_UPLOAD_BYTES", 3000, "over the limit"),
    ],
)
def test_a_limit_is_refused_before_any_page_is_read(read, limit, value, cause, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.setattr(pdf_reader, "read", lambda *_: pytest.fail("A page was read"))
    with pytest.raises(InputError, match=cause):
        read({f"{name}.pdf": pdf(["One."], ["Two."]) for name in "abc"})


def test_a_zip_that_would_grow_too_much_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 2**20)
    file = save(tmp_path, "a.zip", zip_of({f"{name}.txt": "a" * 2**19 for name in "abc"}))
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("An entry was opened"))
    with pytest.raises(InputError, match="over 200 times"):
        imported(file)
