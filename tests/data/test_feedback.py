"""Rows with thumbs: how they are read for KTO, offered to it, and weighed."""

import pytest
from data_helpers import assistant, exchange, table_of, user

from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import preview
from tuneloft.data.tokens.origins import Origins
from tuneloft.errors import InputError
from tuneloft.recipe import Recipe
from tuneloft.tasks import TASKS
from tuneloft.tasks.kto import side_weights

QA = {"question": "Q", "answer": "A"}


def labels(document):
    return [example["label"] for example in document["examples"]]


@pytest.mark.parametrize(
    ("column", "up", "down"),
    [
        ("label", True, False),
        ("Label", " TRUE ", "False"),
        ("kto_tag", 1, 0),
        ("Thumbs", "Thumbs-Up", "thumbs down"),
        ("feedback", "👍🏽", "👎\ufe0f"),
        ("feedback", "positive", "negative"),
        ("rating", "+1", "-1"),
        ("helpful", "yes", "no"),
    ],
)
def test_both_thumbs_become_examples(read, column, up, down):
    document = read(QA | {column: up}, QA | {column: down}, task="kto")

    assert document["examples"] == [exchange("Q", "A") | {"label": label} for label in (True, False)]
    assert document["notes"] == ["The data has 1 thumbs up and 1 thumbs down."]


def test_a_thumb_judges_the_last_answer_alone_whatever_is_to_be_trained(prepare):
    turns = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
    rows = [{"messages": turns, "label": False}, exchange("Q", "A") | {"label": True}]
    prepared = prepare(rows, task="kto", train_on="everything")

    assert prepared.trained_texts() == ["A2<|im_end|>", "A<|im_end|>"]
    assert Origins(prepared.folder / "train").table["good"].tolist() == [False, True]


def test_templates_and_turns_in_columns_are_read(read):
    trl = {"prompt": [user("Q")], "completion": [assistant("A")], "label": False}

    assert read(trl, task="kto")["examples"] == [exchange("Q", "A") | {"label": False}]
    assert labels(read({"q": "Q", "a": "A", "label": 0}, task="kto", prompt="{q}", answer="{a}")) == [False]


def test_a_row_with_no_clear_thumb_or_no_weight_is_skipped_and_is_no_thumbs_down(read):
    odd = [{"label": None}, {"label": "meh"}, {"label": True, "weight": 0}]
    document = read(*[QA | {"label": True}] * 8, *(QA | cells for cells in odd), task="kto")

    assert labels(document) == [True] * 8
    assert [skip["reason"].partition(",")[0] for skip in document["skipped"]] == [
        "It has no thumb",
        '"meh" is neither a thumbs-up nor a thumbs-down',
        "Its answer is marked as bad",
    ]


def test_a_column_of_classes_is_passed_over_for_the_one_with_thumbs(read):
    assert labels(read(QA | {"label": "billing", "feedback": "down"}, task="kto")) == [False]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([QA], "needs a column called `label`"),
        ([QA | {"rating": stars} for stars in (1, 1, 1, 1, 1, 5)], '"rating" holds "5"'),
        ([{"prompt": "Q", "chosen": "A", "rejected": "B"}], "`task: dpo`"),
    ],
)
def test_a_table_without_thumbs_is_refused(read, rows, words):
    with pytest.raises(InputError, match=words):
        read(*rows, task="kto")


@pytest.mark.parametrize(
    ("up", "down", "words"),
    [(3, 0, "nothing to steer away from"), (0, 3, "only what not to say"), (6, 2, "unbalanced, with 6")],
)
def test_lopsided_data_is_said(read, up, down, words):
    (note,) = read(*[QA | {"label": True}] * up, *[QA | {"label": False}] * down, task="kto")["notes"]

    assert words in note


@pytest.mark.parametrize(
    ("good", "bad", "settings", "weights"),
    [
        (100, 80, {}, (1, 1)),
        (100, 25, {}, (1, 4)),
        (2, 100, {}, (10, 1)),
        (100, 0, {}, (1, 1)),
        (100, 25, {"desirable_weight": 0.5}, (0.5, 1)),
    ],
)
def test_the_rarer_thumb_is_weighed_up_unless_a_weight_is_given(good, bad, settings, weights):
    assert side_weights(Recipe(model="m", dataset="d", **settings), good, bad) == weights


@pytest.mark.parametrize("setting", [{"beta": 0}, {"batch_size": 1}])
def test_settings_that_would_teach_nothing_are_refused(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        TASKS["kto"].check(Recipe(model="m", dataset="d", **setting))


def test_kto_is_offered_where_thumbs_down_are_skipped(prepare, read, tmp_path):
    rows = [QA | {"label": True}, QA | {"label": False}]
    (finding,) = prepare(rows).audit.findings

    assert (finding.rows, finding.fix) == ([2], {"task": "kto"})
    assert preview(table_of(tmp_path, rows), Mapping()).skips_thumbs_down
    assert not preview(table_of(tmp_path, [QA, QA | {"weight": 0}]), Mapping()).skips_thumbs_down
    with pytest.raises(InputError, match="`task: kto`"):
        read(rows[1])
