"""A converter makes an example from the cells of one row, each known by the part that it plays."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any

from ...grading.calls import turn_as_text
from ..table import Cells, cell_text, fold
from .messages import (
    BadRow,
    Message,
    Remarks,
    answer_text,
    as_context,
    check_conversation,
    has_reasoning,
    is_blank,
    is_conversation,
    is_turn,
    parse_cell,
    read_messages,
    read_open_transcript,
    read_system,
    read_tool_calls,
    read_tools,
    read_transcript,
    read_turns_or_text,
    unpacked,
)

# The keys of an object that holds a whole exchange, by role.
_EXCHANGE = {
    "system": ("system",),
    "user": ("human", "user", "input", "question", "query", "prompt", "instruction"),
    "assistant": ("assistant", "gpt", "bot", "output", "answer", "response", "completion"),
}
_EXCHANGE_ROLES = {key: role for role, keys in _EXCHANGE.items() for key in keys}


class Converter(ABC):
    """A new layout needs only `turns`. There is an `as_` method for each `Task.example_kind`.

    Look a part up only to use it: the user is told of each column that was never looked up.
    """

    def __init__(self, parts: Cells, templated: Container[str], cells: Cells) -> None:
        """`parts` are cells by what they are, such as "prompt". A template has filled the `templated`."""
        self.parts, self.templated, self.cells = parts, templated, cells
        self.remarks: Remarks = set()

    @abstractmethod
    def turns(self) -> list[Message]: ...

    def paragraphs(self) -> list[Any]:
        return [turn["content"] for turn in self.turns()]

    def as_text(self) -> dict[str, Any]:
        if not (text := _joined(*self.paragraphs())):
            raise BadRow("The text is empty.")
        return {"text": text}

    def as_conversation(self) -> dict[str, Any]:
        messages = self._with_system(self.turns())
        check_conversation(messages)
        return self._with_tools(messages, messages=messages)

    def as_feedback(self) -> dict[str, Any]:
        """The mapper adds the row's thumb."""
        return self.as_conversation()

    def as_prompt(self) -> dict[str, Any]:
        """Everything before the last answer. That answer, if there is one, is only for rewards to read."""
        turns, answer = self._prompt_and_answer()
        turns = self._with_system(turns)
        if not turns or turns[-1]["role"] in ("system", "assistant") or not turns[-1]["content"].strip():
            raise BadRow("The prompt is empty.")
        reference = answer if answer.strip() else None
        return self._with_tools(turns, messages=turns, answer=reference, columns=self.cells)

    def _prompt_and_answer(self) -> tuple[list[Message], str]:
        turns = self.turns()
        reply = turn_as_text(turns.pop()) if turns and turns[-1]["role"] == "assistant" else ""
        return turns, self._reference() or reply

    def _reference(self) -> str:
        """The short answer, where a row has one beside its worked solution."""
        if "answer" in self.templated:
            return str(self.parts["answer"] or " ")
        reference = self.parts.get("reference")
        # verl keeps it in an object.
        if isinstance(wrapper := unpacked(reference), dict) and "ground_truth" in wrapper:
            reference = wrapper["ground_truth"]
        return "" if is_blank(reference) else answer_text(reference)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        has_own = bool(messages) and messages[0]["role"] == "system"
        if (has_own and "system" not in self.templated) or is_blank(system := self.parts.get("system")):
            return messages
        text = system if "system" in self.templated else read_system(system)
        if has_own and messages[0]["content"] != text:
            self.remarks.add("The system template replaces a system turn")
        return [{"role": "system", "content": text}, *messages[has_own:]]

    def _with_tools(self, turns: list[Message], /, **example: Any) -> dict[str, Any]:
        tools = read_tools(self._tools())
        if tools and turns[0]["role"] == "system" and all(_names(turns[0]["content"], t) for t in tools):
            self.remarks.add("The system prompt lists the tools itself, so they are not given a second time")
            return example
        return example | {"tools": tools} if tools else example

    def _tools(self) -> Any:
        return self.parts.get("tools")

    def _messages(self, value: Any) -> list[Message]:
        return [one for turn in read_messages(value, self.remarks) for one in _without_result_tags(turn)]


