"""PDF, DOCX and HTML become passages that keep their file, page and heading."""

import pytest
from data_helpers import save, show, table_of
from documents import SCAN, STAMPED_SCAN, pdf, pdf_in_any_script, word, zip_of
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from tuneloft.data import limits
from tuneloft.data.passages import LONGEST_PASSAGE, passages_in
from tuneloft.data.readers.right_to_left import Glyph, in_reading_order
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
    table = table_of(tmp_path, pdf(["Text."], SCAN, STAMPED_SCAN, [], ["More."], SCAN), "mixed.pdf")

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


def word_of(*paragraphs):
    def change(document):
        for place, markup in enumerate(paragraphs):
            document.element.body.insert(place, parse_xml(f"<w:p {nsdecls('w', 'm')}>{markup}</w:p>"))

    return word(change=change)


def test_what_a_word_file_holds_beside_its_text_is_said_to_be_left_out(tmp_path):
    content = word_of('<w:r><w:t>Text.</w:t><w:footnoteReference w:id="1"/></w:r><m:oMath/>')

    assert table_of(tmp_path, content, "a.docx").table.notes == [
        "Left out: the footnotes and equations of a.docx. Save it as PDF to have them read."
    ]


def test_the_setting_of_a_word_file_does_not_change_its_words(tmp_path):
    content = word_of(
        '<w:pPr><w:framePr w:dropCap="drop"/></w:pPr><w:r><w:t>A</w:t></w:r>',
        "<w:r><w:t>bout 10</w:t></w:r>"
        '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r>'
        "<w:r><w:rPr><w:vanish/></w:rPr><w:t>Hidden.</w:t></w:r>",
        "<w:r><w:ruby><w:rt><w:r><w:t>へんぴん</w:t></w:r></w:rt>"
        "<w:rubyBase><w:r><w:t>返品</w:t></w:r></w:rubyBase></w:ruby></w:r><w:r><w:t>する</w:t></w:r>",
    )

    assert read(tmp_path, "a.docx", content) == [(None, None, "About 10³\n\n返品する")]


def test_nor_does_that_of_a_web_page(tmp_path):
    page = (
        "<table><tr><td><h1>Our <b>fees</b></h1><p>10<sup>3</sup><p><ruby>返品<rt>へんぴん</rt></ruby>する"
        "<table><tr><td>Size<td>Fee<tr><td>Small<td>1</table></table>"
    )

    assert read(tmp_path, "a.html", page) == [
        (None, "Our fees", "# Our fees\n\n10³\n\n返品する\n\n| Size | Fee |\n| --- | --- |\n| Small | 1 |")
    ]


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (["דבלב", " Acme Pro ", "םגד רובע"], "עבור דגם Acme Pro בלבד"),
        ([".(", "םייתנש", ") ", "םישדוח", " 2.5"], "2.5 חודשים (שנתיים)."),
        (["The words ", "םלוע םולש", " are a greeting."], "The words שלום עולם are a greeting."),
    ],
)
def test_a_pdf_in_hebrew_is_in_reading_order(shown, expected, tmp_path):
    assert read(tmp_path, "a.pdf", pdf_in_any_script("".join(shown)))[0][2] == expected


def test_arabic_words_that_come_backwards_are_read_by_their_places():
    # Letters and their left edges, as PDFium gives them for a page that a browser printed.
    places = zip("ليلد زاهجلا", (70, 75, 80, 85, 65, 35, 40, 45, 50, 55, 60), strict=True)

    assert in_reading_order([Glyph(one, left, left + 5) for one, left in places], 10, True) == "دليل الجهاز"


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
        (
            "b.md",
            "---\ntitle: 'Zero'\ntags:\n- a\n---\nFirst.\n\nOne\n===\n\nTwo\n---\n```\n\ncode\n---\n```",
            [("Zero", "First."), ("Two", "One\n===\n\nTwo\n---\n```\n\ncode\n---\n```")],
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
    "strict.docx": (
        lambda: zip_of({"word/document.xml": "", "_rels/.rels": "http://purl.oclc.org/ooxml/officeDocument"}),
        "Strict Open XML",
    ),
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
