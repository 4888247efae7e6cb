"""What is asked of the generator, and what it gives back for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..vision.source import RowImage

MOST_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """At temperature 0 the likeliest token is always taken."""

    temperature: float = 0.0
    top_p: float = 1.0
    # 0 for no limit.
    top_k: int = 0
    seed: int | None = None
    # Taken from the logit of a token that the answer already has: once, and for each time it has it.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)


GREEDY = Sampling()


class TokenConstraint(Protocol):
    """Follows one answer. llguidance's `LLMatcher` is one."""

    def compute_logit_bias(self) -> bytes:
        """A byte for each token of the tokenizer, which is zero if it cannot come next."""

    def consume_token(self, token: int, /) -> object: ...


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """One answer to write. It is equal only to itself, and serves as its own handle."""

    prompt: Sequence[int]
    # 0 only scores the prompt.
    max_tokens: int
    sampling: Sampling = GREEDY
    # None for the generator's own.
    stop_ids: frozenset[int] | None = None
    constraint: TokenConstraint | None = None
    # How many of the likeliest tokens to give with each one's score. None for no scores.
    top_logprobs: int | None = None
    score_prompt: bool = False
    # False for the base model under an adapter.
    adapter: bool = True
    # Those that the prompt has tokens for.
    images: Sequence["RowImage"] = ()


@dataclass(frozen=True)
class TokenScore:
    """Log-probabilities as the model gives them: before temperature, penalties and constraints."""

    logprob: float
    # Tokens with their log-probabilities, likeliest first.
    top: list[tuple[int, float]]


@dataclass(slots=True)
class TokenEvent:
    request: GenerationRequest
    # A stop token is given too. None only if `max_tokens` is 0.
    token: int | None
    # Set in a request's last event.
    finish: Literal["stop", "length"] | None = None
    # Under the distribution that the token was drawn from.
    sampled_logprob: float = 0.0
    score: TokenScore | None = None
    # With `score_prompt`, in the first event: for each token of the prompt but its first.
    prompt_scores: list[TokenScore] | None = None


class WrittenAnswer(NamedTuple):
    ids: list[int]
    sampled_logprobs: list[float]
