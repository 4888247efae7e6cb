"""A teacher on this machine: a finished run, a Hub model or a folder, through the generator."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher

from ...data.examples.messages import BadRow
from ...errors import InputError
from ...models.snapshots import download_weights, find_model
from ...openai_client import EndpointReply
from ...protocol.chat import Chunk, ToolCall, fixed_text
from ...protocol.specs import GenerateSpec, Progress
from ...protocol.tool_use import ToolOffer
from ..generate.chat.grammar import SPACING
from ..generate.chat.reading import ReplyReader
from ..generate.chat.served import ServedModel
from ..generate.generator import Generator, text_of
from ..generate.requests import GenerationRequest, Sampling
from ..generate.scheduler import BatchScheduler
from ..model.inference import InferenceModel
from ..model.memory import out_of_memory_means, retry_with_less
from ..model.precision import DTYPES
from .interface import Drop, Topic
from .journal import Journal, JournalEntry, Key

TOO_LARGE = (
    "The GPU ran out of memory. Choose a smaller teacher or fewer max_tokens, or serve it at an address."
)
# A process that runs out of RAM is killed, and cannot try again with less.
CPU_BATCH = 8


class _Prompt(NamedTuple):
    text: str
    ids: list[int]
    offer: ToolOffer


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
        self._unanswered: dict[Key, _Prompt] = {}
        self._writing: dict[GenerationRequest, _Answer] = {}
        self._batch = spec.settings.at_once
        if not (torch.cuda.is_available() or spec.settings.concurrency):
            self._batch = CPU_BATCH
        self._scheduler: BatchScheduler
        self._is_loaded = False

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
                self._submit(key, prompt.ids)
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
            min(settings.max_tokens, self._teacher.context - len(prompt)),
            Sampling(settings.temperature),
            constraint=self._matcher.deep_copy() if self._matcher else None,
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
        self._teacher = teacher = self._find()
        self._progress(f"Loading {self._spec.teacher}", 0, 0)
        loaded = InferenceModel()
        loaded.load(teacher.weights)
        # Added tokens get their first embeddings at random.
        torch.manual_seed(teacher.recipe.seed)
        loaded.fit(teacher.adapter, teacher.vocabulary_size)
        dtype = DTYPES[teacher.weights.precision]
        self._generator = Generator(loaded.model, dtype, teacher.stop_ids, self._tell)
        self._scheduler = self._generator.scheduler(self._batch, keeps_cache=True)
        self._matcher = None if self._schema is None else self._matcher_for(self._schema)
        self._is_loaded = True

    def _find(self) -> ServedModel:
        """A model that cannot teach is refused before its weights are downloaded."""
        found = None
        if self._spec.weights:
            teacher = ServedModel.of_run(self._spec.weights, True, self._progress)
        else:
            teacher = ServedModel.untrained(found := find_model(self._spec.settings.teacher.model))
        if not teacher.template:
            raise InputError(
                f"{self._spec.teacher} has no chat template, so it takes no instructions. "
                "Choose its Instruct version as the teacher."
            )
        if found:
            download_weights(found, self._progress)
        return teacher

    def _matcher_for(self, schema: dict[str, Any]) -> LLMatcher | None:
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, SPACING)
            matcher = LLMatcher(self._teacher.vocabulary, grammar, log_level=0)
        except InputError:
            problem = "llguidance cannot read its tokenizer"
        except ValueError as error:
            problem = str(error)
        else:
            if not matcher.is_error():
                return matcher
            problem = matcher.get_error().partition("\n")[0]
        self._tell(f"The teacher cannot be held to the schema ({problem}). Misfits are dropped.")
        return None

    def _prompt(self, topic: Topic) -> _Prompt | Drop:
        teacher, messages = self._teacher, topic.messages
        assert teacher.template
        if (system := fixed_text(teacher.recipe.system)) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        try:
            text = teacher.template.request(messages, topic.tools)
        except BadRow as refusal:
            return Drop(topic.row, "refused", str(refusal))
        ids: list[int] = teacher.tokenizer.encode(text, add_special_tokens=False)
        if len(ids) >= teacher.context:
            detail = f"It has {len(ids):,} tokens, and the context {teacher.context:,}."
            return Drop(topic.row, "refused", detail)
        return _Prompt(text, ids, _offer_of(topic.tools or []))

    def _keep(self, answer: _Answer) -> Key:
        (row, sample), reply = answer.key, self._reply(self._unanswered.pop(answer.key), answer.ids)
        seconds = time.time() - answer.asked_at
        self._journal.add(
            JournalEntry(row=row, sample=sample, reply=reply, asked_at=answer.asked_at, seconds=seconds)
        )
        return answer.key

    def _reply(self, prompt: _Prompt, ids: list[int]) -> EndpointReply:
        """With reasoning and calls apart, as a server gives them: each family marks those in its own way."""
        teacher = self._teacher
        reply = EndpointReply(
            text=text_of(teacher.tokenizer, ids, teacher.stop_ids),
            cut_off=ids[-1] not in teacher.stop_ids,
            prompt_tokens=len(prompt.ids),
            completion_tokens=len(ids),
        )
        # Held to a schema, it is JSON from its first token, even where the prompt has opened a thought.
        if teacher.form and not self._matcher:
            parts = list(ReplyReader(teacher.form, prompt.text, prompt.offer).add(reply.text, is_last=True))
            reply.text, reply.reasoning = (
                "".join(part.text for part in parts if isinstance(part, Chunk) and part.kind == kind)
                for kind in ("text", "reasoning")
            )
            reply.tool_calls = [
                {"name": part.name, "arguments": json.dumps(part.arguments)}
                for part in parts
                if isinstance(part, ToolCall)
            ]
        return reply


def _offer_of(tools: list[Any]) -> ToolOffer:
    """Not `ToolOffer.of`: a dataset's tools are often looser than the API allows."""
    functions = [tool["function"] for tool in tools if isinstance(tool["function"], dict)]
    schemas = {str(one.get("name")): one.get("parameters") for one in functions}
    return ToolOffer(tools, {name: one if isinstance(one, dict) else {} for name, one in schemas.items()})
