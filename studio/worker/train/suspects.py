"""After a run: the training rows that its model still finds unlikely. This cannot fail the run."""

import time
import traceback
from collections.abc import Callable
from math import ceil, exp, inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...data.conflicts import find_conflicts
from ...data.tokens.origins import Origins
from ...files import write_whole
from ...planning.costs import suspect_seconds
from ...planning.steps import split_padded
from ...protocol.suspects import SUSPECTS, Suspects, UnlikelyRow
from ...units import duration
from ..distributed import ranks
from ..engine.interface import Engine
from ..model.memory import retry_with_less
from ..reporting import progress_reporter, warn
from .trainer import TrainingInputs

STAGE = "Looking for suspect rows"
LISTED_SHARE, FEWEST_LISTED, MOST_LISTED = 0.1, 10, 1000
# A row stands out at this many times the median loss, if a token of it is less likely than not.
STANDS_OUT = 3
# Rows are drawn at random this many at a time, and then sorted by length, to waste little on padding.
DRAWN_AT_ONCE = 64
GPU_TOKENS, CPU_TOKENS = 8192, 1024
TOKENS_AROUND = 60
# A row's mean loss, and the place among its trained tokens and the log-probability of the least likely.
_SCORE = np.dtype([("place", "i8"), ("loss", "f8"), ("token", "i8"), ("least", "f8")])


