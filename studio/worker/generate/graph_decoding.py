"""Writes tokens through the tuned layers. On a GPU a step, with its sampling, is one replay of a CUDA graph.

Prompts are read end to end, outside the graphs. There is a graph for each size of batch that is met, and all
are captured again when the cache has to grow.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from ..engine.interface import UnsuitableError
from ..engine.packed.decoder import decoder_for
from ..engine.packed.gradients import AdapterCopies
from ..engine.packed.head import Head
from ..engine.packed.kernels import Kernels
from ..engine.packed.modeling import current
from ..engine.packed.transfers import to_device, upload
from ..model.precision import autocast, uncompiled
from .drawing import Drawing, Extras, draw_once, score_prompt
from .linears import Linears
from .paged_cache import PAGE, DecodeContext, PagedCache, PrefillContext, pages_for
from .replays import Replay
from .requests import GenerationRequest
from .rows import ActiveRow
from .scheduler import context_of, vocabulary_of

# Most prompt tokens in one pass, and the tokens for each row that the cache grows by, at least.
PROMPT_TOKENS = 8192
GROWTH = {"cuda": 256, "cpu": 32}
# Shares of the free memory that the cache may grow into, and that joined weights may take.
CACHE_SHARE, JOINED_SHARE = 0.7, 0.25
# For this many rows or fewer, a large model waits for its weights and not for launches, and is not joined.
FEW_ROWS, SMALL_MODEL_BYTES = 32, 4 * 2**30
# A larger cache is given back when no row is left.
IDLE_BYTES = 2**29
GRAPH_ROWS = (1, 4, 16, 32, 64, 96, 128, 192)
# Steps that a batch spends in a graph that is too large, before it is worth capturing a smaller.
PATIENCE = 48


def longest_tuned(model: Any) -> int:
    """Past this, some models encode every position differently."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("longrope", "dynamic"):
        return sys.maxsize
    return rope.get("original_max_position_embeddings") or context_of(model)


def spare_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(min(free, allowed - torch.cuda.memory_reserved(device)))


class _Shape(NamedTuple):
    rows: int
    pages: int
    extras: Extras
    has_base_rows: bool

    def holds(self, other: "_Shape") -> bool:
        pairs = zip((*self[:2], *self.extras, self[3]), (*other[:2], *other.extras, other[3]), strict=True)
        return all(own >= needed for own, needed in pairs)


class _Buffers(NamedTuple):
    # Each row's seat, position, whether it goes without the adapter, and pages.
    places: Tensor
    ids: Tensor
    embedded: Tensor
    drawing: Drawing
    replay: Replay | None


