"""Listing answers, two runs on the same rows, and ranking by task scores."""

import csv
import io
import json
import math

import pytest
from answered_runs import answered_run, answered_scoring, asked, orders, said, tickets

from tuneloft.data.records import RecordWriter
from tuneloft.errors import ConflictError, InputError, NotFoundError
from tuneloft.protocol.verdict import ANSWERS
from tuneloft.service import comparing, evaluations, sweeps
from tuneloft.service.answers import EVERY_ANSWER, AnswerFilter, open_answers, written_as
from tuneloft.service.pairs import pair_runs
from tuneloft.store.tables import Sweep


def rows_of(store, run, **filters):
    page = evaluations.answers_of(store, run.id, wanted=AnswerFilter(**filters))
    assert page.total == len(page.answers)
    return sorted(row.row for row in page.answers)


def test_json_answers_are_filtered_by_mark_field_and_text(store):
    run = answered_run(store, "orders", orders())

    assert [row.tuned.right for row in evaluations.answers_of(store, run.id).answers] == [False] * 6 + [
        True
    ] * 14
    assert rows_of(store, run, wrong=True) == [1, 2, 3, 4, 5, 6]
    assert rows_of(store, run, field="count") == [5, 6]
    assert rows_of(store, run, q="INK") == [1, 2, 3, 4]
    assert rows_of(store, run, q="send 2", wrong=True) == [2]
    assert rows_of(store, run, q="user") == rows_of(store, run, field="colour") == []
    page = evaluations.answers_of(store, run.id, 4, 50, AnswerFilter(wrong=True))
    assert (page.total, len(page.answers)) == (6, 2)


def test_every_cell_of_the_confusion_matrix_has_its_rows(store):
    rows = tickets(wrong={0, 3, 4})
    run = answered_run(store, "intents", [*rows[:-1], (rows[-1][0], "Let me see")])

    for cell in run.verdict.tuned.labels.confusion:
        found = rows_of(store, run, label=cell.expected, given=cell.given or "", no_label=cell.given is None)
        assert len(found) == cell.rows
    assert rows_of(store, run, label="card", given="refund") == [1, 4]
    assert rows_of(store, run, no_label=True) == [30]


def test_the_command_gives_the_total_and_the_answers(tuneloft, store):
    run = answered_run(store, "orders", orders(60))

    everything = json.loads(tuneloft("answers", "orders", "--json")[1])
    wrong = json.loads(tuneloft("answers", run.id, "--wrong", "--json")[1])

    assert (list(everything), everything["total"], len(everything["answers"])) == (
        ["total", "answers"],
        60,
        60,
    )
    assert wrong == {"total": 6, "answers": everything["answers"][:6]}
    assert "Row 5: wrong. It is wrong in `count`." in tuneloft("answers", "orders", "--field", "count")[1]
    assert len(tuneloft("answers", "orders", "--wrong", "--csv")[1].splitlines()) == 7
    assert tuneloft("answers", "nothing", "--json")[:2] == (2, "")


def test_the_command_says_that_free_text_is_not_marked(tuneloft, store):
    answered_run(
        store, "prose", [(asked(1, "Why?", "Because the sky scatters blue light the most."), "Air.")]
    )

    _, out, err = tuneloft("answers", "prose", "--wrong", "--json")

    assert json.loads(out)["total"] == 0 and "1 that are marked neither right nor wrong" in err


def test_downloads_keep_the_text_and_run_no_formula(store):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "\t+3", 'größe;=1\n"two"']
    run = answered_run(store, "hostile", [(asked(n, text, text), text) for n, text in enumerate(texts)])
    found = open_answers(store, run.id)

    table = "".join(written_as("csv", found, EVERY_ANSWER)).encode().decode("utf-8-sig")
    lines = [json.loads(line) for line in written_as("jsonl", found, EVERY_ANSWER)]

    rows = sorted(csv.DictReader(io.StringIO(table)), key=lambda row: row["row"])
    for column in ("prompt", "expected", "tuned"):
        assert [row[column] for row in rows] == [f"'{text}" for text in texts[:-1]] + texts[-1:]
    assert {line["tuned"]["text"] for line in lines} == set(texts)