class ConversationConverter(Converter):
    """A list of turns or of exchanges. The last answer may have a column of its own."""

    def turns(self) -> list[Message]:
        turns = self._conversation()
        if turns and turns[-1]["role"] != "assistant" and not is_blank(answer := self.parts.get("answer")):
            turns += read_turns_or_text(answer, "assistant", self.remarks)
        return turns

    def _prompt_and_answer(self) -> tuple[list[Message], str]:
        turns = self._conversation()
        reply = turn_as_text(turns.pop()) if turns and turns[-1]["role"] == "assistant" else ""
        if reference := self._reference():
            return turns, reference
        return turns, reply if is_blank(answer := self.parts.get("answer")) else answer_text(answer)

    def _conversation(self) -> list[Message]:
        value = self.parts["conversation"]
        return self._messages(value if is_blank(value) else _spread(parse_cell(value, "conversation")))


class PairConverter(Converter):
    """A prompt and its answer. Plain text is read the same way, with whichever parts it has."""

    def turns(self) -> list[Message]:
        answer = self._answer()
        if "answer" not in self.templated and not has_reasoning(answer[0]):
            reasoning = self.parts.get("reasoning")
            answer[0] |= {} if is_blank(reasoning) else {"reasoning_content": _lines(reasoning)}
        return self._history() + as_context(self._request()) + answer

    def paragraphs(self) -> list[Any]:
        parts = ("system", "text", "prompt", "question", "context", "passage", "reasoning", "answer")
        cells = [self.parts.get(part) for part in parts]
        return [text for cell in cells for text in self._texts(cell)]

    def _prompt_and_answer(self) -> tuple[list[Message], str]:
        return self._history() + self._request(), self._reference() or self._answer()[-1]["content"]

    def _request(self) -> list[Message]:
        if "prompt" in self.templated:
            return [{"role": "user", "content": self.parts["prompt"]}]
        prompt = self.parts.get("prompt")
        turns = read_open_transcript(prompt) or read_turns_or_text(prompt, "user", self.remarks)
        if turns:
            question = cell_text(self.parts.get("question"))
            more: list[Any] = ["" if question.strip() in turns[-1]["content"] else question]
            more += [self.parts.get("context"), self.parts.get("passage")]
            if not all(map(is_blank, more)):
                turns[-1]["content"] = _joined(turns[-1]["content"], *more)
        return turns

    def _answer(self) -> list[Message]:
        answer = self.parts.get("answer")
        if "answer" in self.templated:
            return [{"role": "assistant", "content": answer}]
        # Beside turns, an empty list is no turns.
        is_none = answer == [] and isinstance(self.parts.get("prompt"), list)
        turns = [] if is_none else read_turns_or_text(answer, "assistant", self.remarks)
        return turns or [{"role": "assistant", "content": ""}]

    def _history(self) -> list[Message]:
        """Alpaca's earlier exchanges."""
        value = self.parts.get("history")
        history = [] if is_blank(value) else parse_cell(value, "history")
        return self._messages(_spread(history)) if history else []

    def _texts(self, cell: Any) -> list[Any]:
        return [turn["content"] for turn in self._messages(cell)] if is_conversation(cell) else [cell]

    def _tools(self) -> Any:
        # OpenAI's preference files keep them with the prompt's turns.
        wrapper = dict.get(self.parts, "prompt")
        return self.parts.get("tools") or (wrapper.get("tools") if isinstance(wrapper, dict) else None)


class LabelConverter(PairConverter):
    """An image and what it shows, with no question of its own."""

    question = "Which label fits this image?"

    def _request(self) -> list[Message]:
        if "prompt" in self.templated:
            return super()._request()
        self.remarks.add(f'No column asks anything, so the prompt is "{self.question}"')
        return [{"role": "user", "content": self.question}]


class CaptionConverter(LabelConverter):
    question = "Describe this image."


class CallConverter(PairConverter):
    """xLAM: a request, and the calls that answer it."""

    def _answer(self) -> list[Message]:
        if "answer" in self.templated:
            return super()._answer()
        calls = (
            {}
            if is_blank(given := unpacked(self.parts["answer"]))
            else {"tool_calls": read_tool_calls(given)}
        )
        return [{"role": "assistant", "content": "", **calls}]


class SpanConverter(PairConverter):
    """SQuAD: a question about a passage, and the spans of it that are accepted as the answer."""

    def _answer(self) -> list[Message]:
        if "answer" in self.templated:
            return super()._answer()
        answers = unpacked(self.parts["answer"])
        texts = answers.get("text") if isinstance(answers, dict) else None
        spans = list(map(cell_text, texts)) if isinstance(texts, list) else [cell_text(texts)]
        if len(set(spans)) > 1:
            self.remarks.add("Only the first of several accepted answers is used")
        return [{"role": "assistant", "content": next(iter(spans), "")}]


