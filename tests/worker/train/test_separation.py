"""Preference accuracy where good and bad answers are not in pairs."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tuneloft.worker.train.separation import separation, separation_interval
from tuneloft.worker.verdict.feedback import compare_feedback


def test_it_is_the_share_of_pairs_in_the_right_order_with_ties_as_halves():
    # 3 beats both, 1 beats one and ties with one, and -1 beats neither.
    assert separation(np.array([3, 1, -1]), np.array([1, 0])) == pytest.approx(3.5 / 6)
    assert separation(np.array([0.01]), np.array([0.0]), tie=0.05) == 0.5


def test_it_is_scikit_learn_s_area_under_the_curve():
    chance = np.random.default_rng(0)
    gains, is_good = chance.integers(8, size=200), chance.random(200) < 0.3

    assert separation(gains[is_good], gains[~is_good]) == pytest.approx(roc_auc_score(is_good, gains))


@pytest.mark.parametrize(("good", "bad", "shift"), [(20, 20, 0), (45, 5, 0), (10, 30, 1)])
def test_its_interval_holds_the_truth_95_times_in_100(good, bad, shift):
    chance, truth = np.random.default_rng(0), {0: 0.5, 1: 0.7602}[shift]
    shares = [separation(chance.normal(shift, 1, good), chance.normal(0, 1, bad)) for _ in range(500)]
    intervals = [separation_interval(share, good, bad) for share in shares]

    assert 0.92 < np.mean([low <= truth <= high for low, high in intervals]) < 0.985


@pytest.mark.parametrize(
    ("tuned_good", "tuned_bad", "accuracy", "change"),
    [(1, 3, 1, "better"), (3, 1, 0, "worse"), (1, 1, 0.5, "same")],
)
def test_a_verdict_asks_whether_good_answers_gained_more_than_bad(tuned_good, tuned_bad, accuracy, change):
    is_good = np.arange(20) < 12
    tuned = np.where(is_good, tuned_good, tuned_bad).tolist()
    preference, loss = compare_feedback(is_good, np.full(20, 4), [2.0] * 20, tuned)

    assert (preference.tuned, preference.change, preference.rows) == (accuracy, change, 20)
    assert (loss.tuned, loss.rows) == (tuned_good, 12)
