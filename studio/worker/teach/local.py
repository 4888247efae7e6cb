"""A teacher on this machine: a finished run, a Hub model or a folder, through the generator."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from ...data.examples.messages import BadRow
from ...data.tokens.chat_template import ChatTemplate
from ...endpoints import Reply
from ...errors import InputError
from ...models.bases import base_folder
from ...models.snapshots import download_weights, find_model
from ...protocol.chat import fixed_text
from ...protocol.manifest import Manifest
from ...protocol.specs import GenerateSpec, Progress
from ..generate.generator import Generator, Sampling, stop_ids_of
from ..generate.json_grammar import JsonGrammar
from ..generate.requests import GenerationRequest
from ..generate.rollouts import text_of
from ..generate.scheduler import BatchScheduler, context_of
from ..model.inference import InferenceModel, Weights
from ..model.memory import out_of_memory_means, retry_with_less
from ..model.precision import DTYPES, native_precision
from .interface import Drop, Topic
from .journal import Journal, JournalEntry, Key

TOO_LARGE = (
    "The GPU ran out of memory. Choose a smaller teacher or fewer max_tokens, or serve it at an address."
)
# A process that runs out of RAM is killed, and cannot try again with less.
CPU_BATCH = 8


class _Answer(NamedTuple):
    key: Key
    asked_at: float
    ids: list[int]


class LocalWriter:
    """It loads at the first request, so a job that has all its replies loads nothing."""

    def __init__(
        self,
        spec: GenerateSpec,
        schema: dict[str, Any] | None,
        journal: Journal,
        tell: Callable[[str], None],
        progress: Progress,
    ) -> None:
        self._spec, self._schema, self._journal = spec, schema, journal
        self._tell, self._progress = tell, progress
        self._asked: dict[Key, Topic] = {}
        self._unanswered: dict[Key, list[int]] = {}
        self._writing: dict[GenerationRequest, _Answer] = {}
        self._batch = spec.settings.at_once
        if not (torch.cuda.is_available() or spec.settings.concurrency):
            self._batch = CPU_BATCH
        self._scheduler: BatchScheduler
        self._is_loaded = False
        self._system: str | None = None

    def ask(self, topic: Topic, sample: int) -> None:
        self._asked[topic.row, sample] = topic

    @out_of_memory_means(TOO_LARGE)
    def collect(self) -> dict[Key, Drop | None]:
        if not self._is_loaded:
            self._load()
        asked, self._asked = self._asked, {}
        refused: dict[Key, Drop | None] = {}
        for key, topic in asked.items():
            if isinstance(prompt := self._prompt(topic), Drop):
                refused[key] = prompt
            else:
                self._unanswered[key] = prompt
        return refused or dict.fromkeys(retry_with_less(self._go_on, self._halve_the_batch))

    def _go_on(self) -> list[Key]:
        """Until some replies have ended."""
        if not self._scheduler.busy:
            # After a lack of memory, the unanswered start again.
            self._writing = {}
        begun = {answer.key for answer in self._writing.values()}
        for key, prompt in self._unanswered.items():
            if key not in begun:
                self._submit(key, prompt)
        ended: list[Key] = []
        while not ended:
            for event in self._scheduler.step():
                assert event.token is not None
                self._writing[event.request].ids.append(event.token)
                if event.finish:
                    ended.append(self._keep(self._writing.pop(event.request)))
        return ended

    def _submit(self, key: Key, prompt: list[int]) -> None:
        settings = self._spec.settings
        request = GenerationRequest(
            prompt,
            min(settings.max_tokens, self._context - len(prompt)),
            Sampling(settings.temperature),
            constraint=self._grammar.matcher() if self._grammar else None,
        )
        self._scheduler.submit(request)
        self._writing[request] = _Answer(key, time.time(), [])

    def _halve_the_batch(self) -> bool:
        self._batch = min(self._batch, len(self._unanswered)) // 2
        if self._batch:
            self._tell(f"The GPU ran out of memory, so the teacher's batch is now {self._batch}.")
            self._scheduler = self._generator.scheduler(self._batch, keeps_cache=True)
        return self._batch > 0

    def _load(self) -> None:
        loaded = InferenceModel()
        stops = self._load_run(loaded, self._spec.weights) if self._spec.weights else self._load_model(loaded)
        model, weights = loaded.model, loaded.weights
        assert weights
        self._context = context_of(model)
        self._generator = Generator(model, DTYPES[weights.precision], stop_ids_of(model, stops), self._tell)
        self._scheduler = self._generator.scheduler(self._batch, keeps_cache=True)
        self._grammar = None
        try:
            if self._schema is not None:
                self._grammar = JsonGrammar(self._schema, self._tokenizer, self._generator.stop_ids)
        except ValueError as error:
            self._tell(f"The teacher cannot be held to the schema ({error}). Misfits are dropped.")
        self._is_loaded = True

    def _load_run(self, loaded: InferenceModel, result: Path) -> list[int]:
        manifest = Manifest.load(result)
        adapter = None if manifest.method == "full" else result
        self._read_tokenizer(result, manifest.recipe.trust_remote_code)
        self._system = fixed_text(manifest.recipe.system or "")
        folder = base_folder(manifest, self._progress) if adapter else result
        self._progress(f"Loading {self._spec.teacher}", 0, 0)
        loaded.load(Weights.of(manifest, folder, adapter))
        # Added tokens get their first embeddings at random.
        torch.manual_seed(manifest.recipe.seed)
        loaded.fit(adapter, manifest.vocabulary_size)
        return manifest.stop_token_ids

    def _load_model(self, loaded: InferenceModel) -> list[int]:
        found = find_model(self._spec.settings.teacher.model)
        self._read_tokenizer(found.snapshot.path, trust_remote_code=False)
        download_weights(found, self._progress)
        self._progress(f"Loading {self._spec.teacher}", 0, 0)
        loaded.load(Weights(found.snapshot.path, native_precision(), frozenset(), trust_remote_code=False))
        return [self._tokenizer.convert_tokens_to_ids(self._template.stop)]

    def _read_tokenizer(self, folder: Path, trust_remote_code: bool) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{self._spec.teacher} has no chat template, so it takes no instructions. "
                "Choose its Instruct version as the teacher."
            )
        self._template = ChatTemplate(self._tokenizer)

    def _prompt(self, topic: Topic) -> list[int] | Drop:
        messages = topic.messages
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        try:
            text = self._template.request(messages, topic.tools)
        except BadRow as refusal:
            return Drop(topic.row, "refused", str(refusal))
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        if len(ids) >= self._context:
            return Drop(
                topic.row, "refused", f"It has {len(ids):,} tokens, and the context {self._context:,}."
            )
        return ids

    def _keep(self, written: _Answer) -> Key:
        (key, asked_at, answer), stops = written, self._generator.stop_ids
        prompt = self._unanswered.pop(key)
        reply = Reply(
            text=text_of(self._tokenizer, answer, stops),
            cut_off=answer[-1] not in stops,
            prompt_tokens=len(prompt),
            completion_tokens=len(answer),
        )
        seconds = time.time() - asked_at
        self._journal.add(
            JournalEntry(row=key[0], sample=key[1], reply=reply, asked_at=asked_at, seconds=seconds)
        )
        return key
