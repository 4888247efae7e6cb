"""PDF, DOCX and HTML become passages that keep their file, page and heading."""

import io
import zipfile

import pytest
from data_helpers import save, show, table_of
from documents import SCAN, pdf, word, zip_of
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from tuneloft.data import limits
from tuneloft.data.passages import LONGEST_PASSAGE, passages_in
from tuneloft.errors import InputError


def read(tmp_path, name, content):
    return [
        (row.cells["page"], row.cells["heading"], row.cells["text"])
        for row in table_of(tmp_path, content, name)
    ]


def test_a_pdf_keeps_pages_and_headings_and_a_heading_lasts_over_a_page(tmp_path):
    content = pdf(
        ["Before any heading.", "# Filling", "Fill it to the mark, and never above it."],
        ["Then close the lid.", "@ Descaling", "Use vinegar."],
    )

    assert read(tmp_path, "kettle.pdf", content) == [
        ("1", None, "Before any heading."),
        ("1", "Filling", "Filling\n\nFill it to the mark, and never above it."),
        ("2", "Filling", "Then close the lid."),
        ("2", "Descaling", "Descaling\n\nUse vinegar."),
    ]


def test_lines_that_the_page_wrapped_are_joined(tmp_path):
    lines = [
        "The kettle switches itself off once the water in it has come to",
        "the boil, and may be switched on again after a pause for cool-",
        "ing down.",
        "- Never open it.",
    ]

    assert read(tmp_path, "a.pdf", pdf(lines))[0][2] == (
        "The kettle switches itself off once the water in it has come to the boil, "
        "and may be switched on again after a pause for cooling down.\n- Never open it."
    )


def test_a_running_head_or_a_page_number_is_no_passage_by_itself(tmp_path):
    content = pdf(["1"], ["The kettle 2", "# Filling", "Fill it to the mark."])

    assert read(tmp_path, "a.pdf", content) == [
        ("2", "Filling", "The kettle 2\n\nFilling\n\nFill it to the mark.")
    ]


def test_scanned_pages_among_others_are_named(tmp_path):
    table = table_of(tmp_path, pdf(["Text."], SCAN, SCAN, [], ["More."], SCAN), "mixed.pdf")

    assert [row.cells["page"] for row in table] == ["1", "5"]
    assert table.table.notes == [
        "Left out: a part of mixed.pdf (pages 2 to 3, 6) is scanned: it has pictures and no text. "
        "Run OCR on it first."
    ]


def test_a_word_file_gives_what_word_shows(tmp_path):
    def change(document):
        document.element.body.insert(
            2,
            parse_xml(
                f"<w:sdt {nsdecls('w')}><w:sdtContent><w:p><w:r><w:t>Within </w:t></w:r>"
                "<w:del><w:r><w:t>14</w:t></w:r></w:del><w:ins><w:r><w:t>30</w:t></w:r></w:ins>"
                "<w:hyperlink><w:r><w:t> days.</w:t></w:r></w:hyperlink></w:p></w:sdtContent></w:sdt>"
            ),
        )
        document.add_paragraph("Keep the receipt.", "List Bullet")

    content = word("# Shop", "# Rückgabe", "# Fees", [["Size", "Fee"], ["Small", "0.50"]], change=change)

    assert read(tmp_path, "terms.docx", content) == [
        (None, "Rückgabe", "Shop\n\nRückgabe\n\nWithin 30 days."),
        (None, "Fees", "Fees\n\nSize | Fee\nSmall | 0.50\n\n- Keep the receipt."),
    ]


def test_footnotes_are_said_to_be_left_out(tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(word("Text.")), "a") as archive:
        archive.writestr("word/footnotes.xml", "<w:t>See also.</w:t>")

    assert (
        "footnotes and endnotes of a.docx" in table_of(tmp_path, content.getvalue(), "a.docx").table.notes[0]
    )


def test_a_web_page_gives_its_text_without_scripts_or_menus(tmp_path):
    page = (
        "<!doctype html><title>Shop</title><style>p{}</style><nav><a href=/>Home</a></nav>"
        "<script>steal()</script>"
        "<h1>Learning C#</h1><p>Caf&eacute; <a href=x>snake_case</a> &lt;b&gt;<p>Next<pre># no heading</pre>"
        "<h2>Fees</h2><ul><li>One<li>Two</ul>"
    )

    assert read(tmp_path, "page.html", page) == [
        (None, "Learning C#", "# Learning C#\n\nCafé snake_case <b>\n\nNext\n\n```\n# no heading\n```"),
        (None, "Fees", "## Fees\n\n- One\n- Two"),
    ]


def test_a_long_section_is_split_at_sentences_and_loses_nothing(tmp_path):
    text = " ".join(f"Sentence número {number} ends here." for number in range(400))
    found = read(tmp_path, "long.docx", word("# Long", text))

    assert " ".join(passage for _, _, passage in found) == f"Long\n\n{text}"
    assert all(passage.endswith("here.") and len(passage) <= LONGEST_PASSAGE for _, _, passage in found)
    assert {heading for _, heading, _ in found} == {"Long"}


def test_passages_train_as_plain_text(tmp_path):
    assert show(save(tmp_path, "a.pdf", pdf(["One page."])))["examples"] == [{"text": "One page."}]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.md",
            "# One\nFirst.\n## Two ##\nSecond.",
            [("One", "# One\nFirst."), ("Two", "## Two ##\nSecond.")],
        ),
        ("a.txt", "First.\n\nSecond.", [(None, "First.\n\nSecond.")]),
        ("a.csv", "Text,title\nFirst.,One\nSecond.,", [("One", "First."), (None, "Second.")]),
    ],
)
def test_any_table_of_text_can_be_had_as_passages(name, content, expected, tmp_path):
    found = [row.cells for row in passages_in(table_of(tmp_path, content, name), name)]

    assert found == [{"text": text, "file": name, "page": None, "heading": head} for head, text in expected]


REFUSED = {
    "scan.pdf": (lambda: pdf(SCAN), "scan.pdf is scanned"),
    "locked.pdf": (lambda: pdf(["Secret."], encrypt="password"), "locked.pdf is encrypted"),
    "cut.pdf": (lambda: pdf(["Text."])[:300], "cut.pdf is a damaged or cut-off PDF"),
    "blank.pdf": (lambda: pdf([]), "blank.pdf has no text"),
    "page.pdf": (lambda: "<html>Sign in</html>", "is no PDF file"),
    "cut.docx": (lambda: word("Text.")[:-300], "cut.docx is damaged"),
    "hollow.docx": (lambda: zip_of({"word/document.xml": "<"}), "damaged Word file"),
    "blank.docx": (word, "blank.docx has no text"),
    "slides.pptx": (lambda: zip_of({"[Content_Types].xml": "", "ppt/a.xml": ""}), "Save it as PDF"),
    "deep.html": (lambda: "<div>" * 3000 + "Text", "nested too deeply"),
    "huge.html": (lambda: "<p>" * (limits.MAX_HTML_BYTES // 3 + 1), "limit of 10 MB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_document_that_cannot_be_read_says_why(name, tmp_path):
    make, cause = REFUSED[name]
    with pytest.raises(InputError, match=cause):
        table_of(tmp_path, make(), name)
