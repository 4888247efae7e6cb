"""An answer's pieces add up to its text, however its tokens cut the characters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tuneloft.worker.generate.chat.streamed_text import StreamedText

WORD = 256


def byte_fallback():
    """As Llama 2 and Gemma have it: a byte's id is its value, and a text's first space is dropped."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁word": WORD}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


BYTES = byte_fallback()


def stream(tokenizer, ids, stops=(), before=()):
    streamed = StreamedText(tokenizer, stops, before)
    pieces = [streamed.add(token) for token in ids if not streamed.stopped]
    return [*pieces, streamed.rest()], streamed.stopped


@given(st.text("ab é😀", max_size=20), st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=1))
def test_pieces_add_up_to_the_text_before_a_stop(text, stops):
    pieces, stopped = stream(BYTES, text.encode(), stops, before=[WORD])

    assert "".join(pieces) == (text.partition(stops[0])[0] if stops else text)
    assert stopped == any(stop in text for stop in stops)


@pytest.mark.parametrize(
    ("ids", "before", "pieces"),
    [
        ([WORD, 0xC3, 0xA9], [], ["word", "", "é", ""]),
        ([WORD], [WORD], [" word", ""]),
        ([WORD, 0xF0, 0x9F], [], ["word", "", "", "\ufffd\ufffd"]),
        ([0xC3, 0xA9, 0xFF, WORD, WORD], [], ["", "é", "", "\ufffd\ufffd word", " word", ""]),
    ],
    ids=["a split character", "a first space", "half a character at the end", "a stray byte"],
)
def test_each_piece_comes_as_soon_as_it_is_whole(ids, before, pieces):
    assert stream(BYTES, ids, before=before) == (pieces, False)


def test_a_stop_is_found_in_a_last_token_that_ends_in_half_a_character():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b.Ã": 1}, []))
    tokenizer.decoder = decoders.ByteLevel()

    assert stream(tokenizer, [0, 1], ["."]) == (["a", "", "b"], True)