class GraphDecoder:
    """A `rows.Decoder`, for rows of up to `longest` tokens."""

    def __init__(
        self, model: Any, dtype: torch.dtype, run: Kernels, longest: int, most_rows: int, keeps_cache: bool
    ) -> None:
        self._device, self._dtype, self._run = model.device, dtype, run
        self._config, self._vocabulary = model.config.get_text_config(), vocabulary_of(model)
        self._most_rows, self._keeps_cache = most_rows, keeps_cache
        self.runs_ahead = self._on_gpu = self._device.type == "cuda"
        self._embedding, self.head = model.get_input_embeddings(), Head(model, dtype, run)
        # PEFT's head for trained token rows copies from the host, which a graph cannot hold.
        self._draws_in_graph = type(model.get_output_embeddings()) is torch.nn.Linear
        self._linears = Linears(dtype)
        with self._computing():
            self._layers = decoder_for(
                model, dtype, AdapterCopies(dtype), run, longest, project=self._linears
            )
            size = self._linears.bytes_to_join
            repays = self._on_gpu and (most_rows > FEW_ROWS or size <= SMALL_MODEL_BYTES)
            if repays and size <= JOINED_SHARE * spare_bytes(self._device):
                self._linears.join()
        self.switched: Collection[Any] = self._linears.adapters
        self.refresh()
        self._seats: dict[ActiveRow, int] = {}
        self._pages: dict[ActiveRow, list[int]] = {}
        # Each seat's newest token, which need not have reached the host.
        self._newest: Tensor
        self._empty_the_cache()

    def admit(self, waiting: Sequence[ActiveRow], places: int) -> int:
        distinct = set()
        tokens, pages = 0, [0]
        # A GPU reads many prompts as quickly as one, so it reads more than have a place yet.
        for row in waiting[: None if self._on_gpu else places]:
            length, is_new = len(row.tokens), row.cache_key not in distinct
            if is_new and tokens and tokens + length > PROMPT_TOKENS:
                break
            distinct.add(row.cache_key)
            tokens += length * is_new
            pages.append(pages[-1] + (pages_for(length) if is_new else 1))
        count = len(pages) - 1
        # A page is kept back for each row that is being answered.
        while count and not self._have(pages[count] + len(self._seats), waiting[:count]):
            count //= 2
        return count

    def read(self, rows: Sequence[ActiveRow]) -> Tensor:
        with self._computing():
            drawn = draw_once(self.head.logits(self.last_states(rows)), rows, self._run)
            self.feed(rows, drawn[:, 0].long())
        return drawn

    def make_room(self, rows: Sequence[ActiveRow]) -> bool:
        growing = [row for row in rows if row.position == len(self._pages[row]) * PAGE]
        if not self._have(len(growing), ()):
            return False
        for row in growing:
            self._pages[row] += self.cache.take(1)
        return True

    def advance(self, rows: Sequence[ActiveRow]) -> Tensor:
        with self._computing():
            return self.step(rows)[1]

    def release(self, row: ActiveRow) -> None:
        self.cache.give_back(self._pages.pop(row))
        self.cache.free_seats.append(self._seats.pop(row))

    def rest(self) -> None:
        if not self._keeps_cache and self.cache.bytes > IDLE_BYTES:
            self._empty_the_cache()
            torch.cuda.empty_cache()

    def refresh(self) -> None:
        self._linears.refresh()

    def last_states(self, rows: Sequence[ActiveRow]) -> Tensor:
        """Reads the rows' tokens into the cache. A prompt that is given several times is read once."""
        firsts: dict[object, ActiveRow] = {}
        sources = [firsts.setdefault(row.cache_key, row) for row in rows]
        copied_pages, copied_seats = [], []
        for row, source in zip(rows, sources, strict=True):
            length, self._seats[row] = len(row.tokens), self.cache.free_seats.pop()
            shared = [] if source is row else self._pages[source][: length // PAGE]
            self._pages[row] = self.cache.take(pages_for(length) - len(shared), shared)
            if source is not row:
                copied_seats.append((self._seats[source], self._seats[row]))
                if length % PAGE:
                    copied_pages.append((self._pages[source][-1], self._pages[row][-1]))

        hidden, ends = self._read(list(firsts.values()))
        if copied_seats:
            self.cache.copy(*(self._tensor(pairs).view(-1, 2).T for pairs in (copied_pages, copied_seats)))
        for row, source in zip(rows, sources, strict=True):
            if row.wants_prompt_scores:
                score_prompt(row, hidden[ends[source] - len(row.tokens) : ends[source]], self.head.logits)
        return hidden[self._tensor([ends[source] - 1 for source in sources])]

    def feed(self, rows: Sequence[ActiveRow], tokens: Tensor) -> None:
        """These are the tokens that the rows' next step reads."""
        self._newest[self._tensor([self._seats[row] for row in rows])] = tokens

    def step(self, rows: Sequence[ActiveRow]) -> tuple[Tensor, Tensor]:
        """The final hidden states and what was drawn from them, with rows of padding after these."""
        shape = self._shape_of(rows)
        places, ids, embedded, drawing, replay = self._buffers_for(shape)
        listed = np.zeros(places.shape, np.int64)
        for line, row in zip(listed, rows, strict=False):
            pages = self._pages[row]
            line[: 3 + len(pages)] = self._seats[row], row.position, not row.request.adapter, *pages
        upload(listed, places)
        drawing.load(rows)
        seats = places[:, 0]
        torch.index_select(self._newest, 0, seats, out=ids)
        embedded.copy_(self._embedding(ids))

        def draw(hidden: Tensor) -> Tensor:
            drawn = drawing(self.head.logits(hidden))
            self._newest[seats] = drawn[:, 0].long()
            return drawn

        def work() -> tuple[Tensor, Tensor | None]:
            as_base = places[:, 2:3] > 0 if shape.has_base_rows else None
            context = DecodeContext(
                self.cache, places[:, 1].contiguous(), seats, places[:, 3:], as_base, self._run
            )
            hidden = self._layers(embedded, context, ids)
            return hidden, draw(hidden) if self._draws_in_graph else None

        hidden, drawn = replay(work) if replay else work()
        return hidden, draw(hidden) if drawn is None else drawn

    def _read(self, rows: Sequence[ActiveRow]) -> tuple[Tensor, dict[ActiveRow, int]]:
        """The hidden states of the rows laid end to end, and where each ends."""
        lengths = [len(row.tokens) for row in rows]
        positions, ends = list(map(np.arange, lengths)), list(accumulate(lengths))
        slots = [
            np.array(self._pages[row])[places // PAGE] * PAGE + places % PAGE
            for row, places in zip(rows, positions, strict=True)
        ]
        as_base = np.repeat([not row.request.adapter for row in rows], lengths)
        context = PrefillContext(
            self.cache,
            positions=self._tensor(np.concatenate(positions)),
            slots=self._tensor(np.concatenate(slots)),
            seats=self._tensor([self._seats[row] for row in rows]),
            bounds=self._tensor([0, *ends]).int(),
            longest=max(lengths),
            as_base=to_device(as_base[:, None], self._device) if as_base.any() else None,
        )
        ids = self._tensor(np.concatenate([row.tokens for row in rows]))
        hidden = self._layers(self._embedding(ids).to(self._dtype), context, ids)
        return hidden, dict(zip(rows, ends, strict=True))

    def _buffers_for(self, shape: _Shape) -> _Buffers:
        if shape not in self._buffers:
            if not self._on_gpu:
                self._buffers.clear()
            self._buffers[shape] = _Buffers(
                torch.zeros(shape.rows, 3 + shape.pages, dtype=torch.int64, device=self._device),
                torch.zeros(shape.rows, dtype=torch.int64, device=self._device),
                torch.zeros(shape.rows, self._config.hidden_size, dtype=self._dtype, device=self._device),
                Drawing(shape.rows, self._vocabulary, shape.extras, self._device, self._run),
                Replay(self._pool) if self._on_gpu else None,
            )
        return self._buffers[shape]

    def _shape_of(self, rows: Sequence[ActiveRow]) -> _Shape:
        pages, has_base_rows = (
            max(len(self._pages[row]) for row in rows),
            not all(r.request.adapter for r in rows),
        )
        shape = _Shape(len(rows), pages, Extras.of(rows), has_base_rows)
        if not self._on_gpu:
            return shape
        # Only Triton's attention takes no time over pages that are not there.
        least = 16 if type(self._run) is Kernels else 64
        shape = shape._replace(
            rows=min(size for size in (*GRAPH_ROWS, self._most_rows) if size >= len(rows)),
            pages=max(least, 1 << (pages - 1).bit_length()),
        )
        self._wanted[shape] += 1
        if shape in self._buffers or self._wanted[shape] > PATIENCE:
            return shape
        return min((other for other in self._buffers if other.holds(shape)), default=shape)

    def _have(self, pages: int, joining: Sequence[ActiveRow]) -> bool:
        """Whether so many pages are free, and a seat for each of `joining`, if need be after growing."""
        cache = self.cache
        pages, seats = max(0, pages - len(cache.free_pages)), max(0, len(joining) - len(cache.free_seats))
        if not (pages or seats):
            return True
        rows = [*self._seats, *joining]
        # Growing costs new graphs, so it is done ahead, but not far past what the rows could ever fill.
        usable = sum(pages_for(len(row.request.prompt) + row.request.max_tokens) for row in rows)
        ahead = max(cache.pages, pages + len(rows) * pages_for(GROWTH[self._device.type]))
        # Until a first prompt has been read, what a page takes is not known.
        ahead = ahead if cache.layers else 0
        more_pages = pages and max(pages, min(ahead, usable - cache.pages + 1), cache.pages // 4)
        unseated = 2 * self._most_rows - cache.seats + 1
        more_seats = seats and max(seats, min(cache.seats, unseated) if cache.is_recurrent else unseated)

        def spare_pages(seats: int) -> int:
            allowed = CACHE_SHARE * (spare_bytes(self._device) + cache.bytes)
            return int((allowed - cache.bytes - seats * cache.seat_bytes) // max(1, cache.page_bytes))

        if spare_pages(more_seats) < more_pages:
            torch.cuda.empty_cache()
            more_pages, more_seats = min(more_pages, spare_pages(seats)), seats
        # A single row may try for more than is spare: nothing could make way for it.
        if more_pages < pages and len(rows) > 1:
            return False
        self._drop_graphs()
        cache.grow(max(more_pages, pages and max(pages, 4)), more_seats)
        self._newest = torch.cat([self._newest, self._newest.new_zeros(more_seats)])
        return True

    def _empty_the_cache(self) -> None:
        self._drop_graphs()
        self.cache = PagedCache(self._config)
        self._newest = torch.zeros(1, dtype=torch.int64, device=self._device)

    def _drop_graphs(self) -> None:
        if self._on_gpu:
            # One may still be running.
            torch.cuda.synchronize()
        self._buffers: dict[_Shape, _Buffers] = {}
        self._wanted: Counter[_Shape] = Counter()
        self._pool = torch.cuda.graph_pool_handle() if self._on_gpu else None

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.no_grad(), uncompiled(), autocast(self._device, self._dtype):
                yield
        finally:
            # Or the last pass through transformers' layers would keep the cache alive.
            vars(current).pop("context", None)

    def _tensor(self, values: Any) -> Tensor:
        return to_device(np.array(values, np.int64), self._device)


class GraphDecoding:
    """One batch of prompts that goes on by given tokens, and its logits. Gradients must be off."""

    def __init__(self, model: Any, dtype: torch.dtype, longest: int, run: Kernels | None = None) -> None:
        if longest > (switch := longest_tuned(model)):
            raise UnsuitableError(f"this model encodes positions differently past {switch:,} tokens")
        self._model, self._dtype, self._longest, self._run = model, dtype, longest, run or Kernels(False)

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._decoder = GraphDecoder(self._model, self._dtype, self._run, self._longest, len(prompts), True)
        self._rows = [
            ActiveRow(GenerationRequest(ids, self._longest - len(ids)), launched=1) for ids in prompts
        ]
        states: list[Tensor] = []
        while waiting := self._rows[len(states) :]:
            if not (count := self._decoder.admit(waiting, len(waiting))):
                raise torch.OutOfMemoryError("the prompts' keys and values do not fit")
            states += self._decoder.last_states(waiting[:count])
        return self._decoder.head.logits(torch.stack(states))

    def advance(self, tokens: Tensor, unfinished: Sequence[int]) -> Tensor:
        rows = [self._rows[place] for place in unfinished]
        if not self._decoder.make_room(rows):
            raise torch.OutOfMemoryError("the answers' keys and values do not fit")
        self._decoder.feed(rows, tokens)
        hidden, _ = self._decoder.step(rows)
        for row in rows:
            row.launched += 1
        return self._decoder.head.logits(hidden[: len(rows)])
