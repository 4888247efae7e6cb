import pytest
from test_planner import work

from tuneloft.planning.advice import Adviser
from tuneloft.planning.planner import make_plan
from tuneloft.recipe import Recipe


def adviser(**settings):
    return Adviser(make_plan(work(max_steps=600, **settings)), planned_tokens_per_second=1000)


def notes_over(adviser, loss, speed=lambda step: 1000):
    return [note for step in range(1, 601) for note in adviser.after_step(step, loss(step), speed(step))]


def test_a_healthy_run_gets_no_advice():
    healthy = adviser()

    assert notes_over(healthy, lambda step: 2 / step**0.2) == []
    assert [healthy.after_evaluation(step, loss) for step, loss in enumerate([2, 1, 1.01, 1.02])] == [[]] * 4


@pytest.mark.parametrize(("rate", "verdict"), [(1e-8, "too low"), (0.1, "too high")])
def test_a_flat_loss_is_noted_once_with_a_better_rate(rate, verdict):
    (note,) = notes_over(adviser(learning_rate=rate), lambda step: 2.0)

    assert verdict in note.text
    assert note.fix == {"learning_rate": 2e-4}


def test_a_rising_held_out_loss_suggests_stopping_at_its_lowest():
    watching = adviser()
    curve = {0: 2.0, 100: 1.0, 200: 1.1, 300: 1.2, 400: 1.3}

    (note,) = [note for step, loss in curve.items() for note in watching.after_evaluation(step, loss)]

    assert note.fix == {"epochs": None, "max_steps": 100}


def test_steps_that_slow_down_are_noted_but_one_slow_step_is_not():
    def falling(step):
        return 2 / step**0.2

    assert notes_over(adviser(), falling, lambda step: 10 if step == 50 else 1000) == []
    (note,) = notes_over(adviser(), falling, lambda step: 100 if step > 50 else 1000)
    assert "100 tokens a second" in note.text
    assert "token_budget" in note.fix
    assert note.model_dump()["passing"]


@pytest.mark.parametrize(
    ("length", "right", "laid_out", "warns"),
    [
        (24, (0.04, 0.03), 1, True),
        (150, (0.04, 0.03), 1, False),
        (24, (0.04, 0.5), 1, False),
        (24, (0.95, 0.95), 1, False),
        (24, (0.04, 0.03), 0, False),
        (24, (None, None), 1, False),
    ],
)
def test_answers_that_shrink_to_their_layout_are_noted_once(length, right, laid_out, warns):
    watching, recipe = adviser(), Recipe(model="m", dataset="d", rewards=["correct_number", "soft_format"])
    steps = [(185, right[0], 0)] * 20 + [(length, right[1], laid_out)] * 40

    notes = [
        note.text
        for tokens, correct, layout in steps
        for note in watching.after_rewards(tokens, {"correct_number": correct, "soft_format": layout}, recipe)
    ]

    said = (
        "Answers have shrunk from 185 tokens to 24. They now earn soft_format, but no more of correct_number"
    )
    assert [text[: len(said)] for text in notes] == [said] * warns
