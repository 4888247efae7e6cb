"""The verdict and the sample answers of a train job, on the model that it has loaded. Neither can fail it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import inf
from typing import Any

from ..model.loading import restore_weights  # isort: skip (Unsloth is first)

import torch

from ...errors import TuneloftError
from ...files import write_whole
from ...protocol.events import SampleAnswer, SamplesEvent
from ...protocol.job_folder import JobFolder
from ...protocol.manifest import inherited_adapter
from ...protocol.verdict import ANSWERS, Verdict
from ...recipe import Recipe
from ...units import duration
from ..distributed import ranks
from ..reporting import Stopped, inform, progress_reporter, warn
from ..vision.source import ImageSource
from .evaluator import Evaluator, ModelOutputs, clock
from .held_out import HeldOut
from .report import write_report
from .seen_rows import seen_warning

MOST_ROWS = 1000
# Both models' answers together take this share of the training time, or these seconds if that is more.
ANSWER_SHARE, LEAST_ANSWER_SECONDS = 0.1, 30
SAMPLE_SHARE, SAMPLE_TOKENS, SAMPLE_SECONDS, SAMPLE_CHARACTERS = 0.02, 48, 60, 400
SCORE_IT_LATER = "Evaluate the run on a dataset, on its page or with `tuneloft eval`."


class RunEvaluation:
    def __init__(
        self,
        folder: JobFolder,
        recipe: Recipe,
        model: Any,
        tokenizer: Any,
        dtype: torch.dtype,
        as_base: Callable[[], AbstractContextManager[object]] | None,
        stop_requested: Callable[[], bool],
        images: ImageSource | None = None,
    ) -> None:
        """Within `as_base`, if there is one, the model is what it was before training."""
        self._as_base = as_base
        self._folder, self._recipe, self._model, self._dtype = folder, recipe, model, dtype
        self._stop_requested, self._report = stop_requested, progress_reporter(folder)
        most_rows = max(MOST_ROWS, recipe.verdict_answers or 0)
        self._held_out = HeldOut(folder.data, tokenizer, recipe, most_rows, images)
        self._base_file = (folder.path / ANSWERS).with_name("base.json")
        self._next_samples = 0.0 if recipe.sample_answers else inf
        self._trouble = ""

    def keep_the_base(self, predicted_seconds: float) -> None:
        """Full tuning overwrites the base model, so it is measured first and kept on disk for a resume."""
        if ranks.agreed(self._model, self._base_file.exists()):
            return
        try:
            evaluator = self._evaluator()
            base = evaluator.score("base")
            self._answer(evaluator, "base", base, self._wanted(), self._share(predicted_seconds))
            if ranks.is_first():
                self._base_file.parent.mkdir(exist_ok=True)
                write_whole(self._base_file, base)
        except Exception as error:
            warn(self._folder, f"The base model could not be measured ({_cause(error)}). Training goes on.")

    def show_samples(self, step: int) -> None:
        began = clock(self._model)
        if began < self._next_samples:
            return
        try:
            if self._held_out.task.has_prompts and (
                questions := self._held_out.questions[: self._recipe.sample_answers]
            ):
                limit = min(SAMPLE_TOKENS, self._held_out.answer_limit)
                replies = self._evaluator().replies(questions, limit, began + SAMPLE_SECONDS, self._heed_stop)
                samples = [
                    SampleAnswer(
                        row=question.row,
                        prompt=_shortened(question.messages[-1].get("content") or ""),
                        reference=_shortened(question.reference),
                        answer=_shortened(reply.text + ("" if reply.stopped else "…")),
                    )
                    for question, reply in zip(questions, replies, strict=False)
                ]
                self._folder.append(SamplesEvent(step=step, samples=samples))
            self._next_samples = began + (clock(self._model) - began) / SAMPLE_SHARE
        except Stopped:  # The monitor has heard it too, and saves a checkpoint.
            return
        except Exception as error:
            self._next_samples = inf
            inform(self._folder, f"There will be no more sample answers ({_cause(error)}).")

    def verdict(self, training_seconds: float) -> Verdict | None:
        try:
            verdict = self._evaluate(training_seconds)
        except Stopped:
            inform(self._folder, f"The verdict was skipped. The result is saved. {SCORE_IT_LATER}")
        except Exception as error:
            warn(
                self._folder, f"There is no verdict ({_cause(error)}). The result is saved. {SCORE_IT_LATER}"
            )
        else:
            if verdict:
                print(verdict.sentence, verdict.coverage, *verdict.warnings, sep="\n", flush=True)
            return verdict
        return None

    def _evaluate(self, training_seconds: float) -> Verdict | None:
        evaluator, wanted = self._evaluator(), self._recipe.verdict_answers
        seconds = self._share(training_seconds)
        if self._as_base:
            with self._as_base():
                base = evaluator.score("base")
        elif self._base_file.exists():
            base = ModelOutputs.model_validate_json(self._base_file.read_bytes())
            if base.replies and self._held_out.asks_every_turn and not base.every_turn:
                base.replies, self._trouble = [], "an older Tuneloft asked the base model for other turns"
        else:
            raise TuneloftError("the base model was not measured before training")
        tuned, start = evaluator.score("tuned"), base if self._recipe.start_from else None
        # With a reference, `as_base` already gives the earlier adapter.
        earlier = inherited_adapter(self._recipe, self._folder)
        if earlier and not self._held_out.task.keeps_reference(self._recipe, earlier.method):
            with self._as_start():
                start = evaluator.score("earlier")
        try:
            if self._as_base and self._as_base == getattr(self._model, "disable_adapter", None):
                with self._unless_it_fails("The models'"):
                    evaluator.answer_both(base, tuned, self._wanted(), 2 * seconds)
            elif self._as_base:
                with self._as_base():
                    self._answer(evaluator, "base", base, self._wanted(), seconds)
            # An answer of the base's is wasted without its pair, so there is more patience here.
            patience = 2 * max(seconds, base.seconds)
            if len(tuned.replies) < len(base.replies):
                self._answer(evaluator, "tuned", tuned, len(base.replies), patience)
            if start and start is not base:
                with self._as_start():
                    self._answer(evaluator, "earlier", start, len(tuned.replies), patience)
        except Stopped:
            self._trouble = "the rest was skipped on request"
        if not ranks.is_first():
            return None
        in_time = (
            f"no more fitted in about {duration(2 * seconds)}. Set verdict_answers for more"
            if wanted is None
            else f"verdict_answers is {wanted:,}"
        )
        audit, why = self._held_out.audit, self._trouble or in_time
        seen = [seen_warning(finding.count) for finding in audit.findings if finding.kind == "overlap"]
        return write_report(self._folder.path, self._held_out, base, tuned, why, start, seen, self._grading)

    def _wanted(self) -> int | None:
        rows = self._recipe.verdict_answers
        return rows and self._held_out.questions_in(rows)

    def _grading(self, stage: str, done: int, total: int) -> None:
        """Only the first rank grades, so it does not ask the others whether to stop."""
        if self._stop_requested():
            raise TuneloftError("It was skipped on request.")
        self._report(stage, done, total)

    @contextmanager
    def _as_start(self) -> Iterator[None]:
        """The result is on disk by now, so the earlier adapter needs no memory of its own."""
        restore_weights(self._model, self._folder.start)
        try:
            yield
        finally:
            restore_weights(self._model, self._folder.result)

    def _answer(
        self, evaluator: Evaluator, who: str, into: ModelOutputs, count: int | None, seconds: float
    ) -> None:
        with self._unless_it_fails(f"The {who} model's"):
            evaluator.answer(who, into, count, seconds)

    @contextmanager
    def _unless_it_fails(self, whose: str) -> Iterator[None]:
        """If a model cannot answer, its losses still make a verdict."""
        try:
            yield
        except Exception as error:
            self._trouble = f"generation failed ({_cause(error)})"
            warn(self._folder, f"{whose} {self._trouble}, so the verdict has fewer answers or none.")

    def _share(self, training_seconds: float) -> float:
        """Of the time for answers, for one model."""
        if self._recipe.verdict_answers is not None:
            return inf
        return ranks.agreed(self._model, max(LEAST_ANSWER_SECONDS, ANSWER_SHARE * training_seconds) / 2)

    def _evaluator(self) -> Evaluator:
        return Evaluator(
            self._model,
            self._dtype,
            self._held_out,
            self._progress,
            partial(inform, self._folder),
        )

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._heed_stop()
        self._report(stage, done, total)

    def _heed_stop(self) -> None:
        if ranks.agreed(self._model, self._stop_requested()):
            raise Stopped


def _cause(error: Exception) -> str:
    traceback.print_exception(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "there is too little free memory"
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return text if isinstance(error, TuneloftError) else f"{type(error).__name__}: {text}"


def _shortened(text: str) -> str:
    return text if len(text) <= SAMPLE_CHARACTERS else text[:SAMPLE_CHARACTERS] + "…"