def test_answers_from_before_rows_were_marked_are_marked_when_read(store):
    run = answered_run(store, "old", orders())
    with RecordWriter(store.folder(run).path / ANSWERS) as writer:
        for place, (question, text) in enumerate(reversed(orders())):
            base, tuned = ({"text": one, "stopped": True, "score": 88.7, "loss": 1} for one in ("Hm", text))
            row = {"row": question.row, "messages": question.messages, "reference": question.reference}
            writer.add(place, row | {"base": base, "tuned": tuned, "change": "better"})

    first, *_ = open_answers(store, run.id).wrong_first().rows

    assert [row.row for row in evaluations.answers_of(store, run.id).answers] == list(range(20, 0, -1))
    assert (first.tuned.right, first.tuned.score, first.change) == (False, 88.7, "better")
    assert rows_of(store, run, wrong=True) == [1, 2, 3, 4, 5, 6]
    assert pair_runs(store, run.id, answered_run(store, "new", orders()).id).verdict.base.json_match == 0.7


def test_programs_get_regressions_first_and_people_wrong_rows_first(tuneloft, store):
    long = "No idea why the sky scatters blue light the most."
    answered_run(store, "prose", [(asked(1, "Why?", long), "z"), (asked(2, "How?", "w " * 9), "")])

    listed = json.loads(tuneloft("answers", "prose", "--json")[1])["answers"]

    assert [(row["row"], row["change"]) for row in listed] == [(1, "worse"), (2, "same")]
    assert tuneloft("answers", "prose")[1].startswith("Row 2: wrong.")
    assert tuneloft("answers", "prose", "--csv")[1].splitlines()[1].startswith("2,")


def test_answers_that_are_gone_are_not_taken_for_none(store):
    run = answered_run(store, "gone", orders())
    (store.folder(run).path / ANSWERS).with_suffix(".jsonl").unlink()

    with pytest.raises(NotFoundError, match="Score the run again"):
        evaluations.answers_of(store, run.id)


def test_two_runs_are_matched_by_prompt_and_get_the_paired_interval(store):
    first = answered_run(store, "first", tickets(wrong=range(12), count=33))
    extra = (asked(1, "Something new", "card", "Be brief."), "card")
    second = answered_run(
        store, "second", [extra, *tickets(wrong={0, 20}, first_row=100, system="Be brief.")]
    )

    paired = pair_runs(store, "first", "second")

    accuracy = paired.verdict.comparisons[0]
    assert (accuracy.rows, accuracy.base, accuracy.tuned) == (30, 18 / 30, 28 / 30)
    # Agresti and Min: 11 gains and 1 loss, with half a row added to each of the four cells.
    reach = 1.96 * math.sqrt(13 - 10**2 / 32) / 32
    assert accuracy.interval == pytest.approx((10 / 32 - reach, 10 / 32 + reach))
    assert paired.verdict.coverage == (
        "Both answered the same 30 prompts. Left out: 3 that only first answered, and 1 that only second "
        "answered. Each had its own system prompt."
    )
    assert [row.row for row in paired.matching(AnswerFilter(change="worse"))] == [120]
    assert (paired.verdict.conclusion, pair_runs(store, second.id, first.id).verdict.conclusion) == (
        "better",
        "worse",
    )


def test_a_corrected_answer_counts_for_both_runs(store):
    rows = tickets(wrong={0})
    answered_run(store, "parent", rows)
    answered_run(store, "clone", [(asked(1, "Ticket 0", "refund"), "card"), *rows[1:]])

    for sides, shares in ((("parent", "clone"), (1, 29 / 30)), (("clone", "parent"), (29 / 30, 1))):
        paired = pair_runs(store, *sides)
        assert (paired.verdict.base.accuracy, paired.verdict.tuned.accuracy) == shares
        assert "differs on 1 of them" in paired.verdict.coverage and paired.run.name == "clone"


def test_rows_that_share_a_prompt_are_told_apart(store):
    by_system = [(asked(n, "Sum it up", str(n), system=f"Text {n}"), str(n)) for n in range(4)]
    twins = [(asked(10 + n, "Pick one", text), text) for n, text in enumerate(("a", "b"))]
    answered_run(store, "one", [*by_system[:3], *twins])
    answered_run(store, "other", [*by_system[1:], *reversed(twins)])

    paired = pair_runs(store, "one", "other")

    assert sorted((row.row, row.base.text, row.tuned.text) for row in paired.rows) == [
        (1, "1", "1"),
        (2, "2", "2"),
        (10, "a", "a"),
        (11, "b", "b"),
    ]


