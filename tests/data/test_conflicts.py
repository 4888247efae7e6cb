"""Rows that ask the same and teach different things."""

from data_helpers import assistant, call, exchange, system, user

from tuneloft.data import conflicts
from tuneloft.tasks import TASKS


def found(prepared):
    count, listed = conflicts.find_conflicts(prepared.folder, TASKS[prepared.audit.task])
    return count, [(one.prompt, [(a.text, a.good, a.rows) for a in one.answers]) for one in listed]


def test_equal_prompts_with_different_answers_are_found_on_either_side_of_the_split(prepare):
    rows = [exchange("Lost card", "pin"), exchange("New PIN", "pin"), exchange("New PIN", " pin\n")]
    rows += [exchange("lost  CARD", "lost"), exchange("Lost card", "lost")]
    # Another system prompt asks something else.
    rows += [{"messages": [system("In French."), user("New PIN"), assistant("code")]}]
    rows += [exchange("Fee?", "No"), exchange("Fee?", "no")]
    prepared = prepare(rows, holdout=0.5)

    assert len(prepared.held_out) >= 2
    assert found(prepared) == (
        2,
        [
            ("Lost card", [("lost", None, [4, 5]), ("pin", None, [1])]),
            ("Fee?", [("No", None, [7]), ("no", None, [8])]),
        ],
    )


def test_calls_differ_by_their_arguments_and_not_by_their_ids(prepare):
    calls = [call("f", n=1) | {"id": "a"}, call("f", n=1) | {"id": "b"}, call("f", n=2)]
    rows = [{"messages": [user("Q"), assistant("", tool_calls=[one])]} for one in calls]
    _, [(_, answers)] = found(prepare(rows, chat_template="qwen2.5"))

    assert [rows for _, _, rows in answers] == [[1, 2], [3]]


def test_thumbs_conflict_only_on_the_same_answer(prepare):
    marks = [("A", True), ("B", False), ("C", True), ("A", False)]
    rows = [exchange("Q", answer) | {"label": label} for answer, label in marks]

    assert found(prepare(rows, task="kto")) == (1, [("Q", [("A", True, [1]), ("A", False, [4])])])


def test_pairs_conflict_only_when_ranked_both_ways(prepare):
    rows = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in ("AB", "BC", "BA")]

    assert found(prepare(rows)) == (1, [("Q", [("A", None, [1]), ("B", None, [3])])])


def test_an_evaluation_file_s_rows_and_plain_text_have_none(prepare):
    assert found(prepare([exchange("Q", "A")], evaluation=[exchange("Q", "B")])) == (0, [])
    assert found(prepare([{"text": "One"}, {"text": "Two"}])) == (0, [])


def test_long_lists_are_cut_and_still_counted(prepare, monkeypatch):
    monkeypatch.setattr(conflicts, "MOST_CONFLICTS", 1)
    rows = [exchange("P", "A"), exchange("P", "B")] + [exchange("Q", "A")] * 12
    prepared = prepare(rows + [exchange("Q", f"B{n}") for n in range(12)])
    count, [one] = conflicts.find_conflicts(prepared.folder, TASKS["sft"])

    assert (count, one.prompt, one.count, len(one.answers)) == (2, "Q", 13, 10)
    assert (one.answers[0].count, one.answers[0].rows) == (12, list(range(3, 13)))
