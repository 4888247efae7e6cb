"""What the start-up check adds for images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.precision import inference
from ..vision.families import core_of
from ..vision.forward import position_inputs, through_features, through_the_tower
from .check import LOGIT_TOLERANCE, adapters_in_play, fixed_routing, token_errors
from .interface import TokenRow, UnsuitableError
from .packed import image_attention
from .packed.engine import PackedEngine
from .packed.packing import pack
from .packed.shared_keys import SharedKeys

TOKENS_AFTER = 24


def check_images(engine: PackedEngine, model: Any, dtype: torch.dtype, row: TokenRow, budget: int) -> float:
    """A row's hidden states, from kept features, against the model's own from pixels. Gives how far apart.

    A wrong position or mask hardly moves a loss. The plain backward pass of so long a row might not fit.
    """
    row = _cut_after_its_images(row)
    # So that the row does not start where the batch does.
    text = row.without_images().ids[: budget - len(row.ids)][:TOKENS_AFTER]
    before = [TokenRow.all_trained(text)] if len(text) else []
    with adapters_in_play(model), fixed_routing(model, dtype):
        return _compare(engine.hidden_states([*before, row])[-1], model, dtype, row)


def check_features(model: Any, dtype: torch.dtype, row: TokenRow) -> float:
    """The same for the stock path, where features go into the model's own forward pass."""
    row = _cut_after_its_images(row)
    ids, positions = _ids_of(row, model), position_inputs(model, len(row.ids), [row.images])
    with fixed_routing(model, dtype):
        with inference(model, dtype), through_features(model, dtype, ids, row.images) as inputs:
            found = core_of(model)(input_ids=ids, use_cache=False, **inputs, **positions).last_hidden_state[0]
        return _compare(found, model, dtype, row)


def _cut_after_its_images(row: TokenRow) -> TokenRow:
    end = row.images[-1].span.end + TOKENS_AFTER
    return row._replace(ids=row.ids[:end], mask=row.mask[:end])


def _ids_of(row: TokenRow, model: Any) -> Tensor:
    return torch.tensor(row.ids.astype(np.int64), device=model.device)[None]


def _compare(found: Tensor, model: Any, dtype: torch.dtype, row: TokenRow) -> float:
    ids, first, last = _ids_of(row, model), row.images[0].span, row.images[-1].span
    with inference(model, dtype), through_the_tower(model, ids, row.images) as inputs:
        expected = core_of(model)(input_ids=ids, use_cache=False, **inputs).last_hidden_state[0]
    errors = token_errors(found, expected)
    parts = {"in": errors[first.start : last.end], "after": errors[last.end :]}
    for where, part in parts.items():
        if len(part) and not (error := part.median()) < 2 * LOGIT_TOLERANCE[dtype]:
            raise UnsuitableError(f"{where} an image it is {error:.1%} from the plain forward pass")
    return errors.median().item()


def check_image_attention(model: Any, dtype: torch.dtype, shares_prefixes: bool) -> None:
    """The kernel and its gradients, against a mask that is spelt out."""
    device, width = model.device, model.config.get_text_config().to_dict()["head_dim"]
    lengths, shared, size = [250, 230], [0, 110 * shares_prefixes], 512
    rows = [TokenRow.all_trained(np.zeros(length, np.int64)) for length in lengths]
    batch = pack(rows, [row.ids.astype(np.int32) for row in rows], size, 256, shared, 128 * shares_prefixes)
    orders, ends = image_attention.lay_out([(5, 105), (107, 247), (260, 330)], size)

    def bounds(values: Sequence[int]) -> Tensor:
        return torch.tensor(np.pad(values, (0, 8 - len(values)), "edge"), dtype=torch.int32, device=device)

    queries, keys = torch.tensor(orders, device=device)
    blocks, whole = image_attention.Blocks(queries, keys, bounds(ends)), None
    if shares_prefixes:
        whole = SharedKeys(torch.tensor(batch.whole_places, device=device), bounds(batch.whole_bounds))
    generator = torch.Generator(device).manual_seed(0)
    *inputs, gradient = (
        torch.randn(size, heads, width, device=device, dtype=dtype, generator=generator)
        for heads in (4, 2, 2, 4)
    )
    (q, k, v), own, scale = (x.requires_grad_() for x in inputs), bounds(batch.bounds), width**-0.5
    for window in (None, 70):
        found, expected = (
            torch.cat([attended, *torch.autograd.grad(attended, inputs, gradient)], dim=1).float()
            for attended in (
                image_attention.attend(q, k, v, own, 256, scale, window, whole, blocks),
                image_attention.attend_row_by_row(q, k, v, own, scale, window, whole, blocks),
            )
        )
        if not (found - expected).norm() < 0.02 * expected.norm():
            raise UnsuitableError("this card's kernel miscomputes attention within images")
