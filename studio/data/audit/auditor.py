"""Takes each tokenised row: cuts it, files it under training or held-out, and notes what is wrong with it."""

import json
import re
from array import array
from collections.abc import Container
from contextlib import ExitStack
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ...tasks import TASKS, TaskName
from ..examples.flags import ThumbsDown
from ..examples.mapper import Example, WithoutImage
from ..examples.mapping import list_columns
from ..examples.messages import BadRow
from ..images.marks import MARK
from ..records import RecordWriter, to_json
from ..split import fingerprint, prompt_key
from ..table import Cells, Skip, texts_in
from ..tokens.chat_template import ControlToken
from ..tokens.codec import Codec
from ..tokens.encoders import Encoded, TokenSequence, encoder_of
from ..tokens.origins import OriginWriter
from ..tokens.token_file import TokenWriter
from .findings import Findings
from .report import Bin, FindingKind, Source

_RUNS = re.compile(rb"\x00+|\x01+")
_EXCERPT_CHARACTERS = 160
_EXCERPT_IMAGES = 3
_MOST_BINS = 32
_STEP = 64


class Auditor:
    def __init__(
        self,
        folder: Path,
        files: ExitStack,
        tokenizer: Any,
        task: TaskName,
        max_length: int,
        prompts: Container[int],
        held_out: Container[int],
        images: Container[str] = (),
    ) -> None:
        """`prompts` are the keys of the dataset's prompts, and `held_out` those of them to keep aside.

        `images` are the ids of the dataset's.
        """
        self._tokenizer, self._codec = tokenizer, Codec(tokenizer)
        self._stop = [tokenizer.eos_token_id]
        self._stop_length = len(self._codec.decode(self._stop))
        self._task, self._why_useless = TASKS[task], encoder_of(task).why_useless
        self._max_length = max_length
        self._prompts = prompts
        self._held_out, self._own_images = held_out, images
        self._tokens = {use: files.enter_context(TokenWriter(folder / use)) for use in ("train", "held_out")}
        self._origins = {use: files.enter_context(OriginWriter(folder / use)) for use in self._tokens}
        self._held_out_examples = files.enter_context((folder / "held_out.jsonl").open("w", encoding="ascii"))
        self._requests = {
            use: files.enter_context(RecordWriter(folder / use / "requests")) for use in self._tokens
        }
        self._views = {
            name: files.enter_context(RecordWriter(folder / "views" / name)) for name in get_args(Source)
        }
        self._first_seen: dict[int, int] = {}
        self._trained_ids: set[int] = set()
        self.findings = Findings(folder / "findings", files)
        # Of every sequence, before it is cut.
        self.lengths = array("q")
        self.stop_ids: set[int] = set()
        self.rows_without_answers = 0
        # By id, those in the token files: where each came from, and its tokens.
        self.images: dict[str, tuple[Source, int]] = {}
        # The tokens of each that the training file shows.
        self.image_uses = array("q")

    def add_skip(self, source: Source, skip: Skip, cells: Cells | None) -> None:
        kind: FindingKind = "unreadable" if cells is None else "unusable"
        kind = "thumbs_down" if isinstance(skip, ThumbsDown) else kind
        kind = "no_image" if isinstance(skip, WithoutImage) else kind
        self.findings.add(kind, source, skip.row, skip.reason, _excerpt(cells))
        self._skip(source, skip.row, skip.reason)

    def leave_out(self, row: int) -> None:
        self._skip("dataset", row, "It is not among the rows that `max_rows` takes.")

    def add(self, source: Source, example: Example, encoded: Encoded | BadRow) -> None:
        def find(kind: FindingKind, reason: str) -> None:
            turns = example.data.get("messages") or example.data.get("prompt", ())
            shown = [turn["content"] for turn in turns if turn["role"] != "system"]
            self.findings.add(kind, source, example.row, reason, _excerpt(shown or example.data))

        if isinstance(encoded, BadRow):
            find("control_tokens" if isinstance(encoded, ControlToken) else "refused", str(encoded))
            self._skip(source, example.row, str(encoded))
            return
        sequences, limit = encoded.sequences, self._max_length
        lengths = [sequence.length for sequence in sequences]
        self.lengths.extend(lengths)
        self.stop_ids |= encoded.stop_ids
        too_long = f"It has {max(lengths):,} tokens, and is cut after {limit:,}."
        overlong = [sequences[place].mask for place, length in enumerate(lengths) if length > limit]
        if any(mask[limit - 1 : limit + 1] == b"\1\1" for mask in overlong):
            find("cut", too_long)
        if any(b"\0\1" in mask[limit - 1 :] for mask in overlong):
            find("lost", too_long)
        if useless := self._why_useless(sequences, limit):
            kind, reason = useless
            if kind:
                find(kind, reason)
            self._skip(source, example.row, reason, [self._spans(sequence) for sequence in sequences])
            return

        for kind, reason in encoded.losses.items():
            find(kind, reason)
        if example.unused:
            find("unused_columns", f"It has {list_columns(example.unused)}.")
        if len(sequences) > self._task.rows_per_example:
            find("split", f"It makes {len(sequences):,} sequences.")
        first = self._first_seen.setdefault(fingerprint(source + to_json(example.data)), example.row)
        if first != example.row:
            find("duplicate", f"It repeats row {first}.")
        prompt = prompt_key(example)
        if source == "evaluation" and prompt in self._prompts:
            find("overlap", "The training data has the same prompt.")
        elif source == "evaluation" and any(
            one.id in self._own_images for s in sequences for one in s.images
        ):
            find("overlap", "The training data has the same image.")

        use = "held_out" if source == "evaluation" or prompt in self._held_out else "train"
        for sequence in sequences:
            self._keep(use, source, example.row, sequence)
        self._views[source].add(example.row, {"use": use, "sequences": [self._spans(s) for s in sequences]})

    def never_trained(self, tokens: list[str]) -> list[str]:
        return [t for t in tokens if self._tokenizer.convert_tokens_to_ids(t) not in self._trained_ids]

    def _keep(self, use: str, source: Source, row: int, sequence: TokenSequence) -> None:
        if self._task.writes_answers:
            self._tokens[use].add(sequence.ids, np.frombuffer(sequence.mask, dtype=bool))
            self._requests[use].add(row, sequence.example)
            self.rows_without_answers += sequence.example["answer"] is None
            return
        # Whatever follows the last trained token would only cost time.
        if not (end := sequence.mask.rfind(1, 1, self._max_length) + 1):
            return
        ids, mask = sequence.ids[:end], sequence.mask[:end]
        images = [image for image in sequence.images if image.end <= end]
        self._tokens[use].add(ids, np.frombuffer(mask, dtype=bool), images)
        self.images.update((image.id, (source, image.tokens)) for image in images)
        self.image_uses.extend(image.tokens for image in images if use == "train")
        self._origins[use].add(row, sequence.example, own=source == "dataset")
        if use == "held_out":
            self._held_out_examples.write(json.dumps({"row": row, **sequence.example}) + "\n")
        else:
            self._trained_ids.update(compress(ids, mask))

    def _skip(self, source: Source, row: int, reason: str, sequences: Any = ()) -> None:
        self.findings.skip_reasons[source][reason] += 1
        self._views[source].add(row, {"use": "skipped", "reason": reason, "sequences": sequences})

    def _spans(self, sequence: TokenSequence) -> list[dict[str, Any]]:
        limit = self._max_length
        limit = next((image.start for image in sequence.images if image.start < limit < image.end), limit)
        runs = _RUNS.finditer(b"\0" + sequence.mask[1:limit])
        spans = [("trained" if run[0][0] else "untrained", *run.span()) for run in runs]
        if len(sequence.ids) > limit:
            spans.append(("cut", limit, sequence.length))
        marks = {image.start: image.mark for image in sequence.images}
        edges = [edge for image in sequence.images for edge in (image.start, image.end)]
        return [
            {"text": self._text_of(sequence.ids, start, end), "kind": kind, "tokens": end - start}
            | ({"image": marks[start]} if start in marks else {})
            for kind, first, last in spans
            for start, end in pairwise([first, *(edge for edge in edges if first < edge < last), last])
        ]

    def _text_of(self, ids: list[int], start: int, end: int) -> str:
        if not start:
            return self._codec.decode(ids[:end])
        # Some tokenizers drop the space that their first token starts with.
        return self._codec.decode(self._stop + ids[start:end])[self._stop_length :]


