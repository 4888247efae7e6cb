"""Each measure against scikit-learn or a worked example, and the headline that follows from it."""

import json
import random

import pytest
from sklearn import metrics

from tuneloft.grading.calls import calls_as_text
from tuneloft.grading.graders import GradedPrompt
from tuneloft.grading.marking import Expected, compare_markings, mark_answers
from tuneloft.grading.pairing import pair_answers, write_rows
from tuneloft.protocol.verdict import Answer, AnsweredRow, Call, Verdict, answered_rows

LABELS = ["card_arrival", "lost_card", "refund", "top_up", "rare"]


def answers(texts):
    return [Answer(text=text, stopped=True, score=0, loss=None) for text in texts]


def paired(references, base, tuned, **options):
    questions = [
        GradedPrompt(row, [{"role": "user", "content": "?"}], text) for row, text in enumerate(references)
    ]
    return pair_answers(questions, answers(base), answers(tuned), **options)


@pytest.mark.parametrize("seed", range(5))
def test_labels_agree_with_scikit_learn(seed):
    chance = random.Random(seed)
    expected = chance.choices(LABELS, [9, 5, 3, 2, 0.3], k=80)
    given = [
        due if chance.random() < 0.6 else chance.choice([*LABELS, "only_trained", "?"]) for due in expected
    ]
    typed = [chance.choice([text, f" {text.upper()}.", f"<think>Hm.</think>{text}"]) for text in given]

    scores = mark_answers(expected, typed, trained=[*LABELS, "only_trained"] * 2).scores

    names = sorted({*expected, *given} - {"?"})
    options = {"labels": names, "zero_division": 0}
    assert scores.accuracy == scores.exact_match == pytest.approx(metrics.accuracy_score(expected, given))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(expected, given, average="macro", **options))
    assert scores.no_label == given.count("?") / 80
    assert [one.label for one in scores.labels.labels] == names
    figures = metrics.precision_recall_fscore_support(expected, given, **options)
    for name, wanted in zip(("precision", "recall", "f1", "expected"), figures, strict=True):
        assert [getattr(one, name) for one in scores.labels.labels] == pytest.approx(wanted)
    cells = {(cell.expected, cell.given or "?"): cell.rows for cell in scores.labels.confusion}
    matrix = [[cells.get((due, got), 0) for got in [*names, "?"]] for due in [*names, "?"]]
    assert matrix == metrics.confusion_matrix(expected, given, labels=[*names, "?"]).tolist()


@pytest.mark.parametrize(
    ("references", "trained", "labels"),
    [
        (["yes", "no", "Yes.", "yes", "no"], [], ["no", "yes"]),
        (["Paris", "Rome", "Oslo"], [], []),
        (["Paris", "Rome"], ["Paris", "Rome", "Oslo"] * 3, ["Oslo", "Paris", "Rome"]),
        (["1", "5"] * 4, [], ["1", "5"]),
        ([str(n % 19) for n in range(60)], [], []),
        (["OK"] * 9, [], []),
    ],
)
def test_labels_are_short_answers_that_come_back(references, trained, labels):
    assert mark_answers(references, references, trained=trained).labels == labels


ORDER = '{"intent": "refund", "amount": 12.5, "urgent": true, "items": [1, 2]}'


