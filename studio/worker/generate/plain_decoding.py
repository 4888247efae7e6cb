"""The model's own forward pass and cache, for any architecture."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..engine.packed.kernels import Kernels
from ..model.precision import inference
from ..vision.families import family_of
from ..vision.forward import axes_of, through_features
from ..vision.source import RowImage
from .drawing import draw_once, score_prompt
from .rows import ActiveRow

# Most tokens, with padding, in the prompts of one group, and most groups at a time.
PADDED_TOKENS = {"cuda": 16_384, "cpu": 8192}
MOST_GROUPS = 4


class PlainDecoder:
    """No row can join a cache of transformers', so rows that arrive together keep their own pass."""

    runs_ahead = False
    switched: Collection[Any] = ()

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._dtype, self._run = model, dtype, Kernels(False)
        self._places: dict[ActiveRow, tuple[PlainDecoding, int]] = {}

    def admit(self, waiting: Sequence[ActiveRow], places: int) -> int:
        groups = {group for group, _ in self._places.values()}
        # A pass for a few of many waiting rows would cost as much as one for them all.
        if len(groups) >= MOST_GROUPS or places < min(len(waiting), len(self._places)):
            return 0
        longest = 0
        for count, row in enumerate(waiting[:places]):
            longest = max(longest, len(row.tokens))
            if count and (count + 1) * longest > PADDED_TOKENS[self._model.device.type]:
                return count
        return min(places, len(waiting))

    def read(self, rows: Sequence[ActiveRow]) -> Tensor:
        group = PlainDecoding(self._model)
        self._places |= {row: (group, place) for place, row in enumerate(rows)}
        with inference(self._model, self._dtype):
            for row in rows:
                if row.wants_prompt_scores:
                    ids = torch.tensor([row.tokens], device=self._model.device)
                    score_prompt(row, self._model(input_ids=ids, use_cache=False).logits[0], lambda x: x)
            logits = group.start(
                [row.tokens for row in rows], [row.request.images for row in rows], self._dtype
            )
            return draw_once(logits, rows, self._run)

    def make_room(self, rows: Sequence[ActiveRow]) -> bool:
        return True

    def advance(self, rows: Sequence[ActiveRow]) -> Tensor:
        # A group's rows are neighbours, since they came together.
        groups: dict[PlainDecoding, dict[int, int]] = {}
        for row in rows:
            group, place = self._places[row]
            groups.setdefault(group, {})[place] = row.written[-1]
        with inference(self._model, self._dtype):
            logits = [
                group.advance(torch.tensor(list(tokens.values()), device=self._model.device), list(tokens))
                for group, tokens in groups.items()
            ]
            return draw_once(torch.cat(logits), rows, self._run)

    def release(self, row: ActiveRow) -> None:
        del self._places[row]

    def rest(self) -> None:
        """Each group's cache has gone with its last row."""

    def refresh(self) -> None:
        """It keeps no copy of any weight."""


class PlainDecoding:
    """One batch of prompts. Finished rows stay in it."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, None
        # How far each row's positions are from its count of tokens, where images take fewer.
        self._shifts: Tensor | int = 0

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        images: Sequence[Sequence[RowImage]] = (),
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """`images` are each prompt's, and `dtype` is that of their features."""
        rows = [torch.tensor(prompt, device=self._model.device) for prompt in prompts]
        present = [torch.ones_like(row) for row in rows]
        self._mask = pad_sequence(present, batch_first=True, padding_side="left")
        ids, positions = pad_sequence(rows, batch_first=True, padding_side="left"), {}
        if any(images) and family_of(self._model.config).has_axes:
            each = [torch.from_numpy(axes_of(len(row), own)).T for row, own in zip(rows, images, strict=True)]
            axes = pad_sequence(each, batch_first=True, padding_side="left").permute(2, 0, 1).to(ids.device)
            self._shifts, positions = (
                (axes.amax((0, 2)) + 1 - self._mask.sum(1))[:, None],
                {"position_ids": axes},
            )
        with through_features(self._model, dtype, ids, [one for own in images for one in own]) as inputs:
            return self._forward(ids, **inputs, **positions)

    def advance(self, tokens: Tensor, unfinished: Sequence[int]) -> Tensor:
        ids, present = tokens.new_zeros(2, len(self._mask), 1)
        # A finished row keeps its position, which may be the last that the model has.
        ids[list(unfinished), 0], present[list(unfinished), 0] = tokens, 1
        self._mask = torch.cat([self._mask, present], dim=1)
        return self._forward(ids)[list(unfinished)]

    def _forward(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        counted = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
            **{"position_ids": counted + self._shifts} | inputs,
        )
        if (cache := output.past_key_values) is None:
            raise NotImplementedError("this model returns no cache of keys and values")
        self._cache = cache
        logits: Tensor = output.logits[:, -1]
        return logits