def _excerpt(value: Any) -> str:
    """Its first images lead, so that no mark is cut."""
    texts = [text for text in texts_in(value) if text]
    marks = [found[0] for text in texts for found in MARK.finditer(text)][:_EXCERPT_IMAGES]
    words = (MARK.sub("", text)[:_EXCERPT_CHARACTERS] for text in texts)
    return "".join(marks) + " · ".join(filter(None, words))[:_EXCERPT_CHARACTERS]


def histogram(lengths: NDArray[np.int64]) -> list[Bin]:
    """Even bins for the bulk, and one more for the outliers that would squeeze it into a corner."""
    longest, bulk = int(lengths.max()), _covering(lengths, 0.99)
    top = longest if longest <= 2 * bulk else bulk
    width = 1 << (top // _MOST_BINS).bit_length()
    edges = list(range(0, top + width + 1, width))
    if longest >= edges[-1]:
        edges.append(longest + 1)
    counts, _ = np.histogram(lengths, edges)
    return [Bin(start=edges[i], end=edges[i + 1], count=int(count)) for i, count in enumerate(counts)]


def suggest(lengths: NDArray[np.int64], context_length: int | None) -> int:
    """Room for every row, unless the longest hundredth would more than double it."""
    longest, bulk = int(lengths.max()), _covering(lengths, 0.99)
    return room_for(longest if longest <= 2 * bulk else bulk, context_length)


def room_for(length: int, context_length: int | None) -> int:
    return min(-(-length // _STEP) * _STEP, context_length or 2**20, 2**20)


def _covering(lengths: NDArray[np.int64], share: float) -> int:
    return int(np.quantile(lengths, share, method="higher"))
