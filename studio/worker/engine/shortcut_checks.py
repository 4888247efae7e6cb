"""What the start-up check adds for our Triton kernels, for shared prefixes and for FP8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .check import LOSS_SCALE, adapters_in_play, sample_gradients
from .interface import TokenRow, UnsuitableError
from .packed import attention, fp8, kernels
from .packed.engine import PackedEngine
from .packed.fused import GATES
from .packed.packing import pack
from .packed.shared_keys import SharedKeys

# Beside torch's functions, which in 16 bits round after every operation.
KERNEL_TOLERANCE = 0.02
# Rounding to 8 bits moves one product by about 4%.
FP8_PRODUCT_TOLERANCE = 0.06
FP8_LOSS_TOLERANCE = 0.05
# That adds up over the layers, most of all in random ones. A wrong product leaves no likeness at all.
FP8_LEAST_COSINE = 0.4


class LossAndGradients(NamedTuple):
    loss: float
    gradients: Tensor


def check_kernels(config: Any, device: torch.device, dtype: torch.dtype, run: kernels.Kernels) -> None:
    """Each against torch's own, with its gradients. At the model's sizes, so that few are compiled twice."""
    generator, tokens = torch.Generator(device).manual_seed(0), 5

    def random(*shape: int, trained: bool = True) -> Tensor:
        return torch.randn(*shape, device=device, dtype=dtype, generator=generator).requires_grad_(trained)

    def keys(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, device=device, dtype=torch.int32, generator=generator)

    hidden, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
    width = _head_width(config)
    half = int(width * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    heads = [
        random(tokens, count, width) for count in (config.num_attention_heads, config.num_key_value_heads)
    ]
    turning = [*heads, *(random(tokens, 1, half, trained=False).float() for _ in range(2))]
    gemma, targets = config.model_type == "gemma3_text", keys(tokens).long() % vocabulary
    style, head_norms = (1e-6, float(gemma)), (random(width, trained=False), random(width, trained=False))
    norming = [random(hidden, trained=False), *style, dtype]
    norms_heads = gemma or config.model_type.startswith("qwen3")
    rotation = kernels.norm_and_rotate if norms_heads else kernels.rotate
    calls: dict[Any, list[Any]] = {
        kernels.add_and_norm: [random(tokens, hidden), random(tokens, hidden), *norming],
        rotation: turning if rotation is kernels.rotate else [*turning, head_norms, *style],
        GATES["gelu_pytorch_tanh" if gemma else "silu"]: [random(tokens, inner), random(tokens, inner)],
        kernels.log_probabilities: [random(tokens, vocabulary), targets, 0.7],
        kernels.drop: [
            random(tokens, hidden, trained=False),
            keys(tokens, 1),
            keys(hidden),
            torch.tensor(0.3, device=device),
        ],
    }
    for function, arguments in calls.items():
        if not kernel_error(run, function, arguments) < KERNEL_TOLERANCE:
            raise UnsuitableError(f"the one for {function.__name__} miscomputes on this card")


def kernel_error(run: kernels.Kernels, function: Any, arguments: Sequence[Any]) -> float:
    """The largest among its outputs and its gradients. A NaN is larger than any."""
    inputs, results = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad], []
    for result in run(function, *arguments), function(*arguments):
        outputs = result if isinstance(result, tuple) else (result,)
        slopes = [torch.arange(y.numel(), device=y.device).cos().to(y.dtype).view_as(y) for y in outputs]
        results.append([*outputs, *(torch.autograd.grad(outputs, inputs, slopes) if inputs else ())])
    return float(np.max([_apart(found, expected) for found, expected in zip(*results, strict=True)]))


def with_shared_prefixes(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """Each starts as the first does, for fewer tokens than the one before, so that prefixes are nested."""
    first, changed = rows[0].ids, [rows[0]]
    for number, row in enumerate(rows[1:], start=2):
        count = min(len(first), len(row.ids)) // number
        changed.append(row._replace(ids=np.concatenate([first[:count], row.ids[count:]])))
    return changed


def check_shared_attention(model: Any, dtype: torch.dtype) -> None:
    """The model's check has short rows, so the kernel is tried on longer ones, against each row by itself."""
    config, device = model.config.get_text_config(), model.device
    # No prefix, a long one, a shorter one and padding, with room to spare.
    lengths, shared, size, longest = [250, 230, 140], [0, 190, 50], 384, 256
    rows = [TokenRow.all_trained(np.zeros(length, np.int64)) for length in lengths]
    batch = pack(rows, [row.ids.astype(np.int32) for row in rows], size, longest, shared, 384)
    places, whole = torch.tensor(batch.whole_places, device=device), sum(lengths)
    bounds, whole_bounds = (
        torch.tensor(np.pad(ends, (0, 8 - len(ends)), "edge"), dtype=torch.int32, device=device)
        for ends in (batch.bounds, batch.whole_bounds)
    )
    keys, generator = SharedKeys(places, whole_bounds), torch.Generator(device).manual_seed(0)
    own = keys.own_places(bounds, size)[: whole - sum(shared)]
    for width in set(map(_head_width, config.per_layer_config)):
        *inputs, gradient = (
            torch.randn(size, heads, width, device=device, dtype=dtype, generator=generator)
            for heads in (4, 2, 2, 4)
        )
        q, k, v = (x.requires_grad_() for x in inputs)
        for window in {None, 70 if getattr(config, "sliding_window", None) else None}:
            once = attention.attend(q, k, v, bounds, longest, width**-0.5, window, None, keys)[: len(own)]
            wq, wk, wv = (x.float()[places[:whole]] for x in inputs)
            each = attention.attend_row_by_row(wq, wk, wv, whole_bounds[:4], width**-0.5, window)[own]
            found, expected = (
                torch.cat(
                    [x.flatten() for x in (y, *torch.autograd.grad(y, inputs, gradient[: len(y)].to(y)))]
                )
                for y in (once, each)
            )
            if not _apart(found, expected) < 0.02:
                raise UnsuitableError("the attention kernel miscomputes rows that share a prefix")


