"""The start-up check: on the loaded model, the tuned path must compute what the plain forward pass does."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..generate.graph_decoding import GraphDecoding
from ..model.precision import autocast, inference, uncompiled
from .interface import TokenRow, UnsuitableError
from .packed import attention
from .packed.delta_rule import CHUNK
from .packed.engine import PackedEngine

ROWS = 3
ROW_TOKENS = 40
# Relative differences that rounding explains. A mistake in a layer is several times these.
LOSS_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.02}
GRADIENT_TOLERANCE = {torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
LOGIT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
# A CPU rounds an expert's products by how many tokens chose it, so there rows are not equal to the bit.
LEAK_ON_A_CPU = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
# Numbers compared in each gradient, so that the check needs no second copy of a whole model's.
SAMPLE_SIZE = 2**16
# Keeps small gradients above fp16's floor.
LOSS_SCALE = 64.0
ROUTER = r"\.(gate|router)(\.proj|\.linear)?\.weight$"


@dataclass(frozen=True)
class Agreement:
    loss_error: float
    gradient_error: float


def check_rows(rows: Sequence[TokenRow], budget: int) -> list[TokenRow]:
    """The ends of a few real rows, of unequal lengths, with every token trained."""
    tokens = max(2, min(ROW_TOKENS, budget // ROWS))
    ends = [rows[place % len(rows)].ids[-max(2, tokens - 3 * place) :] for place in range(ROWS)]
    return [TokenRow.all_trained(ids) for ids in ends]


def checked_engine(
    model: Any,
    dtype: torch.dtype,
    rows: Sequence[TokenRow],
    build: Callable[[], PackedEngine],
    longest: TokenRow | None = None,
) -> tuple[PackedEngine, Agreement]:
    """`longest` is as long as the run's longest row."""
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    if window:
        _check_window_kernel(model.device, dtype)
    # In a run whose rows all fit the window, it changes nothing.
    long_ids = longest.ids[: 2 * window] if window and longest and len(longest.ids) > window else None
    with adapters_in_play(model):
        # Before the graphs take their memory.
        with fixed_routing(model, dtype) as is_fixed:
            expected_loss, expected = _plain_gradients(model, dtype, rows)
            long_states = None if long_ids is None else _plain_hidden_states(model, dtype, long_ids)
        if is_fixed:
            expected_loss = _plain_gradients(model, dtype, rows)[0]
        engine = build()
        _check_rows_stay_apart(engine, rows, 0.0 if model.device.type == "cuda" else LEAK_ON_A_CPU[dtype])
        trained, scale = sum(row.trained for row in rows), torch.tensor(LOSS_SCALE, device=model.device)
        with fixed_routing(model, dtype):
            if window and long_ids is not None and long_states is not None:
                _check_past_the_window(engine, long_ids, long_states, window, dtype)
            loss = engine.differentiate(rows, trained, scale).item()
            found = sample_gradients(model)
            if engine.shares_prefixes:
                _check_sharing_adds_no_error(engine, model, dtype, rows, found, expected)
        if is_fixed:
            loss = engine.differentiate(rows, trained, scale).item()
    agreement = Agreement(
        loss_error=abs(loss - expected_loss) / max(expected_loss, 1.0),
        gradient_error=((found - expected).norm() / expected.norm()).item(),
    )
    # Written so that a NaN fails.
    if not (
        agreement.loss_error < LOSS_TOLERANCE[dtype] and agreement.gradient_error < GRADIENT_TOLERANCE[dtype]
    ):
        raise UnsuitableError(
            f"its loss is {agreement.loss_error:.2%} and its gradients are {agreement.gradient_error:.2%} "
            "from the plain forward pass's"
        )
    return engine, agreement


