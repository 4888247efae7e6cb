"""From a question to the ids that training would have given it, and to what its answers are held to."""

from dataclasses import dataclass, field

from llguidance import LLMatcher

from ....data.examples.messages import BadRow, Message, read_messages
from ....data.tokens.pieces import Part, missing, pieces_of
from ....data.tokens.tokenizer import added_bos
from ....errors import InputError
from ....protocol.chat import AnyQuestion, Question, TextQuestion, fixed_text
from ....protocol.chat_images import with_images_as_text
from ....protocol.tool_use import ToolOffer, schema_of
from ...vision.source import RowImage
from .grammar import ReplyGrammar
from .images import SentImages
from .served import ServedModel

NO_TOOLS = ToolOffer([], {})
_LEFT_OUT: dict[Part, str] = {
    "system": "the system prompt out. Put it in the message.",
    "call": "the conversation's earlier tool calls out.",
    "tool": "the tools' results out. Put them in a user's message.",
}


@dataclass
class PreparedPrompt:
    ids: list[int]
    text: str
    # Of the answer, within the context.
    max_tokens: int
    # The answer goes on from the text, and is no chat reply.
    continues: bool
    offer: ToolOffer = NO_TOOLS
    # To be copied for each answer.
    matcher: LLMatcher | None = None
    notes: list[str] = field(default_factory=list)
    images: tuple[RowImage, ...] = ()


def prompts_for(question: AnyQuestion, model: ServedModel) -> list[PreparedPrompt]:
    if isinstance(question, TextQuestion):
        return [_continuing(prompt, question, model) for prompt in question.prompts]
    notes: list[str] = []
    offer, sent = _usable(question.offer, model, notes), SentImages()
    messages = read_messages(with_images_as_text(question.messages, sent.mark_for))
    if sent.contents:
        model.accept_images()
        if model.manifest and not model.manifest.image_probes and question.tuned:
            notes.append("This run was trained on text alone.")
    if model.template:
        text = _rendered(_with_system(messages, question, model, notes), offer, model, notes)
        ids = model.tokenizer.encode(text, add_special_tokens=False)
        prompt = PreparedPrompt(ids, text, _limit(ids, question, model), continues=False, offer=offer)
        prompt.images = sent.in_prompt(model, messages, ids)
    else:
        prompt = _continuing("".join(message["content"] for message in messages), question, model)
        notes.append("This model has no chat template, so it continues the messages as one text.")
    prompt.notes, prompt.matcher = notes, _matcher(question, prompt, model)
    return [prompt]


def _continuing(prompt: str | list[int], question: AnyQuestion, model: ServedModel) -> PreparedPrompt:
    tokenizer = model.tokenizer
    if isinstance(prompt, str):
        own, bos = tokenizer.encode(prompt, add_special_tokens=False), added_bos(tokenizer)
        text, ids = prompt, own if own[:1] == bos else bos + own
    elif max(prompt, default=0) >= len(tokenizer):
        raise InputError(
            f"The prompt has the token {max(prompt):,}, and this model's end at {len(tokenizer) - 1:,}. "
            "Use its own tokenizer, or send text."
        )
    else:
        text, ids = tokenizer.backend_tokenizer.decode(prompt, skip_special_tokens=False), prompt
    return PreparedPrompt(ids, text, _limit(ids, question, model), continues=True)


def _limit(ids: list[int], question: AnyQuestion, model: ServedModel) -> int:
    wanted = model.recipe.max_length if question.max_tokens is None else question.max_tokens
    if not ids:
        raise InputError("The prompt is empty. Give the model some text to continue.")
    if len(ids) + min(wanted, 1) > model.context:
        what = "conversation" if isinstance(question, Question) else "prompt"
        raise InputError(
            f"The {what} has {len(ids):,} tokens, and this model's context holds {model.context:,} with "
            "the answer. Shorten it, or start a new one."
        )
    return min(wanted, model.context - len(ids))


def _usable(offer: ToolOffer, model: ServedModel, notes: list[str]) -> ToolOffer:
    if not offer.tools:
        return offer
    calls, lists = (model.form.calls, model.form.lists_tools) if model.form else (None, False)
    fix = "Use a model that knows tools, or train this one on calls with `chat_template: qwen2.5`."
    if offer.required and not calls:
        raise InputError(f"A call is required, but this model's chat template has no way to write one. {fix}")
    if not (calls or lists):
        notes.append(f"This model's chat template has no place for tools, so they were ignored. {fix}")
        return NO_TOOLS
    if not lists:
        notes.append(
            "This model's chat template does not list the tools. Describe them in the system prompt."
        )
    return offer


def _with_system(
    messages: list[Message], question: Question, model: ServedModel, notes: list[str]
) -> list[Message]:
    template = model.recipe.system
    if not (template and template.strip()) or question.has_system_message:
        return messages
    if system := fixed_text(template):
        return [{"role": "system", "content": system}, *messages]
    notes.append(
        f"This run was trained with a system prompt filled from columns: {template[:500]}\n"
        "Send one like it, or the answers may be worse than the verdict's."
    )
    return messages


def _rendered(messages: list[Message], offer: ToolOffer, model: ServedModel, notes: list[str]) -> str:
    assert model.template
    try:
        text = model.template.render(model.template.fit(messages), offer.tools or None, asking=True)
    except BadRow as refusal:
        raise InputError(
            f"{refusal} Change the {'messages or the tools' if offer.tools else 'messages'}."
        ) from None
    pieces = (piece for message in messages for piece in pieces_of(message, is_trained=False))
    lost = missing((piece for piece in pieces if piece[0] in _LEFT_OUT), text)
    notes += [
        f"This model's chat template leaves {words}" for part, words in _LEFT_OUT.items() if part in lost
    ]
    return text


def _matcher(question: Question, prompt: PreparedPrompt, model: ServedModel) -> LLMatcher | None:
    schema, offer = schema_of(question.response_format), prompt.offer
    if schema is None and not offer.required:
        return None
    special = model.special_tokens
    try:
        grammar = ReplyGrammar(model.form, special, prompt.text, schema, offer).lark
    except (TypeError, ValueError, AttributeError):
        problem = "they are no JSON schema"
    else:
        matcher = LLMatcher(model.vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if not matcher.is_error():
            return matcher
        problem = matcher.get_error().partition("\n")[0][:300]
    parts = ["the schema"] * (not offer.required) + ["the tools' parameters"] * bool(offer.callable)
    raise InputError(
        f"The model cannot be held to {' and '.join(parts)}: {problem}. Change or remove that part."
    )