class PreferenceConverter(PairConverter):
    """A task that compares no answers takes the chosen one."""

    def turns(self) -> list[Message]:
        pair = self._pair()
        self.remarks.add("The rejected answer is not used by this task")
        return as_context(pair["prompt"]) + pair["chosen"]

    def paragraphs(self) -> list[Any]:
        return [turn["content"] for turn in self._side("chosen")]

    def as_conversation(self) -> dict[str, Any]:
        turns = self.turns()
        return self._with_tools(turns, messages=turns)

    def as_preference(self) -> dict[str, Any]:
        pair = self._pair()
        return self._with_tools(pair["prompt"] + pair["chosen"], **pair)

    def _prompt_and_answer(self) -> tuple[list[Message], str]:
        return Converter._prompt_and_answer(self)

    def _pair(self) -> dict[str, list[Message]]:
        chosen, rejected = self._side("chosen"), self._side("rejected")
        chosen, rejected = _after_prompt_of(rejected, chosen), _after_prompt_of(chosen, rejected)
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        repeated = [] if "prompt" in self.templated else chosen[:shared]
        prompt = self._with_system(repeated or self._history() + self._request())
        answers = {"chosen": chosen[shared:], "rejected": rejected[shared:]}
        for side, turns in answers.items():
            if not turns or turns[-1]["role"] != "assistant":
                raise BadRow(f"The {side} answer is missing.")
            check_conversation(prompt + turns)
        return {"prompt": prompt, **answers}

    def _side(self, side: str) -> list[Message]:
        value = self.parts[side] or ""
        return read_transcript(value) or read_turns_or_text(value, "assistant", self.remarks)


def _joined(*paragraphs: Any) -> str:
    return "\n\n".join(cell_text(value) for value in paragraphs if not is_blank(value))


def _lines(value: Any) -> str:
    return "\n".join(map(cell_text, value)) if isinstance(value, list) else cell_text(value)


def _names(system: str, tool: dict[str, Any]) -> bool:
    """Whether a system prompt holds a tool's definition, as Hermes' do."""
    name = tool["function"].get("name") if isinstance(tool["function"], dict) else None
    return bool(name and re.search(rf"""name["']\s*:\s*["']{re.escape(cell_text(name))}["']""", system))


def _without_result_tags(turn: Message) -> list[Message]:
    """Hermes wraps each result in the tags that a chat template puts around it too."""
    text = turn["content"].strip() if turn["role"] == "tool" else ""
    if not (text.startswith("<tool_response>") and text.endswith("</tool_response>")):
        return [turn]
    inside = text.removeprefix("<tool_response>").removesuffix("</tool_response>")
    return [
        turn | {"content": one.strip()} for one in re.split(r"</tool_response>\s*<tool_response>", inside)
    ]


def _after_prompt_of(other: list[Message], side: list[Message]) -> list[Message]:
    """ms-swift gives one side as a whole conversation, and the other as its last answer alone."""
    if not (other and side) or other[0]["role"] == "assistant" or side[0]["role"] != "assistant":
        return side
    asked = max((place for place, turn in enumerate(other, 1) if turn["role"] == "user"), default=0)
    return other[:asked] + side


def _spread(items: Any) -> Any:
    """Turns, from a list whose items may be exchanges: [prompt, answer], or an object that holds both."""
    if not isinstance(items, list):
        return items
    turns: list[Any] = []
    for item in items:
        if isinstance(item, list) and len(item) == 2:
            item = {"user": cell_text(item[0]), "assistant": cell_text(item[1])}
        turns += _exchange_turns(item) if is_exchange(item) else [item]
    return turns


def is_exchange(item: Any) -> bool:
    if not isinstance(item, dict) or {"role", "type"} & item.keys() or is_turn(item):
        return False
    return {"user", "assistant"} & {_EXCHANGE_ROLES.get(fold(key)) for key in item} != set()


def _exchange_turns(exchange: dict[str, Any]) -> list[Message]:
    rest = {fold(key): value for key, value in exchange.items()}
    turns = []
    for role, keys in _EXCHANGE.items():
        if key := next((key for key in keys if key in rest), None):
            turns.append({"role": role, "content": rest.pop(key)})
    # A flag is the answer's, and any other key is named as unused.
    return [*turns[:-1], rest | turns[-1]]
