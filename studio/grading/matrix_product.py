"""The task of writing a fast matrix product. Results are checked out here, and the kernel keeps the time."""

import random
from functools import lru_cache
from operator import mul
from threading import Lock
from typing import Any, NamedTuple

from ..recipe.reward import Score
from .sandbox import CodeFailed, Sandbox

Matrix = list[list[float]]
FUNCTION = "matmul"
TOLERANCE = 1e-9
PLAIN_LOOPS = """
def matmul(A, B):
    C = [[0.0] * len(B[0]) for _ in A]
    for i in range(len(A)):
        for j in range(len(B[0])):
            for k in range(len(B)):
                C[i][j] += A[i][k] * B[k][j]
    return C
"""
_preparing = Lock()


class Problem(NamedTuple):
    left: Matrix
    right: Matrix
    product: Matrix


def judge(code: str, seed: int) -> Score:
    with _preparing:
        problems, plain_seconds = _prepare(seed)
    seconds = _solve(code, problems)
    reason = (
        f"Correct in {seconds * 1000:.0f} ms, where three plain loops take {plain_seconds * 1000:.0f} ms."
    )
    return Score(plain_seconds / (plain_seconds + seconds), reason)


@lru_cache(maxsize=1)
def _prepare(seed: int) -> tuple[list[Problem], float]:
    """All of a step's answers get the same problems, each in a new sandbox, and each problem once."""
    chance = random.Random(f"matrix product {seed}")

    def matrix(rows: int, columns: int) -> Matrix:
        # Short to write, so that reading them is a small part of the time.
        return [[chance.randint(-9999, 9999) / 1000 for _ in range(columns)] for _ in range(rows)]

    # Small shapes first, where most wrong code fails. One comes twice, for code that remembers by shape.
    twice = chance.sample(range(2, 9), 3)
    shapes = [twice, twice, [1, 1, 1], [1, 7, 1], [5, 1, 3], chance.sample(range(130, 150), 3)]
    problems = []
    for rows, inner, columns in shapes:
        left, right = matrix(rows, inner), matrix(inner, columns)
        by_column = list(zip(*right, strict=True))
        product = [[sum(map(mul, row, column)) for column in by_column] for row in left]
        problems.append(Problem(left, right, product))
    return problems, _solve(PLAIN_LOOPS, problems)


def _solve(code: str, problems: list[Problem]) -> float:
    """The processor time of the whole sandbox, so that work done while loading counts too."""
    with Sandbox(code, FUNCTION) as sandbox:
        for left, right, product in problems:
            if not _is_close(sandbox.call(left, right), product):
                shapes = f"{len(left)}×{len(right)} by {len(right)}×{len(right[0])}"
                raise CodeFailed(f"The product of {shapes} is wrong.")
    return sandbox.cpu_seconds


def _is_close(given: Any, product: Matrix) -> bool:
    try:
        return all(
            abs(value - wanted) <= TOLERANCE * max(1.0, abs(wanted))
            for given_row, row in zip(given, product, strict=True)
            for value, wanted in zip(given_row, row, strict=True)
        )
    except (TypeError, ValueError, OverflowError):
        return False
