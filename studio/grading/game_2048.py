"""The task of writing a strategy for 2048. The board lives out here; the code only names moves."""

import random
import reprlib
from collections.abc import Callable

from ..recipe.reward import Score
from .sandbox import CodeFailed, Sandbox

Board = list[list[int]]
FUNCTION = "strategy"
MOVES = ("up", "down", "left", "right")
GAMES = 4
GOAL = 2048
# The most that a lost game earns.
LOST = 0.9


def judge(code: str, seed: int) -> Score:
    with Sandbox(code, FUNCTION) as sandbox:
        boards = [play(sandbox.call, random.Random(f"2048 {seed} {game}")) for game in range(GAMES)]
    reason = f"Its largest tiles in {GAMES} games: {', '.join(str(_largest(board)) for board in boards)}."
    if stuck := sum(_largest(board) < GOAL and _can_move(board) for board in boards):
        reason += f" {stuck} ended on a move that changed nothing."
    return Score(sum(map(progress, boards)) / GAMES, reason)


def progress(board: Board) -> float:
    return 1.0 if _largest(board) >= GOAL else LOST * min(1.0, sum(map(sum, board)) / GOAL)


def play(strategy: Callable[[Board], object], chance: random.Random) -> Board:
    board = [[0] * 4 for _ in range(4)]
    _add_tile(board, chance)
    _add_tile(board, chance)
    while _largest(board) < GOAL and _can_move(board):
        move = strategy(board)
        if move not in MOVES:
            raise CodeFailed(f"It returned {reprlib.repr(move)}, which is not one of: {', '.join(MOVES)}.")
        if (moved := slide(board, str(move))) == board:
            break
        board = moved
        _add_tile(board, chance)
    return board


def slide(board: Board, move: str) -> Board:
    if move in ("up", "down"):
        return _transposed(slide(_transposed(board), "left" if move == "up" else "right"))
    return [_slide_left(row) if move == "left" else _slide_left(row[::-1])[::-1] for row in board]


def _slide_left(row: list[int]) -> list[int]:
    tiles, merged = [tile for tile in row if tile], []
    while tiles:
        tile = tiles.pop(0)
        merged.append(tile + tiles.pop(0) if tiles[:1] == [tile] else tile)
    return merged + [0] * (len(row) - len(merged))


def _transposed(board: Board) -> Board:
    return [list(column) for column in zip(*board, strict=True)]


def _can_move(board: Board) -> bool:
    return any(0 in row for row in board) or any(slide(board, move) != board for move in ("left", "up"))


def _largest(board: Board) -> int:
    return max(map(max, board))


def _add_tile(board: Board, chance: random.Random) -> None:
    row, column = chance.choice([(r, c) for r in range(4) for c in range(4) if not board[r][c]])
    board[row][column] = 4 if chance.random() < 0.1 else 2