class SuspectSearch:
    def __init__(
        self,
        inputs: TrainingInputs,
        model: Any,
        tokenizer: Any,
        engine_for: Callable[[int, int], Engine],
        stop_requested: Callable[[], bool],
    ) -> None:
        """`engine_for` takes the most tokens and the most rows of a batch."""
        self._inputs, self._model, self._tokenizer, self._engine_for = inputs, model, tokenizer, engine_for
        self._engine: Engine | None = None
        self._stop_requested, self._report = stop_requested, progress_reporter(inputs.folder)
        self._on_gpu = model.device.type != "cpu"
        self._most_tokens = GPU_TOKENS if self._on_gpu else CPU_TOKENS

    def run(self, training_seconds: float) -> None:
        if self._inputs.task.writes_answers or not (ranks.is_first() or ranks.is_sharded(self._model)):
            return
        try:
            self._search(training_seconds)
        except Exception as error:
            traceback.print_exc()
            cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
            text = f"The search for suspect rows failed ({cause}). The result is saved."
            warn(self._inputs.folder, text)

    def _search(self, training_seconds: float) -> None:
        inputs, began = self._inputs, time.monotonic()
        origins, wanted = Origins(inputs.folder.data / "train"), inputs.recipe.suspect_rows
        if not len(origins.table):
            return
        # A rejected or thumbs-down answer is meant to be unlikely.
        table, step = origins.table, inputs.task.rows_per_example
        places = np.flatnonzero(table["own"] & table["good"])[::step]
        drawn = np.random.default_rng(inputs.recipe.seed).permutation(places)[:wanted]
        seconds = suspect_seconds(training_seconds, self._on_gpu) if wanted is None else inf
        scores, why = self._score(drawn, seconds)
        if not ranks.is_first():
            return

        typical = float(np.median(scores["loss"])) if len(scores) else None
        ranked = scores[np.argsort(-scores["loss"], kind="stable")]
        # A source row that fills several sequences goes by its worst.
        ranked = ranked[np.sort(np.unique(table["row"][ranked["place"]], return_index=True)[1])]
        stands_out = (ranked["loss"] >= STANDS_OUT * (typical or 0)) & (np.exp(ranked["least"]) < 0.5)
        listed = min(MOST_LISTED, max(FEWEST_LISTED, ceil(LISTED_SHARE * len(ranked))))
        conflicting, conflicts = find_conflicts(inputs.folder.data, inputs.task)
        found = Suspects(
            rows=len(places),
            scored=len(scores),
            coverage=self._coverage(len(scores), len(places), why or f"suspect_rows is {wanted}", table),
            typical_loss=typical,
            standing_out=int(stands_out.sum()),
            unlikely=[
                self._describe(origins, score, bool(flag))
                for score, flag in zip(ranked[:listed], stands_out, strict=False)
            ],
            conflicting=conflicting,
            conflicts=conflicts,
            seconds=time.monotonic() - began,
        )
        (inputs.folder.path / SUSPECTS).parent.mkdir(exist_ok=True)
        write_whole(inputs.folder.path / SUSPECTS, found)
        print(found.sentence, found.coverage, flush=True)

    def _score(self, places: NDArray[Any], seconds: float) -> tuple[NDArray[Any], str]:
        """As many as there is time for, and why if that is not all."""
        scores, done, deadline = np.zeros(len(places), _SCORE), 0, time.monotonic() + seconds
        for start in range(0, len(places), DRAWN_AT_ONCE):
            drawn = places[start : start + DRAWN_AT_ONCE]
            for group in split_padded(self._inputs.train.lengths[drawn].tolist(), self._most_tokens):
                if ranks.agreed(self._model, self._stop_requested()):
                    return scores[:done], "the rest was skipped on request"
                if done and ranks.agreed(self._model, time.monotonic() > deadline):
                    return scores[:done], f"no more fitted in {duration(seconds)}. Set suspect_rows for more"
                self._report(STAGE, done, len(places))
                for place, tokens in zip(drawn[group], self._log_probabilities(drawn[group]), strict=True):
                    if not tokens.isfinite().all():
                        raise ArithmeticError("the model's loss is not a finite number")
                    scores[done] = place, -tokens.mean().item(), tokens.argmin().item(), tokens.min().item()
                    done += 1
        return scores, ""

    def _log_probabilities(self, places: NDArray[Any]) -> list[torch.Tensor]:
        rows = [self._inputs.train_row(place) for place in places]

        def score() -> list[torch.Tensor]:
            self._engine = self._engine or self._engine_for(self._most_tokens, DRAWN_AT_ONCE)
            return self._engine.log_probabilities(rows)

        def halve() -> bool:
            self._most_tokens, self._engine = self._most_tokens // 2, None
            return self._most_tokens >= 32

        return retry_with_less(score, halve)

    def _describe(self, origins: Origins, score: Any, stands_out: bool) -> UnlikelyRow:
        ids, mask = self._inputs.train[score["place"]]
        at = int(np.flatnonzero(mask)[score["token"]])
        # The stretch of trained tokens that holds it is one answer.
        edges = np.flatnonzero(~np.append(mask, False))
        first, last = edges[edges < at].max() + 1, edges[edges > at].min()
        if last - 1 > at and ids[last - 1] in self._inputs.prepared.audit.stop_token_ids:
            last -= 1
        start, end = max(first, at - TOKENS_AROUND), min(last, at + TOKENS_AROUND)
        text = self._tokenizer.decode(ids[start:end])
        # A token may hold part of a character, which then goes with the token.
        opens = len(self._tokenizer.decode(ids[start:at]).rstrip("\ufffd"))
        closes = len(self._tokenizer.decode(ids[start : at + 1]))
        return UnlikelyRow(
            row=origins.table["row"][score["place"]],
            loss=score["loss"],
            stands_out=stands_out,
            prompt=origins.excerpts(score["place"])[0],
            before="…" * int(start > first) + text[:opens],
            token=text[opens:closes],
            after=text[closes:] + "…" * int(end < last),
            token_probability=exp(score["least"]),
        )

    def _coverage(self, scored: int, rows: int, why: str, table: NDArray[Any]) -> str:
        kinds = {"feedback": "training rows with a thumbs-up", "preference": "training pairs' chosen answers"}
        what = kinds.get(self._inputs.task.example_kind, "training rows")
        mixed = "" if table["own"].all() else " Rows that were mixed in from other datasets were not."
        if not rows:
            return f"There are no {what} to score."
        if not scored:
            return f"None of the {rows:,} {what} was scored: {why}."
        if scored == rows:
            return f"All {rows:,} {what} were scored.{mixed}"
        return f"{scored:,} of the {rows:,} {what}, drawn at random, were scored: {why}.{mixed}"