@pytest.mark.parametrize(
    ("answer", "is_valid", "wrong_fields"),
    [
        ('{"items":[1.0,2],"urgent":true,"amount":1.25e1,\n"intent":"r\\u0065fund"}', True, []),
        (f"<think>A refund.</think>\n{ORDER}", True, []),
        (ORDER.replace("true", "1"), True, ["urgent"]),
        (ORDER.replace("12.5", '"12.5"'), True, ["amount"]),
        (ORDER.replace("[1, 2]", "[2, 1]").replace("refund", "Refund"), True, ["intent", "items"]),
        (ORDER.replace('"intent"', '"kind"'), True, ["intent", "kind"]),
        (f"[{ORDER}]", True, None),
        (ORDER[:-1], False, None),
        (f"Here it is: {ORDER}", False, None),
        (f"```json\n{ORDER}\n```", False, None),
        (ORDER.replace("12.5", "NaN"), False, None),
        ('{"amount": 1e99999999999999999999}', False, None),
        ("[" * 500 + "]" * 500, False, None),
        ("", False, None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_json_is_compared_as_values(answer, is_valid, wrong_fields):
    marking = mark_answers([ORDER], [answer])

    assert marking.measure == "json_match"
    assert (marking.scores.valid_json, marking.scores.json_match) == (is_valid, wrong_fields == [])
    assert marking.answers[0].right is (wrong_fields == [])
    assert marking.answers[0].wrong_fields == (
        list(json.loads(ORDER)) if wrong_fields is None else wrong_fields
    )


def test_a_code_block_is_allowed_where_the_reference_has_one():
    assert mark_answers([f"```json\n{ORDER}\n```"] * 2, [ORDER, f"```\n{ORDER}```"]).scores.json_match == 1


def test_the_headline_says_how_good_it_is_and_wrong_rows_come_first(tmp_path):
    right = '{"city": "Hull", "intent": "book"}'
    tuned = [right] * 6 + [right.replace("book", "cancel")] * 7 + [right.replace("Hull", "York")] * 2 + ["{"]

    pairing = paired(['{"intent": "book", "city": "Hull"}'] * 16, ["Sure!"] * 16, tuned)
    verdict = pairing.verdict("")
    write_rows(tmp_path, pairing.rows)

    assert verdict.sentence == (
        "38% of answers are wholly right, up from 0%; `intent` is wrong most often. "
        "Better: JSON matches rose from 0.0% to 37.5% on 16 rows."
    )
    assert "wholly right, against 0%;" in pairing.verdict("", base_name="Other").summary
    assert verdict.grounds == "JSON matches rose from 0.0% to 37.5% on 16 rows."
    assert (verdict.tuned.valid_json, verdict.tuned.fields) == (15 / 16, {"intent": 8 / 16, "city": 13 / 16})
    assert (verdict.right, verdict.wrong, verdict.base.fields) == (6, 10, {"intent": 0, "city": 0})
    assert [row.tuned.right for row in answered_rows(tmp_path)] == [False] * 10 + [True] * 6


@pytest.mark.parametrize(
    ("references", "base", "tuned", "summary"),
    [
        (
            "aabb",
            "aabb",
            "aaaa",
            "50% of answers are right, down from 100%; `b` is taken for `a` most often.",
        ),
        (
            "aabb",
            "a???",
            "a???",
            "25% of answers are right, as before; the commonest mistake is an answer that",
        ),
        ("ab" * 150, "?" * 300, "ab" * 149 + "aa", "99.7% of answers are right, up from 0%;"),
    ],
    ids=["a confusion", "no label", "nearly all"],
)
def test_the_headline_for_labels(references, base, tuned, summary):
    assert paired(references, base, tuned).summary.startswith(summary)


def test_a_key_that_is_half_a_character_does_not_lose_the_answers(tmp_path):
    pairing = paired(['{"\\udc00": 1}'], ["{}"], ['{"\\ud800x": 1}'])
    write_rows(tmp_path, pairing.rows)

    assert len(answered_rows(tmp_path)[0].tuned.wrong_fields) == 2
    assert Verdict.model_validate_json(pairing.verdict("").model_dump_json()).wrong == 1


def test_a_key_cannot_break_out_of_the_headline():
    reference = json.dumps({"a`\n# [b](c)" + "d" * 500: 1})

    summary = paired([reference], ["{}"], ["{}"]).summary

    assert (summary.count("`"), "\n" in summary, len(summary) < 150) == (2, False, True)


def test_free_text_is_not_called_right_or_wrong_by_its_likeness():
    reference = "The capital of France is Paris, which lies on the Seine."

    pairing = paired([reference] * 3, ["No."] * 3, [reference, reference.replace("Paris", "Lyon"), ""])

    assert [row.tuned.right for row in pairing.rows] == [False, None, True]
    assert (pairing.measure, pairing.summary) == ("chrf", "")


def test_sentences_without_spaces_are_free_text_unless_they_are_labels():
    sentences = [f"我们明天上午{hour}点在火车站的北门见面。" for hour in "七八九十"]

    prose = mark_answers(sentences, [text.replace("见面", "碰头") for text in sentences])

    assert (prose.measure, {answer.right for answer in prose.answers}) == ("chrf", {None})
    assert mark_answers(sentences, sentences, trained=sentences).scores.accuracy == 1
    assert mark_answers(["北京", "东京"], ["北京", "京都"]).scores.exact_match == 0.5


def test_every_wrong_json_answer_says_why():
    marking = mark_answers(["[1, 2]"] * 4, ["```json\n[1, 2]\n```", "[1, 2", "[1]", "[1.0, 3]"])

    assert [answer.problem for answer in marking.answers] == [
        "It is in a code block, so it does not parse.",
        "It is not valid JSON.",
        "It has 1 item, not 2.",
        "Item 2 is the first that differs.",
    ]


def test_calls_are_scored_wherever_one_is_due_or_made():
    weather, time = (
        Call(name="weather", arguments={"city": "Hull", "days": 2}),
        Call(name="time", arguments={}),
    )
    turns = [
        ([weather], '<tool_call>{"arguments": {"days": 2.0, "city": "Hull"}, "name": "weather"}</tool_call>'),
        ([weather, time], calls_as_text([time, weather])),
        ([weather], calls_as_text([weather]).replace("Hull", "York")),
        ([weather], calls_as_text([time])),
        ([weather], calls_as_text([weather, weather])),
        ([weather], calls_as_text([weather])[:-20]),
        ([weather], "It is sunny."),
        ([], calls_as_text([time])),
        ([], "Hello there."),
    ]

    marking = mark_answers(
        [Expected(calls_as_text(due) or "Hi.", due) for due, _ in turns], [t for _, t in turns]
    )

    assert (marking.scores.call_match, marking.scores.call_name) == (2 / 8, 3 / 8)
    assert [answer.right for answer in marking.answers] == [True, True, *[False] * 6, None]
    assert [answer.problem for answer in marking.answers[2:8]] == [
        "Its arguments are wrong in `city`.",
        "It calls `time`, not `weather`.",
        "It calls `weather` and `weather`, not `weather`.",
        "Its call cannot be read.",
        "A call is due, and it makes none.",
        "It calls a tool, and no call is due.",
    ]


def test_a_model_is_not_credited_for_the_other_ones_needless_calls():
    due = [Call(name="time", arguments={})]
    references = [Expected(calls_as_text(due), due), Expected("Hi.", [])] * 20
    always, never = (mark_answers(references, [text] * 40) for text in (calls_as_text(due), "Hi."))

    comparison = compare_markings(always, never)[0]

    assert (comparison.name, comparison.base, comparison.tuned) == ("call_match", 0.5, 0)
    assert comparison.interval[0] < -0.5 < comparison.interval[1] < 0


def test_a_verdict_from_before_rows_were_marked_still_opens():
    old = {"text": "a", "stopped": True, "score": 1, "loss": 0.5}
    row = AnsweredRow(row=2, messages=[], reference="a", base=old, tuned=old, change="same")
    loss = {"name": "loss", "rows": 9, "base": 2, "tuned": 1, "interval": None, "change": "same"}
    verdict = Verdict(
        **{"base": {"loss": 2}, "tuned": {"loss": 1}, "comparisons": [loss], "measure": "loss", "rows": 9},
        **{"conclusion": "better", "sentence": "Better: it fell.", "answered": 0, "coverage": ""},
        **{"warnings": [], "seconds": 1},
    )

    assert (row.tuned.right, verdict.summary, verdict.grounds) == (None, "", "It fell.")
    assert (verdict.comparisons[0].title, verdict.tuned.figures()) == ("Loss", {"loss": 1})