def check_decoding(model: Any, dtype: torch.dtype, build: Callable[[int], GraphDecoding]) -> None:
    """Reads two prompts of unequal length and goes on by a few given tokens. Gradients must be off."""
    # On a GPU, long enough for attention to take several blocks of keys.
    lengths, more = (ROW_TOKENS // 4, ROW_TOKENS * 5 if model.device.type == "cuda" else ROW_TOKENS // 2), 3
    # Early ids are common pieces of words in most vocabularies.
    rows = torch.arange(300, 300 + 2 * (lengths[1] + more), device=model.device).view(2, -1)
    rows %= model.config.get_text_config().vocab_size
    with adapters_in_play(model), fixed_routing(model, dtype):
        decoding = build(rows.shape[1])
        steps = [decoding.start([row[:length].tolist() for row, length in zip(rows, lengths, strict=True)])]
        steps += [decoding.advance(rows[[0, 1], [n + step for n in lengths]], [0, 1]) for step in range(more)]
        plain = model(input_ids=rows, use_cache=False).logits
    expected = torch.stack([plain[row, n - 1 : n + more] for row, n in enumerate(lengths)]).float()
    found = torch.stack(steps, dim=1).float()
    found, expected = (logits - logits.mean(-1, keepdim=True) for logits in (found, expected))
    if not (error := (found - expected).norm() / expected.norm()) < LOGIT_TOLERANCE[dtype]:
        raise UnsuitableError(f"its logits are {error:.1%} from the plain forward pass's")


def _check_rows_stay_apart(engine: PackedEngine, rows: Sequence[TokenRow], tolerance: float) -> None:
    """Losses hide a leak, so this changes the first row and asks that the next stay as it was."""
    # Whole chunks of the delta rule, whose rounding depends on all that is in a chunk.
    first, mask = np.resize(rows[0].ids, CHUNK), np.ones(CHUNK, bool)
    before, after = (
        engine.hidden_states([TokenRow(ids, mask), rows[1]])
        for ids in (first, (first == 0).astype(first.dtype))
    )
    if not all(state.isfinite().all() for state in before):
        raise UnsuitableError("its activations overflow in this precision")
    if not token_errors(after[1], before[1]).max() <= tolerance:
        raise UnsuitableError("rows laid end to end could see each other")


def _check_sharing_adds_no_error(
    engine: PackedEngine,
    model: Any,
    dtype: torch.dtype,
    rows: Sequence[TokenRow],
    shared: Tensor,
    expected: Tensor,
) -> None:
    """Wrong positions can move the gradients by less than rounding is allowed to in 16 bits."""
    trained, scale = sum(row.trained for row in rows), torch.tensor(LOSS_SCALE, device=model.device)
    alone = torch.zeros_like(shared)
    for row in rows:
        engine.differentiate([row], trained, scale)
        alone += sample_gradients(model)
    with_sharing, without = ((found - expected).norm() / expected.norm() for found in (shared, alone))
    if with_sharing > 2 * without + GRADIENT_TOLERANCE[dtype] / 10:
        raise UnsuitableError(
            f"its gradients are {with_sharing:.2%} from the plain pass's, but only {without:.2%} row by row"
        )


def _check_past_the_window(
    engine: PackedEngine, ids: Any, expected: Tensor, window: int, dtype: torch.dtype
) -> None:
    """Tokens that have lost sight of the row's start must agree as well as those that have not."""
    (found,) = engine.hidden_states([TokenRow.all_trained(ids)])
    errors = token_errors(found.cpu(), expected)
    within, past = errors[:window].median(), errors[(window + len(ids)) // 2 :].median()
    if not past < 2 * within + max(1e-4, 4 * torch.finfo(dtype).eps):
        raise UnsuitableError(f"past the sliding window it is {past:.1%} from the plain forward pass")


def token_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Relative, for each token. A row that starts with the padding token may start with a state of zeros."""
    sizes = expected.float().norm(dim=1).clamp_min(torch.finfo().tiny)
    errors: Tensor = (found.float() - expected.float()).norm(dim=1) / sizes
    return errors


def _plain_hidden_states(model: Any, dtype: torch.dtype, ids: Any) -> Tensor:
    with inference(model, dtype):
        inputs = torch.tensor(ids.astype(np.int64), device=model.device)[None]
        states: Tensor = model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state
    return states[0].cpu()


def _check_window_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Gradients are compared on rows shorter than a real window, so the kernel is tried on a small one."""
    generator = torch.Generator(device).manual_seed(0)
    *inputs, gradient = (
        torch.randn(384, heads, 64, device=device, dtype=dtype, generator=generator) for heads in (4, 2, 2, 4)
    )
    query, key, value = (x.requires_grad_() for x in inputs)
    bounds = torch.tensor([0, 250, 384, 384], dtype=torch.int32, device=device)
    found, expected = (
        torch.cat([attended, *torch.autograd.grad(attended, inputs, gradient)], dim=1).float()
        for attended in (
            attention.attend(query, key, value, bounds, longest=256, scale=0.125, window=70),
            attention.attend_row_by_row(query, key, value, bounds, scale=0.125, window=70),
        )
    )
    if not (found - expected).norm() < 0.02 * expected.norm():
        raise UnsuitableError("this card's attention kernel miscomputes sliding windows")


def _plain_gradients(model: Any, dtype: torch.dtype, rows: Sequence[TokenRow]) -> tuple[float, Tensor]:
    """Row by row, through the model's own layers."""
    trained, total = sum(row.trained for row in rows), 0.0
    dropouts = [module for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    model.zero_grad()
    model.train()
    for dropout in dropouts:
        dropout.eval()
    try:
        with uncompiled():
            for row in rows:
                ids = torch.tensor(row.ids.astype(np.int64), device=model.device)[None]
                with autocast(model.device, dtype):
                    logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
                loss = (
                    torch.nn.functional.cross_entropy(logits.float(), ids[0, 1:], reduction="sum") / trained
                )
                (loss * LOSS_SCALE).backward()
                total += loss.item()
        return total, sample_gradients(model)
    finally:
        model.train()
        model.zero_grad()


def sample_gradients(model: Any) -> Tensor:
    gradients = (
        torch.zeros_like(weight) if weight.grad is None else weight.grad
        for weight in model.parameters()
        if weight.requires_grad
    )
    # An odd stride does not fall on the same few columns.
    return torch.cat([gradient.flatten()[:: gradient.numel() // SAMPLE_SIZE | 1] for gradient in gradients])


@contextmanager
def fixed_routing(model: Any, dtype: torch.dtype) -> Iterator[bool]:
    """In 16 bits, rounding sends many tokens to other experts, which parts two right passes by a third.

    With the routers at zero, every token takes the same experts. Gives whether there was any router to fix.
    """
    routers = {
        weight: weight.data.clone()
        for name, weight in model.get_decoder().named_parameters()
        if dtype != torch.float32 and weight.is_floating_point() and re.search(ROUTER, name)
    }
    for weight in routers:
        weight.data.zero_()
    try:
        yield bool(routers)
    finally:
        for weight, kept in routers.items():
            weight.data.copy_(kept)


@contextmanager
def adapters_in_play(model: Any) -> Iterator[None]:
    """A new adapter's B matrices are zero, which would hide half of its arithmetic from the check."""
    blank = [weight for name, weight in model.named_parameters() if ".lora_B." in name and not weight.any()]
    generator = torch.Generator(model.device).manual_seed(0)
    for weight in blank:
        weight.data.normal_(std=0.01, generator=generator)
    try:
        yield
    finally:
        for weight in blank:
            weight.data.zero_()
