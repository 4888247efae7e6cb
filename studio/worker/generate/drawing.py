"""Draws each row's next token under its own settings, in fixed shapes, so that a CUDA graph can hold it.

The noise is a hash of the row's seed and the token's place in the answer. It does not depend on the batch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..engine.interface import UnsuitableError
from ..engine.packed.kernels import Kernels
from ..engine.packed.transfers import upload
from .requests import MOST_TOP_LOGPROBS, TokenScore
from .rows import ActiveRow

# A block of the vocabulary is drawn first, and then a token in it. That takes a hundredth of the noise.
BLOCK = 512
# A lower temperature is greedy: its logits are multiplied by so much that noise is lost in their rounding.
COLDEST, GREEDY_FACTOR = 1e-4, 2.0**60
SCORED_AT_A_TIME = 256
# SplitMix64's constants, as signed numbers.
_STRIDE, _MIXERS = -0x61C8864680B583EB, ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))


class Extras(NamedTuple):
    """Work that is left out unless some row asks for it."""

    biased: bool
    truncated: bool
    scored: bool

    @classmethod
    def of(cls, rows: Sequence[ActiveRow]) -> Self:
        samplings = [row.request.sampling for row in rows]
        return cls(
            any(row.needs_history or row.request.sampling.logit_bias for row in rows),
            any(one.temperature >= COLDEST and (one.top_k or one.top_p < 1) for one in samplings),
            any(row.request.top_logprobs is not None for row in rows),
        )


class Drawing:
    """For up to `size` rows. `load` fills its buffers, and a call reads nothing else of the host's."""

    def __init__(
        self, size: int, vocabulary: int, extras: Extras, device: torch.device, run: Kernels
    ) -> None:
        self._vocabulary, self._extras, self._run = vocabulary, extras, run
        self._settings = torch.zeros(size, 3, device=device)
        self._keys = torch.zeros(size, 1, dtype=torch.int64, device=device)
        self._bias = torch.zeros(size, vocabulary if extras.biased else 0, device=device)
        self._within = torch.arange(BLOCK, device=device)
        self._counters = torch.arange(BLOCK + -(-vocabulary // BLOCK), device=device) * _STRIDE

    def load(self, rows: Sequence[ActiveRow]) -> None:
        settings = np.ones(self._settings.shape, np.float32)
        settings[: len(rows)] = [
            (
                1 / one.temperature if one.temperature >= COLDEST else GREEDY_FACTOR,
                one.top_p,
                min(one.top_k or self._vocabulary, self._vocabulary),
            )
            for one in (row.request.sampling for row in rows)
        ]
        keys = np.zeros(self._keys.shape, np.int64)
        # A tuple of integers hashes alike in every process.
        keys[: len(rows), 0] = [hash((row.seed, row.launched)) for row in rows]
        upload(settings, self._settings)
        upload(keys, self._keys)
        if self._extras.biased:
            self._bias.zero_()
            for row, bias in zip(rows, self._bias, strict=False):
                _fill_bias(row, bias)

    def __call__(self, raw: Tensor) -> Tensor:
        """For each row: its token, the token's sampled log-probability, then what `read_score` reads."""
        factors, top_p, top_k = self._settings.split(1, dim=1)
        logits = raw + self._bias if self._extras.biased else raw
        if self._extras.truncated:
            logits = _truncate(logits, factors, top_p, top_k.long())
        noise = _gumbel(self._keys + self._counters)
        sums = self._run(block_log_sums, logits, factors)
        ids = (sums + noise[:, BLOCK:]).argmax(1, keepdim=True) * BLOCK + self._within
        scores = logits.gather(1, ids.clamp(max=self._vocabulary - 1)) * factors
        scores.masked_fill_(ids >= self._vocabulary, -torch.inf)
        chosen = (scores + noise[:, :BLOCK]).argmax(1, keepdim=True)
        tokens = ids.gather(1, chosen)
        columns = [tokens.float(), scores.gather(1, chosen) - sums.logsumexp(1, keepdim=True)]
        return torch.cat([*columns, _scores(raw, tokens)] if self._extras.scored else columns, dim=1)


def draw_once(logits: Tensor, rows: Sequence[ActiveRow], run: Kernels) -> Tensor:
    drawing = Drawing(len(rows), logits.shape[1], Extras.of(rows), logits.device, run)
    drawing.load(rows)
    drawn: Tensor = drawing(logits.float())
    return drawn


def block_log_sums(logits: Tensor, factors: Tensor) -> Tensor:
    padded = functional.pad(logits * factors, (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    return padded.view(len(logits), -1, BLOCK).logsumexp(2)


def check_sums(vocabulary: int, device: torch.device, run: Kernels) -> None:
    """Wrong sums would bias every draw, and logits do not show them."""
    logits = torch.arange(2.0 * vocabulary, device=device).sin().view(2, -1) * 9
    # Laid out as in `Drawing`, so that the same kernel is compiled.
    factors = logits.new_tensor([[1.3] * 3, [GREEDY_FACTOR] * 3])[:, :1]
    if not run(block_log_sums, logits, factors).allclose(block_log_sums(logits, factors), 1e-4, 1e-4):
        raise UnsuitableError("its sums of probabilities are wrong")


def score_prompt(row: ActiveRow, states: Tensor, head: Callable[[Tensor], Tensor]) -> None:
    """`head` turns `states`, one for each token of the prompt, into logits."""
    targets = torch.tensor(row.request.prompt[1:], dtype=torch.int64, device=states.device)[:, None]
    pieces = zip(states[:-1].split(SCORED_AT_A_TIME), targets.split(SCORED_AT_A_TIME), strict=True)
    row.prompt_scores = [
        read_score(numbers, row.request.top_logprobs or 0)
        for piece, tokens in pieces
        for numbers in _scores(head(piece).float(), tokens).tolist()
    ]


def read_score(numbers: Sequence[float], count: int) -> TokenScore:
    top = zip(map(int, numbers[1::2]), numbers[2::2], strict=True)
    return TokenScore(numbers[0], list(top)[:count])


def _scores(logits: Tensor, tokens: Tensor) -> Tensor:
    every = logits.log_softmax(1)
    top, ids = every.topk(min(MOST_TOP_LOGPROBS, every.shape[1]))
    return torch.cat([every.gather(1, tokens), torch.stack([ids.float(), top], dim=2).flatten(1)], dim=1)


def _fill_bias(row: ActiveRow, bias: Tensor) -> None:
    sampling, constraint = row.request.sampling, row.request.constraint
    amounts = dict(sampling.logit_bias)
    if row.has_penalties:
        for token, count in Counter(row.written).items():
            penalty = sampling.presence_penalty + count * sampling.frequency_penalty
            amounts[token] = amounts.get(token, 0.0) - penalty
    if amounts:
        bias[list(amounts)] = bias.new_tensor(list(amounts.values()))
    if constraint is not None:
        allowed = torch.frombuffer(bytearray(constraint.compute_logit_bias()), dtype=torch.uint8)
        # A model's head may have more rows than its tokenizer has tokens, or fewer.
        allowed = functional.pad(allowed.to(bias.device), (0, len(bias) - len(allowed)))
        bias.masked_fill_(allowed == 0, -torch.inf)


def _truncate(logits: Tensor, factors: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """The `top_k` likeliest tokens are kept, and of those the fewest that make up `top_p`."""
    # On a CPU, numpy sorts twenty times as fast as torch.
    rising = logits.sort(1).values if logits.is_cuda else torch.from_numpy(np.sort(logits.numpy()))
    falling = rising.flip(1)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    shares = (falling * factors).masked_fill_(ranks >= top_k, -torch.inf).softmax(1)
    enough = (shares.cumsum(1) < top_p).sum(1, keepdim=True) + 1
    kept = torch.where(top_p < 1, enough.minimum(top_k), top_k)
    return logits.masked_fill(logits < falling.gather(1, kept - 1), -torch.inf)


def _gumbel(bits: Tensor) -> Tensor:
    for shift, multiplier in _MIXERS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    # The top 23 bits, so that a float holds them, and the number is neither 0 nor 1.
    uniform = ((bits >> 41).float() + (2**22 + 0.5)) * 2.0**-23
    return uniform.log_().neg_().log_().neg_()
