"""Built-ins that an unlucky text can keep busy for ever. They run in a `FunctionProcess`."""

import re

from .text import final_answer, reference_answer


def regex(completions: list[str], against: str) -> list[bool]:
    return [re.search(against, text) is not None for text in completions]


def correct_number(completions: list[str], against: str) -> list[bool | None]:
    from math_verify import parse, verify

    def read(text: str) -> list[object]:
        # Bare LaTeX, as in \frac{1}{2}, is only found between dollar signs. Words there would be symbols.
        is_formula = "$" not in text and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|\d\s+\d", text)
        found: list[object] = parse(f"${text}$", parsing_timeout=0) if is_formula and "\\" in text else []
        return found or parse(text, parsing_timeout=0)

    wanted = read(reference_answer(against))
    return [
        verify(wanted, read(final_answer(text)), timeout_seconds=None) if wanted else None
        for text in completions
    ]
