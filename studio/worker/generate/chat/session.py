"""Answers many questions at once. Those to one model share its steps, and other models take turns."""

from collections import abc, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import torch

from ....errors import DeviceBusyError, InputError, TuneloftError
from ....hardware.detect import cpu
from ....models.snapshots import download_weights, find_model
from ....protocol.chat import MOST_BYTES_BESIDE, AnyQuestion, Chunk, Reply, UntrainedModel
from ....protocol.manifest import FILE_NAME
from ....units import size
from ...model.inference import InferenceModel
from ...model.precision import DTYPES
from ..generator import Generator
from ..requests import GenerationRequest, TokenEvent
from ..scheduler import BatchScheduler
from .choices import ChoiceWriter
from .prompts import prompts_for
from .served import ServedModel

Result = TypeVar("Result")
# What one question has to say before the others have their turn. It may be nothing.
Round = list[Reply]
# Of the free RAM. The rest is for the cache, and for the job that has the device.
RAM_SHARE = 0.8
POLL_SECONDS = 0.2
OUT_OF_MEMORY = "The GPU ran out of memory. Shorten the conversation, or close other programs that use it."
GONE = "These weights are gone: a run keeps only its newest checkpoints. Choose a later one."


@dataclass(eq=False)
class _Caller:
    model: ServedModel
    events: deque[TokenEvent] = field(default_factory=deque)
    notes: list[str] = field(default_factory=list)
    failure: Exception | None = None


