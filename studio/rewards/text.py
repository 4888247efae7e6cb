"""Rewards that only read the text. Each takes time in proportion to its length."""

import json
import re
from collections.abc import Callable

TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")


def final_answer(text: str) -> str:
    """The last <answer> block, or else all that follows the model's thinking."""
    text = text.rpartition("</think>")[2]
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return (inside if opened else text).strip()


def reference_answer(answer: str) -> str:
    """GSM8K puts it after the working, as `#### 72`."""
    last_line = answer.strip().rpartition("\n")[2]
    return last_line.rpartition("#### ")[2].strip() if "#### " in last_line else final_answer(answer)


def exact_match(text: str, answer: str) -> bool:
    return final_answer(text) in (reference_answer(answer), answer.strip())


def strict_format(text: str) -> bool:
    layout = r"<reasoning>\n.+\n</reasoning>\n+<answer>\n.+\n</answer>"
    return all(text.count(tag) == 1 for tag in TAGS) and bool(re.fullmatch(layout, text.strip(), re.DOTALL))


def soft_format(text: str) -> bool:
    between = re.search(r"</reasoning>\s*<answer>", text.partition("<reasoning>")[2])
    return between is not None and "</answer>" in between.string[between.end() :]


def xml_count(text: str) -> float:
    trailing = text.partition("</answer>")[2].strip()
    return max(0.0, sum(text.count(tag) == 1 for tag in TAGS) / 4 - min(0.25, len(trailing) / 1000))


def integer_answer(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+", final_answer(text)))


def valid_json(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        # A bare number is JSON too, and would be the easiest thing to learn.
        return isinstance(json.loads(final_answer(text), parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def length(text: str) -> float:
    return 200 / (200 + len(text))


BY_NAME: dict[str, Callable[[str], float]] = {
    function.__name__: function
    for function in (strict_format, soft_format, xml_count, integer_answer, valid_json, length)
}
