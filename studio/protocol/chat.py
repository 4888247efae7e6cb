"""What passes over the chat worker's socket: one question as a line of JSON, then lines of the reply."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StringConstraints,
    Tag,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..data.examples.mapping import MappingError, Template
from ..data.examples.messages import BadRow, read_messages
from ..data.limits import MAX_MESSAGES
from ..data.table import is_too_deep
from ..errors import DeviceBusyError, InputError, TuneloftError
from .chat_images import with_images_as_text
from .tool_use import MAX_TOOLS, ToolOffer, check_tools, schema_of

MAX_CHARACTERS = 2 * 2**20
MAX_STOPS = 16
MAX_CHOICES = 128
MAX_PROMPTS = 256
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
# About two billion weights in 16 bits. A CPU writes a few tokens a second with those.
MOST_BYTES_BESIDE = 4.6e9
# A constraint also makes pydantic refuse text that is not valid Unicode, which JSON can carry.
StopText = Annotated[str, StringConstraints(min_length=1, max_length=1000)]
PromptText = Annotated[str, StringConstraints(min_length=0)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
FinishReason = Literal["stop", "length", "tool_calls"]


def _as_json_holds_it(value: Any) -> Any:
    if is_too_deep([value]):
        raise ValueError("This is nested too deeply. Flatten it")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ValueError("The text holds half of a surrogate pair. Send valid Unicode") from None
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity. Send a number or null") from None
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_as_json_holds_it)]


class SamplingSettings(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float = Field(1.0, ge=0, le=2, description="0 always takes the likeliest token.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0, le=1_000_000, description="0 for no limit.")
    max_tokens: int | None = Field(None, ge=1, description="By default the run's maximum length.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[StopText] = Field([], max_length=MAX_STOPS)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)


class Conversation(SamplingSettings):
    """Messages, and how to answer them. Tools and formats are as OpenAI's protocol has them."""

    messages: list[JsonObject] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[JsonObject] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[Any, AfterValidator(_as_json_holds_it)] = "auto"
    parallel_tool_calls: bool = True
    response_format: JsonObject = {"type": "text"}

    @field_validator("messages")
    @classmethod
    def _can_be_read(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Here, so that a mistake is refused before any model is loaded."""
        try:
            turns = read_messages(with_images_as_text(messages, lambda _: "an image"))
        except BadRow as mistake:
            raise ValueError(str(mistake).removesuffix(".")) from None
        if not any(turn["role"] != "system" for turn in turns):
            raise ValueError("There is nothing to answer. Add a message with the role user")
        return messages

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        check_tools(tools)
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _names_a_tool(cls, choice: Any, others: ValidationInfo) -> Any:
        if "tools" in others.data:
            ToolOffer.of(others.data["tools"], choice)
        return choice

    @field_validator("response_format")
    @classmethod
    def _is_known(cls, format: dict[str, Any]) -> dict[str, Any]:
        schema_of(format)
        return format

    @model_validator(mode="after")
    def _is_not_too_long(self) -> Self:
        """The limit on a chat's body has room for images. So much text would keep the worker from others."""
        messages = with_images_as_text(self.messages, lambda _: "")
        if len(json.dumps([messages, self.tools, self.response_format], ensure_ascii=False)) > MAX_CHARACTERS:
            raise ValueError(f"The text is over the limit of {MAX_CHARACTERS:,} characters. Shorten it")
        return self

    @property
    def offer(self) -> ToolOffer:
        return ToolOffer.of(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def has_system_message(self) -> bool:
        """An empty one counts: it asks for none."""
        first = read_messages(with_images_as_text(self.messages[:1], lambda _: "an image"))
        return not first or first[0]["role"] == "system"


class Continuation(SamplingSettings):
    """Texts or token ids to go on from, with no chat template."""

    prompts: list[PromptText | list[TokenId]] = Field(min_length=1, max_length=MAX_PROMPTS)
    max_tokens: int | None = Field(16, ge=0)
    # Each answer starts with its prompt, whose tokens are scored too.
    echo: bool = False


class UntrainedModel(BaseModel, frozen=True):
    # A Hub id or a folder.
    name: str


class Addressed(BaseModel):
    """Who is asked, and for how much."""

    # A run's result or one of its checkpoints, unless the model has no run.
    source: Path | UntrainedModel
    # False asks the run's model as it was before training.
    tuned: bool
    # Of the base's weights. 0 where only the worker can find out.
    weight_bytes: int = 0
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    # How many of the likeliest tokens to give beside each token's own score. None for no scores.
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)


class Question(Conversation, Addressed):
    @property
    def choices(self) -> int:
        return self.n


class TextQuestion(Continuation, Addressed):
    @property
    def choices(self) -> int:
        """The first prompt's come first."""
        return self.n * len(self.prompts)


AnyQuestion = Question | TextQuestion
QUESTIONS: TypeAdapter[AnyQuestion] = TypeAdapter(
    Annotated[
        Annotated[Question, Tag("chat")] | Annotated[TextQuestion, Tag("text")],
        Discriminator(lambda sent: "text" if "prompts" in sent else "chat"),
    ]
)


class OfChoice(BaseModel):
    # Which of the question's answers it belongs to.
    choice: int = Field(default=0, exclude_if=lambda choice: not choice)


class Chunk(OfChoice):
    """`status` says what is being waited for, and `note` is for the user to read. The rest is the model's."""

    kind: Literal["status", "note", "text", "reasoning"]
    text: str


class ToolCall(OfChoice):
    kind: Literal["call"] = "call"
    name: str
    arguments: dict[str, Any]


class ScoredToken(BaseModel):
    # In UTF-8, since a token may be part of a character.
    spelling: list[int]
    # None for a prompt's first token, which nothing predicts.
    logprob: float | None
    top: list["ScoredToken"] = []


class Logprobs(OfChoice):
    kind: Literal["logprobs"] = "logprobs"
    tokens: list[ScoredToken]


class Done(OfChoice):
    kind: Literal["done"] = "done"
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    seconds: float


class Refusal(BaseModel):
    kind: Literal["error"] = "error"
    text: str
    bad_input: bool = False
    # The model is too large to answer beside the job that has the device.
    needs_device: bool = Field(default=False, exclude_if=lambda needs: not needs)

    @classmethod
    def of(cls, error: TuneloftError) -> Self:
        bad_input, needs_device = isinstance(error, InputError), isinstance(error, DeviceBusyError)
        return cls(text=str(error), bad_input=bad_input, needs_device=needs_device)

    @property
    def error(self) -> TuneloftError:
        if self.needs_device:
            return DeviceBusyError(self.text)
        return InputError(self.text) if self.bad_input else TuneloftError(self.text)


AnswerPart = Chunk | ToolCall | Logprobs | Done
Reply = AnswerPart | Refusal
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


def fixed_text(template: str | None) -> str | None:
    """What a recipe's template gave for every row, or None if it was filled from columns."""
    try:
        return Template("system", template, columns=[]).fill({}) if template and template.strip() else None
    except MappingError:
        return None
