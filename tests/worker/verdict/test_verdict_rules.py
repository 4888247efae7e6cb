"""Scores, intervals and the sentence."""

import numpy as np
import pytest

from tuneloft.grading.conclusion import conclude
from tuneloft.grading.intervals import compare
from tuneloft.grading.measures import choose_measure, chrf, exact_match, final_number
from tuneloft.recipe import RecipeError, parse_recipe
from tuneloft.worker.verdict.report import warnings_about


@pytest.mark.parametrize(
    ("references", "measure"),
    [
        (["card_arrival", "top_up_2"], "exact_match"),
        (["2024-01-05", "2023-11-30"], "exact_match"),
        (["42", "-3.5", "$1,200"], "final_number"),
        (["She has 3 + 4 = 7 pens.\n#### 7", "So it is $\\boxed{\\frac{1}{2}}$."], "final_number"),
        (["<think>One and one.</think>The answer is 2.", "12 * 3 = 36"], "final_number"),
        (["SELECT name FROM people WHERE age = 5", "SELECT name FROM people ORDER BY age LIMIT 5"], "chrf"),
        (["The capital of France is Paris, which lies on the Seine."], "chrf"),
    ],
)
def test_the_measure_suits_the_references(references, measure):
    assert choose_measure(references) == measure


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        ("She pays $1,200.00.", "3 * 400 = 1200\n#### 1200", 1),
        ("The answer is 7, since 3 and 4 make it.", "#### 7", 1),
        ("The answer is 3 + 4 = 7.", "#### 7", 1),
        ("It is .5", "\\boxed{\\frac{1}{2}}", 1),
        ("10-3", "3", 1),
        ("It falls to -7", "#### 7", 0),
        ("7 pens, then 8", "#### 7", 0),
        ("I cannot say.", "#### 7", 0),
        ("9" * 10_000, "#### 7", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_numbers_are_compared_as_numbers(answer, reference, score):
    assert final_number(answer, reference) == score


def test_text_is_scored_without_its_reasoning():
    assert exact_match("<think>Hm.</think>\n Card  Arrival.", "card arrival") == 1
    assert exact_match("card arrival, I think", "card arrival") == 0
    assert chrf("<think>Hm.</think>The cat sat.", "The cat sat.") == 100
    assert 0 == chrf("", "The cat sat.") < chrf("A cat sits.", "The cat sat.") < 100


@pytest.mark.parametrize(("name", "rows"), [("loss", 10), ("exact_match", 30)])
def test_equal_models_are_seldom_told_apart(monkeypatch, name, rows):
    monkeypatch.setattr("tuneloft.grading.intervals.RESAMPLES", 200)
    chance = np.random.default_rng(1)
    draws = (
        chance.normal(3, 0.5, (300, 2, rows)) if name == "loss" else chance.integers(2, size=(300, 2, rows))
    )

    assert 0.01 < np.mean([compare(name, base, tuned).change != "same" for base, tuned in draws]) < 0.09


def losses(by, rows=40):
    base = np.linspace(2, 4, rows)
    return compare("loss", base, base + by)


def matches(base, tuned, rows=40):
    return compare("exact_match", np.arange(rows) < base, np.arange(rows) < tuned)


@pytest.mark.parametrize(
    ("loss", "answers", "conclusion"),
    [
        (losses(-2), matches(0, 30), "better"),
        (losses(-2), matches(20, 21), "better"),
        (losses(+1), matches(5, 30), "better"),
        (losses(-2), matches(30, 5), "worse"),
        (losses(+1), None, "worse"),
        (losses(-2), matches(0, 0), "no_clear_difference"),
        (losses(-0.02), matches(20, 21), "no_clear_difference"),
        (losses(-0.02), None, "no_clear_difference"),
        (losses(-2, rows=9), matches(0, 9, rows=9), "too_few_rows"),
    ],
)
def test_the_conclusion(loss, answers, conclusion):
    answers = answers or loss
    assert conclude({"loss": loss, answers.name: answers}, answers.name)[0] == conclusion


def test_the_sentence_and_the_warnings_give_the_figures():
    found = {
        "loss": losses(-2),
        "exact_match": matches(0, 30),
        "general_loss": compare("general_loss", [2.0] * 16, [3.0] * 16),
        "stops": compare("stops", [1] * 40, [0, 1] * 20),
    }

    assert conclude(found, "exact_match")[1] == "Better: exact matches rose from 0.0% to 75.0% on 40 rows."
    assert found["exact_match"].difference == "+75.0% (+57.0% to +85.9%)"
    forgetting, stopping = warnings_about(found)
    assert "from 7.4 to 20.1" in forgetting
    assert "Only 50.0%" in stopping


@pytest.mark.parametrize(("after", "ending"), [(21, "which could be chance."), (20, "at 50.0% on 40 rows.")])
def test_only_an_accuracy_that_moved_could_be_chance(after, ending):
    found = {"reward": compare("reward", [0.0] * 40, [1.0] * 40), "exact_match": matches(20, after)}

    assert conclude(found, "reward")[1].endswith(ending)


def test_the_best_step_needs_held_out_rows():
    with pytest.raises(RecipeError, match="early_stopping: This goes by the held-out loss"):
        parse_recipe({"model": "a", "dataset": "b", "holdout": 0, "early_stopping": 2})
