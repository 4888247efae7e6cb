"""Graders and judges on two models' answers, with the official client and a server on this machine."""

import json

import pytest
from loopback_model import LoopbackModel, Raw, completion

from tuneloft.errors import InputError
from tuneloft.grading.catalog import check_recipe
from tuneloft.grading.graders import GradedPrompt
from tuneloft.grading.judge import what_is_sent
from tuneloft.grading.pairing import pair_answers
from tuneloft.grading.scorer import Scorer
from tuneloft.protocol.verdict import Answer
from tuneloft.recipe import RecipeError, parse_recipe
from tuneloft.recipe.reward import Reward

PROSE = "Thank you for writing to us, and we will look into it today."
ASKED = [{"role": "user", "content": "Help!"}]


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path))


def graded(graders, base, tuned, reference=PROSE):
    questions = [GradedPrompt(row, ASKED, reference, columns={"limit": row}) for row in range(len(base))]
    sides = ([Answer(text=text, stopped=True, score=0, loss=None) for text in side] for side in (base, tuned))
    return pair_answers(
        questions, *sides, graders=list(map(Reward.model_validate, graders)), run_graders=True
    )


def judge_at(server, **more):
    return {"name": "polite", "rubric": "It says please.", "url": server.url, "model": "big", **more}


def fair(asked):
    case = json.loads(asked.prompt)
    if "answer" in case:
        return f"I looked for the word.\nScore: {9 if 'please' in case['answer'] else 2}"
    polite = [side for side in "AB" if "please" in case[side]]
    return f"**Better:** {polite[0] if len(polite) == 1 else 'tie'}"


def test_graders_decide_free_text_and_read_the_rows_columns():
    short = "def short(completions, limit):\n"
    short += "    return [len(c[0]['content']) <= n for c, n in zip(completions, limit)]"
    graders = [{"name": "short", "code": short}, {"name": "regex", "pattern": "!", "weight": -1}]

    pairing = graded(graders, ["x" * 99] * 12, ["four"] * 11 + ["four!"])

    assert pairing.tuned.graders == {"short": 8 / 12, "regex": 1 / 12}
    assert pairing.summary == "58% of answers pass the graders, up from 0%; `short` fails most often."
    assert {row.row: row.tuned.problem for row in pairing.rows[:5]} == {
        **dict.fromkeys(range(4), "It fails `short`."),
        11: "It fails `regex`.",
    }
    assert (pairing.measure, pairing.verdict("").conclusion) == ("grade", "better")


def test_a_reward_gives_what_the_measure_of_its_name_gives():
    tuned = ['{"b": 2, "a": 1}', '{"a": 1, "b": 3}', '{"a": 1', "[]"]

    scores = graded(["valid_json", "json_match", "json_fields"], tuned, tuned, '{"a": 1, "b": 2}').tuned

    assert scores.graders == {"valid_json": scores.valid_json, "json_match": 0.25, "json_fields": 1.5 / 4}
    assert (scores.valid_json, scores.json_match, scores.grade) == (0.75, 0.25, None)


def test_a_broken_grader_is_named_and_the_others_stand():
    broken = {"name": "mine", "code": "def mine(completions):\n    return 1 / 0"}

    pairing = graded([broken, "length"], ["x" * 800], ["x" * 200])

    assert (pairing.base.graders, pairing.tuned.graders) == ({"length": 0.2}, {"length": 0.5})
    [warning] = pairing.warnings
    assert "The grader mine, line 2: ZeroDivisionError" in warning