def check_fp8_products(device: torch.device, dtype: torch.dtype, run: kernels.Kernels) -> None:
    """On rows and columns of very different sizes, so that a misplaced scale shows."""
    generator = torch.Generator(device).manual_seed(0)

    def uneven(*shape: int) -> Tensor:
        sizes = torch.logspace(-1, 1, shape[0], device=device)[:, None]
        return (sizes * torch.randn(*shape, device=device, generator=generator)).to(dtype)

    weight, x, dy = uneven(256, 512), uneven(128, 512), uneven(128, 256)
    matrix = fp8.Fp8Matrix(weight, dtype)
    pairs = (
        (matrix.forward(run(fp8.round_rows, x)), x @ weight.T),
        (matrix.backward(run(fp8.round_rows, dy)), dy @ weight),
    )
    for found, expected in pairs:
        if not (error := _apart(found, expected)) < FP8_PRODUCT_TOLERANCE:
            raise UnsuitableError(f"a product in 8 bits is {error:.0%} from the same in 16")


def outcome_of(engine: PackedEngine, model: Any, rows: Sequence[TokenRow]) -> LossAndGradients:
    trained, scale = sum(row.trained for row in rows), torch.tensor(LOSS_SCALE, device=model.device)
    with adapters_in_play(model):
        outcome = LossAndGradients(engine.differentiate(rows, trained, scale).item(), sample_gradients(model))
    model.zero_grad()
    return outcome


def check_fp8(
    engine: PackedEngine, model: Any, rows: Sequence[TokenRow], expected: LossAndGradients
) -> float:
    """Against the same layers in 16 bits, which have passed their own check. Gives how far the loss moved."""
    found = outcome_of(engine, model, rows)
    moved = abs(found.loss - expected.loss) / max(expected.loss, 1.0)
    cosine = torch.cosine_similarity(found.gradients, expected.gradients, dim=0).item()
    lengths = (found.gradients.norm() / expected.gradients.norm()).item()
    print(f"FP8: the loss moves by {moved:.2%}, and the gradient's cosine is {cosine:.3f}.", flush=True)
    # Written so that a NaN fails.
    if not (moved < FP8_LOSS_TOLERANCE and cosine > FP8_LEAST_COSINE and 2 / 3 < lengths < 3 / 2):
        raise UnsuitableError(
            f"on this model it moves the loss by {moved:.1%}, and the gradient to a cosine of {cosine:.2f} "
            f"and {lengths:.2f} times the length"
        )
    return moved


def _head_width(config: Any) -> int:
    """Where layers differ, as Gemma 4's do, only one layer's config will say."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _apart(found: Tensor, expected: Tensor) -> float:
    error: float = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
    return error