class ChatSession:
    def __init__(self, beside_a_job: bool = False) -> None:
        """`beside_a_job` is for a worker that has only the CPU, because another job has the device."""
        self._beside_a_job = beside_a_job
        self._loaded = InferenceModel()
        self._scheduler: BatchScheduler | None = None
        self._fitted: object = None
        # In the order of asking. The first ones are being answered.
        self._line: list[_Caller] = []
        self._callers: dict[GenerationRequest, _Caller] = {}
        self._of_run = lru_cache(maxsize=8)(self._read_run)
        self._untrained: dict[str, ServedModel] = {}
        self._downloads = ThreadPoolExecutor(1)

    def answer(self, question: AnyQuestion) -> abc.Generator[Reply, None, None]:
        with closing(self.rounds(question)) as rounds:
            for replies in rounds:
                yield from replies

    def rounds(self, question: AnyQuestion) -> abc.Generator[Round, None, None]:
        """Advance those of all callers in turn: whoever has run out of tokens takes a step for everyone."""
        yield [_status("Reading the conversation")]
        try:
            model = yield from self._find(question)
            prompts = prompts_for(question, model)
            notes = [note for prompt in prompts for note in prompt.notes] + [model.doubt]
            if self._beside_a_job:
                notes.append("Another job has the device, so this is answered beside it, on the CPU.")
            yield [Chunk(kind="note", text=note) for note in notes if note]
            self._line.append(caller := _Caller(model))
            try:
                yield from self._wait_for_a_turn(caller)
                yield from self._load(model)
                asked = enumerate(prompt for prompt in prompts for _ in range(question.n))
                yield from self._write(
                    caller, [ChoiceWriter(index, question, one, model) for index, one in asked]
                )
            finally:
                self._line.remove(caller)
        except torch.OutOfMemoryError:
            raise TuneloftError(OUT_OF_MEMORY) from None
        except (OSError, ValueError):
            # Files have moved or gone, so what was read of them is out of date.
            self._of_run.cache_clear()
            if isinstance(question.source, Path) and not question.source.exists():
                raise InputError(GONE) from None
            raise

    def _find(self, question: AnyQuestion) -> abc.Generator[Round, None, ServedModel]:
        source = question.source
        if not isinstance(source, UntrainedModel):
            return self._of_run(source, question.tuned, (source / FILE_NAME).stat().st_mtime_ns)
        if source.name not in self._untrained:
            doing = [f"Looking for {source.name}"]

            def progress(stage: str, done: int, total: int) -> None:
                doing[0] = f"{stage}: {size(done)} of {size(total)}"

            found = yield from self._aside(lambda: find_model(source.name), doing)
            self._check_room(model := ServedModel.untrained(found))
            yield from self._aside(lambda: download_weights(found, progress), doing)
            self._untrained.setdefault(source.name, model)
        return self._untrained[source.name]

    def _read_run(self, source: Path, tuned: bool, _written_at: int) -> ServedModel:
        model = ServedModel.of_run(source, tuned)
        return model.on_the_cpu() if self._beside_a_job else model

    def _aside(self, work: Callable[[], Result], doing: list[str]) -> abc.Generator[Round, None, Result]:
        """The network is waited for in a thread, so that others' answers go on."""
        future: Future[Result] = self._downloads.submit(work)
        told = None
        while wait([future], timeout=0 if self._line else POLL_SECONDS).not_done:
            news, told = doing[0] != told, doing[0]
            yield [_status(told)] if news else []
        return future.result()

    def _wait_for_a_turn(self, caller: _Caller) -> Iterator[Round]:
        """Nobody passes a caller who waits for another model, or a busy one would keep it out for ever."""
        news: Round = [_status("Waiting for another model's answer to end")]
        while any(
            one.model.fitting != caller.model.fitting for one in self._line[: self._line.index(caller)]
        ):
            yield news
            news = []

    def _load(self, model: ServedModel) -> Iterator[Round]:
        """Between a status and the work, another caller of the same model may do it, or fail at it."""
        if model.weights != self._loaded.weights:
            yield [_status(f"Loading {model.recipe.model}")]
            self._load_weights(model)
        if model.adapter not in (None, self._loaded.adapter):
            yield [_status("Putting the adapter on")]
            self._load_weights(model)
        if model.fitting != self._fitted:
            self._fit(model)

    def _load_weights(self, model: ServedModel) -> None:
        if model.weights != self._loaded.weights:
            model.confirm_base()
            self._drop()
            self._check_room(model)
            self._loaded.load(model.weights)

    def _fit(self, model: ServedModel) -> None:
        loaded = self._loaded
        self._close_scheduler()
        try:
            # Added tokens get their first embeddings at random.
            torch.manual_seed(model.recipe.seed)
            loaded.fit(model.adapter, model.vocabulary_size)
        except Exception:
            # Half an adapter would spoil the answers of every run on this base.
            self._drop()
            raise
        generator = Generator(loaded.model, DTYPES[model.weights.precision], model.stop_ids, self._tell)
        self._scheduler, self._fitted = generator.scheduler(), model.fitting

    def _check_room(self, model: ServedModel) -> None:
        """A process that runs out of RAM is killed, and training might be the one."""
        if torch.cuda.is_available() or (model.manifest and not self._beside_a_job):
            return
        if self._beside_a_job and model.weight_bytes > MOST_BYTES_BESIDE:
            raise DeviceBusyError("This model is too large to answer beside it.")
        if (needed := model.weights.bytes_needed(plainly=False)) > RAM_SHARE * (free := cpu().free_bytes):
            lack = f"On the CPU this model's weights take {size(needed)}, and {size(free)} of RAM is free."
            raise DeviceBusyError(lack) if self._beside_a_job else InputError(f"{lack} Choose a smaller one.")

    def _drop(self) -> None:
        self._close_scheduler()
        self._loaded.drop()

    def _close_scheduler(self) -> None:
        if self._scheduler:
            self._scheduler.close()
        self._scheduler = self._fitted = None

    def _tell(self, note: str) -> None:
        for caller in set(self._callers.values()):
            caller.notes.append(note)

    def _write(self, caller: _Caller, choices: list[ChoiceWriter]) -> Iterator[Round]:
        scheduler, unfinished = self._scheduler, {choice.request: choice for choice in choices}
        assert scheduler
        try:
            for request in unfinished:
                scheduler.submit(request)
                self._callers[request] = caller
            # No step yet, so that prompts which came together are read together.
            yield [_status("Answering")]
            while unfinished:
                if not (caller.events or caller.failure):
                    self._step(scheduler)
                replies: Round = [Chunk(kind="note", text=caller.notes.pop()) for _ in caller.notes[:]]
                while caller.events:
                    if choice := unfinished.get((event := caller.events.popleft()).request):
                        replies += choice.take(event)
                        if choice.has_ended:
                            scheduler.cancel(unfinished.pop(event.request).request)
                yield replies
                if unfinished and caller.failure:
                    raise caller.failure
        finally:
            for choice in choices:
                scheduler.cancel(choice.request)
                self._callers.pop(choice.request, None)

    def _step(self, scheduler: BatchScheduler) -> None:
        try:
            for event in scheduler.step():
                self._callers[event.request].events.append(event)
        except Exception as error:
            # The scheduler has dropped every request.
            for caller in self._callers.values():
                caller.failure = error


def _status(text: str) -> Chunk:
    return Chunk(kind="status", text=text)
