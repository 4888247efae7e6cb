import re
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneloft.server.pages.differences import marked


def marks(expected, answer):
    return tuple(
        [unescape(one) for one in re.findall("<mark>(.*?)</mark>", side)] for side in marked(expected, answer)
    )


@pytest.mark.parametrize(
    ("expected", "answer", "found"),
    [
        ("card_arrival", "card_linking", (["card_arrival"], ["card_linking"])),
        ("It is a red car", "It is a big blue car", (["red"], ["big blue"])),
        ('{"a": 1, "b": "red car"}', '{"b":"red bus","a":1.0}', (["car"], ["bus"])),
        ('{"a": 1, "b": 2}', 'Sure: {"a": true, "c": [3]}', (["1", '"b": 2'], ["true", '"c": [3]'])),
        ('{"a": {"x": 1, "y": 2}}', '{"a": {"y": 3, "x": 1}}', (["2"], ["3"])),
        ('{"a": 1}', '{"a": 1', (["}"], [])),
        ("我要退款", "我要付款", (["退"], ["付"])),
        ("so " * 5000 + "yes" + " so" * 5000, "so " * 5000 + "no" + " so" * 5000, (["yes"], ["no"])),
    ],
    ids=range(8),
)
def test_only_what_differs_is_marked(expected, answer, found):
    assert marks(expected, answer) == found


@given(*[st.text('{}[]":,<>& a1\n', max_size=30) | st.text(max_size=30)] * 2)
def test_the_text_stays_as_it_was_and_stays_text(expected, answer):
    for html, text in zip(marked(expected, answer), (expected, answer), strict=True):
        bare = re.sub("</?mark>", "", html)
        assert "<" not in bare and unescape(bare) == text
