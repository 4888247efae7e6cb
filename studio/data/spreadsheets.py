"""Text that a spreadsheet reads as text."""

import re

# A spreadsheet runs a cell that starts with one of these as a formula. Some trim its spaces first.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


def without_formula(text: str) -> str:
    is_formula = text.lstrip(" \n").startswith(FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