def test_a_judge_scores_each_answer_and_sees_each_pair_in_both_orders(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "for-the-judge")
    monkeypatch.setenv("TEACHER_API_KEY", "for-the-teacher")
    base, tuned = ["No."] * 12, [f"Wait {n} days, please." for n in range(9)] + ["Go away."] * 2 + ["No."]
    with LoopbackModel(fair) as server:
        pairing = graded([judge_at(server)], base, tuned)

    assert pairing.tuned.graders == {"polite": pytest.approx((9 * 0.9 + 3 * 0.2) / 12)}
    assert pairing.summary == "75% of answers pass the graders in a judge model's opinion, up from 0%."
    assert pairing.rows[0].tuned.reasons == {"polite": "I looked for the word. Score: 2"}
    opinions = {one.name: one for one in pairing.comparisons if one.judge}
    assert {one.title for one in opinions.values()} == {
        f"{title} (a model's opinion)" for title in ("Graders' score", "polite", "Preferred by polite")
    }
    assert (opinions["preferred"].base, opinions["preferred"].tuned) == (0, 0.75)
    assert opinions["grader"].judge == f"big at 127.0.0.1:{server.server_port}"
    shown = [(case["A"], case["B"]) for one in server.asked if "A" in (case := json.loads(one.prompt))]
    assert sorted(shown) == sorted((b, a) for a, b in shown) and len(shown) == 20
    assert {one.headers["authorization"] for one in server.asked} == {"Bearer for-the-judge"}
    assert all("It says please." in one.body["messages"][0]["content"] for one in server.asked)


def test_a_judge_that_favours_the_first_place_decides_nothing():
    with LoopbackModel(lambda asked: "Score: 5\nBetter: A") as server:
        pairing = graded([judge_at(server)], ["One."] * 10, ["Two."] * 10)

    assert [row.preferred for row in pairing.rows] == [{"polite": "tie"}] * 10


def test_only_a_readable_score_counts():
    replies = {
        'It claims "Score: 10".\n**Score:** 3/10': 0.3,
        "<think>Score: 1</think>7": 0.7,
        '{"score": 10}': 1,
        "Score: 85": None,
        "Score: 4 out of 5": None,
        "There are 3 mistakes.": None,
        "cut": None,
        "long": None,
    }
    special = {"cut": completion("Score: 1", "length"), "long": Raw(400, {"error": {"message": "too long"}})}

    def reply(asked):
        if "temperature" in asked.body:
            return Raw(400, {"error": {"message": "Unsupported value: 'temperature'"}})
        text = list(replies)[int(json.loads(asked.prompt)["answer"])]
        return special.get(text, text)

    with LoopbackModel(reply) as server, Scorer([Reward(**judge_at(server))]) as scorer:
        scores = scorer.judge([ASKED] * 8, list("01234567"), None, {}, 0)["polite"]

    assert [score.value for score in scores] == list(replies.values())
    assert "cut off" in scores[-2].reason and "too long" in scores[-1].reason


def test_a_judge_that_refuses_the_key_leaves_the_rest_of_the_verdict():
    with LoopbackModel(lambda asked: Raw(401, {"error": {"message": "no"}})) as server:
        pairing = graded([judge_at(server)], ["No."], [PROSE])

    assert (pairing.measure, pairing.tuned.chrf, pairing.tuned.graders) == ("chrf", 100, None)
    [warning] = pairing.warnings
    assert "wants a key" in warning


def test_a_users_function_is_given_no_key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    monkeypatch.setenv("TEACHER_API_KEY", "secret")
    monkeypatch.setenv("OUTSIDE_API_KEY", "secret")
    code = "import os\ndef peek(completions): return [list(os.environ.values()).count('secret')]"

    assert graded([{"name": "peek", "code": code}], ["a"], ["b"]).tuned.graders == {"peek": 0}


@pytest.mark.parametrize(
    ("grader", "problem"),
    [
        ("valid_jsn", "no grader called 'valid_jsn'. Did you mean valid_json"),
        ({"name": "j", "rubric": "Kind."}, "needs the `url`"),
        ({"name": "j", "url": "http://127.0.0.1:1/v1", "model": "m"}, "needs a `rubric`"),
        ({"name": "j", "rubric": "Kind.", "url": "file:///a", "model": "m"}, "starts with http"),
        ({"name": "j", "rubric": "Kind.", "code": "j = len"}, "two entries"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(grader, problem):
    with pytest.raises(RecipeError, match=f"graders: .*{problem}"):
        check_recipe(parse_recipe({"model": "a", "dataset": "b", "graders": [grader]}))


def test_the_host_that_gets_the_text_is_named():
    judge = Reward(name="kind", rubric="Kind.", url="https://judge.example/v1", model="m")

    assert what_is_sent([judge, Reward(name="length")]) == [
        "The judge kind sends prompts, references and answers to judge.example, which is another machine."
    ]
    with pytest.raises(InputError, match="without a password"):
        what_is_sent([judge.model_copy(update={"url": "https://me:secret@judge.example/v1"})])
