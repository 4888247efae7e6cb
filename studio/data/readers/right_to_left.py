"""A PDF's line of Arabic or Hebrew, put in reading order from where its letters stand.

PDFium's own order has some words backwards, and turns runs of words in the other direction around.
"""

import re
import unicodedata
from dataclasses import dataclass

LETTERS = re.compile("[\u05d0-\u05f2\u0620-\u064a\u066e-\u06d3\u0750-\u07b1\ufb1d-\ufdff\ufe70-\ufefc]")
# These are matched against a letter for each glyph: R, L, D for a digit, S for what may be in a number, or N.
_KINDS = {"R": "R", "AL": "R", "L": "L", "EN": "D", "AN": "D", "CS": "S", "ES": "S", "ET": "D"}
_LEFT_TO_RIGHT = re.compile(r"L(?:[^R]*[LD])?|D+(?:SD+)*")
_RIGHT_TO_LEFT = re.compile(r"R(?:[^L]*R)?")
_MIRRORED = str.maketrans("()[]", ")(][")
# Between two words there is at least this much of the type's size.
_GAP = 0.1


@dataclass(slots=True)
class Glyph:
    text: str
    left: float
    right: float
    # Which of the line's words PDFium takes it to be in.
    word: int = 0

    @property
    def middle(self) -> float:
        return (self.left + self.right) / 2


def is_mostly(text: str) -> bool:
    return 2 * len(LETTERS.findall(text)) > sum(map(str.isalpha, text))


def in_reading_order(characters: list[Glyph], size: float, page_is_mostly: bool) -> str:
    shown = _as_shown(characters, size)
    kinds = _kinds(shown)
    letters = kinds.strip("DSN")
    if is_mostly("".join(shown)) or (page_is_mostly and "R" in letters[:1] + letters[-1:]):
        text = _read_leftwards(shown)
    else:
        text, end = "", 0
        for run in _RIGHT_TO_LEFT.finditer(kinds):
            text += "".join(shown[end : run.start()]) + _read_leftwards(shown[run.start() : run.end()])
            end = run.end()
        text += "".join(shown[end:])
    return " ".join(text.split())


def _as_shown(characters: list[Glyph], size: float) -> list[str]:
    """From left to right. A ligature, or a letter with its marks, is one."""
    glyphs, marks, word = list[Glyph](), list[Glyph](), 0
    for one in characters:
        word += one.text.isspace()
        if unicodedata.combining(one.text):
            marks.append(one)
        elif one.text.isspace() and (one.left == one.right or (glyphs and one.left == glyphs[-1].left)):
            # PDFium put it there, and its place says nothing.
            continue
        elif glyphs and (one.left, one.right) == (glyphs[-1].left, glyphs[-1].right):
            # It may turn a ligature around too, and no glyph holds an alef and then a lam.
            glyphs[-1].text = re.sub("^([اأإآ])ل$", r"ل\1", glyphs[-1].text + one.text)
        else:
            glyphs.append(Glyph(one.text, one.left, one.right, word))
    for mark in marks if glyphs else ():
        _nearest(glyphs, mark).text += mark.text
    glyphs.sort(key=lambda glyph: glyph.middle)
    shown = []
    for place, glyph in enumerate(glyphs):
        before = glyphs[max(place - 1, 0)]
        if glyph.word != before.word and glyph.left - before.right > _GAP * size:
            shown.append(" ")
        shown.append(glyph.text)
    return shown


def _nearest(glyphs: list[Glyph], mark: Glyph) -> Glyph:
    return min(glyphs, key=lambda glyph: (glyph.text.isspace(), abs(glyph.middle - mark.middle)))


def _kinds(shown: list[str]) -> str:
    return "".join(_KINDS.get(unicodedata.bidirectional(glyph[0]), "N") for glyph in shown)


def _read_leftwards(shown: list[str]) -> str:
    """Numbers and Latin words within are still read from the left."""
    pieces, end = list[str](), 0
    for run in _LEFT_TO_RIGHT.finditer(_kinds(shown)):
        pieces += [*shown[end : run.start()], "".join(shown[run.start() : run.end()])]
        end = run.end()
    pieces = [*pieces, *shown[end:]][::-1]
    # Some programs name a bracket by its shape, and others by its meaning.
    brackets = [piece for piece in pieces if piece in ("(", ")", "[", "]")]
    if brackets and brackets[0] in ")]" and brackets[-1] in "([":
        pieces = [piece.translate(_MIRRORED) if len(piece) == 1 else piece for piece in pieces]
    return "".join(pieces)
