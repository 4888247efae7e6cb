"""The built-in rewards, and the checks that a recipe's rewards and graders pass before anything runs."""

import ast
import difflib
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError
from ..recipe import Recipe, RecipeError
from ..recipe.reward import Reward
from ..tasks import task_named
from .judge import endpoint_of
from .sandbox import sandbox_problem

# The same entry is a reward where it is trained for, and a grader where it only measures.
Noun = Literal["reward", "grader"]


@dataclass(frozen=True)
class BuiltIn:
    """Each scores from 0 to 1."""

    title: str
    description: str
    needs_answer: bool = False
    needs_pattern: bool = False
    runs_code: bool = False


BUILT_INS = {
    "correct_number": BuiltIn(
        "Correct number",
        "1 if the final number or expression equals the row's answer, however it is written.",
        needs_answer=True,
    ),
    "exact_match": BuiltIn(
        "Exact match", "1 if the answer is the row's answer, letter for letter.", needs_answer=True
    ),
    "label_match": BuiltIn(
        "Right label",
        "1 if it is the row's answer, but for case, spacing and a full stop.",
        needs_answer=True,
    ),
    "chrf": BuiltIn("Likeness", "How much its characters overlap with the row's answer.", needs_answer=True),
    "strict_format": BuiltIn(
        "Strict format",
        "1 for <reasoning>…</reasoning> then <answer>…</answer>, each tag on its own line, and nothing else.",
    ),
    "soft_format": BuiltIn(
        "Soft format", "1 if <reasoning>…</reasoning> is followed by <answer>…</answer> anywhere."
    ),
    "xml_count": BuiltIn(
        "Tag count", "A quarter for each of those four tags that appears once, less for text after the last."
    ),
    "integer_answer": BuiltIn("Integer answer", "1 if the answer is a whole number and nothing else."),
    "regex": BuiltIn("Pattern", "1 if a regular expression is found in the text.", needs_pattern=True),
    "valid_json": BuiltIn("Valid JSON", "1 if the answer is a JSON object or array."),
    "json_match": BuiltIn(
        "JSON match", "1 if it equals the row's answer as values, in any order of keys.", needs_answer=True
    ),
    "json_fields": BuiltIn("JSON fields", "The share of keys whose values are right.", needs_answer=True),
    "call_match": BuiltIn(
        "Right tool calls", "1 if it makes the calls of the row's answer, and no others.", needs_answer=True
    ),
    "length": BuiltIn("Brevity", "Shorter scores higher: 0.5 at 200 characters, 0.2 at 800."),
    "play_2048": BuiltIn(
        "Play 2048", "Runs the model's strategy(board) in a sandbox. 1 if it wins every game.", runs_code=True
    ),
    "matrix_product": BuiltIn(
        "Matrix product",
        "Runs the model's matmul(A, B) in a sandbox. 0 if wrong, 0.5 at plain speed, more if faster.",
        runs_code=True,
    ),
}

STARTER_NAME = "my_reward"
STARTER_CODE = f"""def {STARTER_NAME}(prompts, completions, answer, **columns):
    # Each argument has an item for each completion. Any column can be one.
    # Return a number for each, higher for better, or None for no opinion.
    texts = [completion[0]["content"] for completion in completions]
    return [1.0 if text.strip().endswith(".") else 0.0 for text in texts]
"""


def check_recipe(recipe: Recipe) -> None:
    """All that can be checked before the data is read."""
    is_rewarded = task_named(recipe.task).writes_answers
    if recipe.rewards and not is_rewarded:
        advice = "Remove them, or set `task: grpo`. To measure with them, list them under `graders`."
        raise RecipeError({"rewards": f"Only GRPO uses rewards. {advice}"})
    key = "rewards"
    try:
        if is_rewarded:
            check_rewards(recipe.rewards, has_answers=True)
        key = "graders"
        check_rewards(recipe.graders, has_answers=True, noun="grader")
    except InputError as error:
        raise RecipeError({key: str(error)}) from None


def check_rewards(rewards: Sequence[Reward], has_answers: bool, noun: Noun = "reward") -> None:
    """The user's code is parsed, and never run."""
    if not rewards and noun == "reward":
        raise InputError(f"GRPO needs a reward. Write your own, or choose from: {', '.join(BUILT_INS)}.")
    names = [reward.name for reward in rewards]
    for reward in rewards:
        if names.count(reward.name) > 1:
            raise InputError(f"The {noun} {reward.name} is listed twice. Keep one, and set its weight.")
        if reward.is_judge:
            _check_judge(reward)
        elif reward.code is None:
            _check_built_in(reward, has_answers, noun)
        else:
            _check_code(reward.name, reward.code, noun)
        if reward.pattern and not (reward.is_built_in and BUILT_INS[reward.name].needs_pattern):
            raise InputError(f"The {noun} {reward.name} takes no pattern. Remove it, or use `regex`.")
    if noun == "reward" and not any(reward.weight for reward in rewards):
        raise InputError("Every reward has the weight 0, so nothing would be learned. Raise one.")


def _check_judge(reward: Reward) -> None:
    if reward.code is not None:
        raise InputError(f"{reward.name} has both `code` and a judge's settings. Make it two entries.")
    if not (reward.rubric or "").strip():
        raise InputError(f"The judge {reward.name} needs a `rubric`: say in words what makes an answer good.")
    endpoint_of(reward)


def _check_built_in(reward: Reward, has_answers: bool, noun: Noun) -> None:
    name = reward.name
    if name not in BUILT_INS:
        near = difflib.get_close_matches(name, BUILT_INS, n=1)
        choice = f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(BUILT_INS)}."
        raise InputError(f"There is no {noun} called {name!r}. {choice} One of your own needs its `code`.")
    built_in = BUILT_INS[name]
    if built_in.needs_answer and not has_answers:
        raise InputError(
            f"The {noun} {name} compares with each row's answer, and this data has none. "
            'Name its column, as in `answer: "{column}"`, or choose another '
            f"{noun}."
        )
    if built_in.needs_pattern:
        _check_pattern(reward.pattern, noun)
    if built_in.runs_code and (problem := sandbox_problem()):
        raise InputError(f"The {noun} {name} runs the model's code, which needs a sandbox. {problem}")


def _check_pattern(pattern: str | None, noun: Noun) -> None:
    if not pattern:
        raise InputError(f"The {noun} regex needs a pattern, as in `{{name: regex, pattern: '^Dear '}}`.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"The {noun} regex has a pattern that Python cannot read: {error}. Correct it."
        ) from None


def _check_code(name: str, code: str, noun: Noun) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
            # Some mistakes, such as `return` outside a function, show only now.
            names = compile(tree, name, "exec").co_names
    except SyntaxError as error:
        raise InputError(
            f"{describe_line(name, code, error.lineno, error.msg, noun)}\nCorrect that line."
        ) from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError(f"The code of the {noun} {name} cannot be read as Python. Correct it.") from None
    if name not in names:
        functions = [
            node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
        other = f", or call the {noun} {functions[-1]}" if functions else ""
        raise InputError(f"The code defines no {name}. Write `def {name}(completions, **columns):`{other}.")


def describe_line(name: str, code: str, number: int | None, problem: str, noun: Noun = "reward") -> str:
    lines = re.split(r"\r\n?|\n", code)
    if not number or number > len(lines):
        return f"The {noun} {name}: {problem}"
    return f"The {noun} {name}, line {number}: {problem}\n    {lines[number - 1].strip()[:200]}"
