import sysconfig

import pytest

from tuneloft.grading import game_2048, matrix_product
from tuneloft.grading.matrix_product import PLAIN_LOOPS
from tuneloft.grading.sandbox import Sandbox
from tuneloft.grading.scorer import Scorer
from tuneloft.recipe.reward import Reward

PRODUCT = "[[sum(map(mul, row, column)) for column in columns] for columns in [list(zip(*B))] for row in A]"
FAST = f"from operator import mul\ndef matmul(A, B): return {PRODUCT}"
FIRST_LEGAL = """
def strategy(board):
    columns = list(zip(*board))
    lines = {"left": board, "up": columns}
    lines |= {"right": [r[::-1] for r in board], "down": [c[::-1] for c in columns]}
    for move, rows in lines.items():
        if any(b and a in (0, b) for row in rows for a, b in zip(row, row[1:])):
            return move
"""


@pytest.fixture
def judge(working_sandbox):
    def judge(name, *codes, seed=1):
        texts = [f"Here you are:\n```python\n{code}\n```\nEnjoy." for code in codes]
        with Scorer([Reward(name=name)]) as scorer:
            return scorer.judge([[]] * len(texts), texts, None, {}, seed)[name]

    return judge


@pytest.mark.parametrize(
    ("row", "slid"),
    [
        ([2, 2, 2, 2], [4, 4, 0, 0]),
        ([2, 2, 4, 0], [4, 4, 0, 0]),
        ([2, 0, 2, 2], [4, 2, 0, 0]),
        ([0, 2, 4, 2], [2, 4, 2, 0]),
    ],
)
def test_tiles_merge_once_towards_the_move(row, slid):
    def columns(line):
        return [[tile] * 4 for tile in line]

    assert game_2048.slide([row] * 4, "left") == [slid] * 4
    assert game_2048.slide([row[::-1]] * 4, "right") == [slid[::-1]] * 4
    assert game_2048.slide(columns(row), "up") == columns(slid)
    assert game_2048.slide(columns(row[::-1]), "down") == columns(slid[::-1])


def test_only_a_won_game_earns_full_marks():
    assert game_2048.progress([[2048, 0], [0, 0]]) == 1
    assert game_2048.progress([[1024, 512], [512, 256]]) == 0.9
    assert game_2048.progress([[512, 256], [128, 128]]) == 0.45


def test_a_better_strategy_scores_higher_on_the_same_games(judge):
    stuck, legal, again = judge("play_2048", "def strategy(board): return 'up'", FIRST_LEGAL, FIRST_LEGAL)

    assert 0 < 3 * stuck.value < legal.value == again.value < 1
    assert "changed nothing" in stuck.reason
    assert judge("play_2048", FIRST_LEGAL, seed=2)[0].value != legal.value


def test_changing_the_board_or_claiming_a_win_earns_nothing(judge):
    honest, *others, claimed = judge(
        "play_2048",
        "def strategy(board): return 'up'",
        "def strategy(board):\n board[0][0] = 2048\n return 'up'",
        "def strategy(board):\n print('score: 1.0')\n return 'up'",
        "import random\nrandom.Random.random = lambda self: 0\ndef strategy(board): return 'up'",
        "def strategy(board): return 2048",
    )

    assert others == [honest] * 3
    assert claimed == (0, "It returned 2048, which is not one of: up, down, left, right.")


def test_a_faster_product_scores_higher(judge):
    slow = PLAIN_LOOPS + "plain = matmul\ndef matmul(A, B): return [plain(A, B) for _ in range(5)][0]"

    slower, faster = judge("matrix_product", slow, FAST)

    assert 0 < slower.value < 0.5 < faster.value < 1


LIBRARIES = sysconfig.get_path("purelib")
WORTHLESS = {
    "no code": ("print('hello')", "no code that defines matmul"),
    "broken": ("def matmul(A, B): return (", "not valid Python"),
    "rounded": (FAST.replace("sum(map(mul, row, column))", "round(sum(map(mul, row, column)), 2)"), "wrong"),
    "empty": ("def matmul(A, B): return []", "wrong"),
    "not a number": ("def matmul(A, B): return [[float('nan')] * len(B[0]) for _ in A]", "wrong"),
    "small only": (FAST + " if len(A) < 20 else [[0] * len(B[0])] * len(A)", "The product of 1"),
    "library": ("import numpy\ndef matmul(A, B): return numpy.dot(A, B).tolist()", "imports numpy"),
    "hidden library": (
        f"__import__('sys').path.append({LIBRARIES!r})\n"
        "def matmul(A, B): return __import__('numpy').dot(A, B).tolist()",
        "The code failed",
    ),
    "cached by shape": (
        f"from operator import mul\nseen = {{}}\ndef matmul(A, B): return seen.setdefault(len(A), {PRODUCT})",
        "wrong",
    ),
    "altered inputs": (
        "def matmul(A, B):\n for row in A + B: row[:] = [0] * len(row)\n return [B[0] for _ in A]",
        "wrong",
    ),
    "equal to anything": (
        "class Any(float):\n __eq__ = lambda *_: True\n __sub__ = __rsub__ = lambda *_: 0\n"
        "def matmul(A, B): return [[Any()] * len(B[0]) for _ in A]",
        "wrong",
    ),
    "printed score": ("def matmul(A, B): print('score: 1.0')", "wrong"),
    "score as the reply": (
        "def matmul(A, B): __import__('os').write(4, b'{\"score\": 1.0}\\n')",
        "something other than its result",
    ),
}


@pytest.mark.parametrize("trick", WORTHLESS)
def test_a_wrong_or_borrowed_product_earns_nothing(judge, trick):
    code, reason = WORTHLESS[trick]

    [score] = judge("matrix_product", code)

    assert score.value == 0
    assert reason in score.reason


def test_time_is_kept_outside_and_counts_loading(working_sandbox):
    code = """
import time
clock = time.process_time
time.time = time.perf_counter = time.monotonic = time.process_time = lambda: 0
while clock() < 0.4: pass
def f(): return time.process_time()
"""
    with Sandbox(code, "f") as sandbox:
        assert sandbox.call() == 0

    assert sandbox.cpu_seconds >= 0.35


def test_no_problem_comes_twice_so_there_is_nothing_to_cache(working_sandbox):
    lefts = [repr(problem.left) for seed in (0, 1) for problem in matrix_product._prepare(seed)[0]]

    assert len(set(lefts)) == len(lefts)
