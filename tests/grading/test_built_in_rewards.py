import pytest

from tuneloft.errors import InputError
from tuneloft.grading import scorer
from tuneloft.grading.catalog import check_recipe, check_rewards
from tuneloft.grading.scorer import Scorer, weighted_sum
from tuneloft.recipe import RecipeError, parse_recipe
from tuneloft.recipe.reward import Reward

TIDY = "<reasoning>\nAdd them.\n</reasoning>\n<answer>\n72\n</answer>"


def judge(name, texts, answers=None, **settings):
    with Scorer([Reward(name=name, **settings)]) as scoring:
        return scoring.judge([[]] * len(texts), texts, None, {"answer": answers}, seed=0)[name]


TEXT_CASES = {
    "strict_format": {
        TIDY: 1,
        TIDY + "\n": 1,
        TIDY.replace("Add them.", "Two\nlines."): 1,
        "Sure! " + TIDY: 0,
        TIDY + " Done.": 0,
        TIDY + "\n" + TIDY: 0,
        TIDY.replace("\n", ""): 0,
        "": 0,
    },
    "soft_format": {
        TIDY: 1,
        "Sure! " + TIDY.replace("\n", "") + " Done.": 1,
        "<answer>72</answer><reasoning>x</reasoning>": 0,
        "<reasoning>x</reasoning><answer>72": 0,
        "x</reasoning><answer>72</answer>": 0,
    },
    "xml_count": {
        TIDY: 1,
        "<reasoning>x</reasoning>": 0.5,
        "<answer>": 0.25,
        "<answer><answer>": 0,
        TIDY + "x" * 100: 0.9,
        TIDY + "x" * 5000: 0.75,
        "72": 0,
    },
    "integer_answer": {TIDY: 1, " -5\n": 1, "<think>hm</think>7": 1, "7.5": 0, "7 apples": 0, "²": 0, "": 0},
    "valid_json": {
        '{"a": [1, null]}': 1,
        "<answer>[]</answer>": 1,
        "{'a': 1}": 0,
        '{"a": NaN}': 0,
        "7": 0,
        "[" * 100_000: 0,
    },
    "length": {"": 1, "x" * 200: 0.5, "x" * 800: 0.2},
}


@pytest.mark.parametrize("name", TEXT_CASES)
def test_rewards_that_read_the_text(name):
    cases = TEXT_CASES[name]

    assert [score.value for score in judge(name, list(cases))] == pytest.approx(list(cases.values()))


def check_pairs(name, cases):
    texts, answers, _ = zip(*cases, strict=True)
    values = [score.value for score in judge(name, list(texts), list(answers))]
    assert list(zip(texts, answers, values, strict=True)) == cases


def test_exact_match():
    check_pairs(
        "exact_match",
        [
            (" Paris\n", "Paris", 1),
            (TIDY, "48 + 24 = 72\n#### 72", 1),
            ("<answer>1</answer><answer>72</answer>", "72", 1),
            ("paris", "Paris", 0),
            ("72.0", "72", 0),
            ("Paris", None, None),
        ],
    )


def test_correct_number(tmp_path):
    check_pairs(
        "correct_number",
        [
            (TIDY, "She sold 48 and then 24.\n#### 72", 1),
            ("48 + 24 makes 72 clips.", "72", 1),
            ("<answer>$1,234.00</answer>", "#### 1,234", 1),
            (r"So it is \boxed{\frac{1}{2}}.", "0.5", 1),
            ("0.75", r"\frac{3}{4}", 1),
            ("$x^2 + 2x + 1$", "$(x+1)^2$", 1),
            ("0", "0", 1),
            ("-3", "#### -3", 1),
            ("3", "#### -3", 0),
            ("720", "72", 0),
            ("<reasoning>72</reasoning><answer>73</answer>", "72", 0),
            ("<answer>70 71 72 73</answer>", "72", 0),
            ("I do not know.", "72", 0),
            ("", "72", 0),
            (f"$open('{tmp_path}/ran', 'w')$", "72", 0),
            ("72", "Paris", None),
            ("72", None, None),
        ],
    )
    assert not list(tmp_path.iterdir())


def test_a_pattern_that_never_ends_costs_one_answer_and_says_so(monkeypatch):
    monkeypatch.setattr(scorer, "MATCH_SECONDS", 0.5)

    found, endless, later, missing = judge("regex", ["aa", "a" * 60 + "!", "a", "b"], pattern="^(a+)+$")

    assert [found.value, endless.value, later.value, missing.value] == [1, 0, 1, 0]
    assert "within 0.5 s" in endless.reason


def test_scores_are_weighted_and_no_opinion_counts_as_nothing():
    rewards = [Reward(name="length", weight=-2), Reward(name="xml_count"), Reward(name="exact_match")]

    assert weighted_sum(rewards, {"length": 0.25, "xml_count": 1.0, "exact_match": None}) == 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "grpo"}, "GRPO needs a reward"),
        ({"task": "sft", "rewards": ["length"]}, "Only GRPO uses rewards"),
        ({"rewards": ["correct_numbr"]}, "Did you mean correct_number?"),
        ({"rewards": ["length", "length"]}, "listed twice"),
        ({"rewards": [{"name": "length", "weight": 0}]}, "weight 0"),
        ({"rewards": ["regex"]}, "needs a pattern"),
        ({"rewards": [{"name": "regex", "pattern": "("}]}, "cannot read"),
        ({"rewards": [{"name": "length", "pattern": "a"}]}, "takes no pattern"),
        ({"rewards": [{"name": "mine", "code": "x = 1\ndef mine(:\n"}]}, "The reward mine, line 2"),
        ({"rewards": [{"name": "mine", "code": "def other(): pass"}]}, "or call the reward other"),
        ({"rewards": [{"name": "mine", "code": ""}]}, "defines no mine"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(settings, message):
    with pytest.raises(RecipeError) as refusal:
        check_recipe(parse_recipe({"model": "m", "dataset": "d", **settings}))

    assert message in refusal.value.problems["rewards"]


def test_only_rewards_that_compare_need_answers():
    check_rewards([Reward(name="length")], has_answers=False)
    with pytest.raises(InputError, match="this data has none"):
        check_rewards([Reward(name="correct_number")], has_answers=False)