def test_only_graders_that_both_runs_have_are_compared(store):
    def graded(**scores):
        return [(question, said(text, graders=scores)) for question, text in tickets()]

    answered_run(store, "one", graded(valid_json=0.0, length=1.0), graders=["valid_json", "length"])
    answered_run(store, "other", graded(valid_json=1.0), graders=["valid_json"])

    verdict = pair_runs(store, "one", "other").verdict

    assert (verdict.base.graders, verdict.tuned.graders) == ({"valid_json": 0}, {"valid_json": 1})
    assert "`length`" in verdict.warnings[0]


def test_runs_with_no_prompt_in_common_are_compared_once_both_are_scored(store, tuneloft):
    one, other = answered_run(store, "one", tickets()), answered_run(store, "other", orders(), "b" * 12)
    with pytest.raises(ConflictError, match="no prompt in common"):
        pair_runs(store, "one", "other")
    with pytest.raises(InputError, match="two different runs"):
        pair_runs(store, "one", one.id)

    answered_scoring(store, one, tickets(wrong=range(15)))
    answered_scoring(store, other, tickets())

    compared = json.loads(tuneloft("compare", "other", "one", "--json")[1])
    assert "30 prompts of test.csv" in compared["paired"]["coverage"]
    assert (compared["paired"]["base_name"], compared["paired"]["conclusion"]) == ("one", "better")
    assert compared["scores"][1]["lines"][0]["values"] == {one.id: 0.5, other.id: 1}
    assert "Accuracy, on test.csv" in tuneloft("compare", "one", "other")[1]


def test_two_prompt_templates_are_compared_on_the_rows_of_one_dataset(store):
    reworded = [
        (asked(one.row, f"Classify row {one.row}", one.reference), text) for one, text in tickets({4})
    ]
    answered_run(store, "plain", tickets(count=20))
    answered_run(store, "reworded", reworded)

    verdict = pair_runs(store, "plain", "reworded").verdict

    assert (verdict.answered, verdict.base.accuracy, verdict.tuned.accuracy) == (20, 1, 0.95)
    assert "the same rows of one dataset" in verdict.coverage


def test_a_clone_is_not_a_setting_that_differs(store):
    parent = answered_run(store, "parent", orders())
    answered_run(store, "clone", orders(), cloned_from=parent.id)

    comparison = comparing.compare(store, ["parent", "clone"])

    assert (comparison.differences, comparison.caveat) == ({}, None)
    shown = {line.key: line.shown[parent.id] for line in comparison.scores[0].lines}
    assert (shown["json_match"], shown["fields.item"], shown["fields.count"]) == ("70.0%", "75.0%", "90.0%")


def test_a_sweep_ranks_by_a_task_score_or_a_scoring(store, tuneloft):
    with store.write() as session:
        session.add(sweep := Sweep(name="ranks", grid={"lora_rank": [2, 4, 8]}))
    runs = [
        answered_run(store, f"r{rank}", tickets(range(wrong), count), sweep_id=sweep.id, lora_rank=rank)
        for rank, wrong, count in ((2, 9, 30), (4, 1, 30), (8, 4, 27))
    ]
    answered_scoring(store, runs[0], tickets(wrong={1}))
    answered_scoring(store, runs[1], tickets(wrong={1, 2}))

    def ranked(by):
        return [(place.rank, place.run.name) for place in sweeps.ranking(store, sweep.id, by).places]

    assert ranked("accuracy") == [(1, "r4"), (2, "r8"), (3, "r2")]
    assert "from 27 to 30 answers" in sweeps.ranking(store, sweep.id, "accuracy").caveat
    assert (
        ranked("test.csv:accuracy") == ranked("ffffffffffff:accuracy") == [(1, "r2"), (2, "r4"), (None, "r8")]
    )
    assert json.loads(tuneloft("sweep", sweep.id, "--by", "macro_f1", "--json")[1])["runs"][0]["name"] == "r4"
    with pytest.raises(InputError, match="Choose from accuracy, "):
        ranked("beauty")
