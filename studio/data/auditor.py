"""Takes each tokenised row: cuts it, files it under training or held-out, and notes what is wrong with it."""

import json
import re
from array import array
from collections.abc import Container
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ..recipe import Task
from .audit import FindingKind, Source
from .chat_template import ControlToken
from .examples import Example
from .findings import Findings
from .holdout import fingerprint, prompt_key
from .messages import BadRow
from .records import RecordWriter, to_json
from .table import Cells, Skip, texts_in
from .token_file import TokenWriter
from .tokens import Encoded, Sequence

_RUNS = re.compile(rb"\x00+|\x01+")
_EXCERPT_CHARACTERS = 160


class Auditor:
    def __init__(
        self,
        folder: Path,
        files: ExitStack,
        tokenizer: Any,
        task: Task,
        max_length: int,
        prompts: Container[int],
        held_out: Container[int],
    ) -> None:
        """`prompts` are the keys of the dataset's prompts, and `held_out` those of them to keep aside."""
        self._tokenizer = tokenizer
        self._task = task
        self._max_length = max_length
        self._prompts = prompts
        self._held_out = held_out
        self._tokens = {use: files.enter_context(TokenWriter(folder / use)) for use in ("train", "held_out")}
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

    def add_skip(self, source: Source, skip: Skip, cells: Cells | None) -> None:
        kind: FindingKind = "unreadable" if cells is None else "unusable"
        self.findings.add(kind, source, skip.row, skip.reason, _excerpt(cells))
        self._skip(source, skip.row, skip.reason)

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
        self.lengths.extend(len(sequence.ids) for sequence in sequences)
        self.stop_ids |= encoded.stop_ids
        too_long = f"It has {max(len(s.ids) for s in sequences):,} tokens, and is cut after {limit:,}."
        if any(sequence.mask[limit - 1 : limit + 1] == b"\1\1" for sequence in sequences):
            find("cut", too_long)
        if any(b"\0\1" in sequence.mask[limit - 1 :] for sequence in sequences):
            find("lost", too_long)
        kept = [sequence for sequence in sequences if self._task == "grpo" or any(sequence.mask[1:limit])]
        if useless := self._why_useless(sequences, kept):
            kind, reason = useless
            if kind:
                find(kind, reason)
            self._skip(source, example.row, reason, [self._pieces(sequence) for sequence in sequences])
            return

        if encoded.dropped_reasoning:
            find("reasoning_dropped", "Its reasoning is left out.")
        if len(sequences) > 1 and self._task != "dpo":
            find("split", f"It makes {len(sequences):,} sequences.")
        first = self._first_seen.setdefault(fingerprint(source + to_json(example.data)), example.row)
        if first != example.row:
            find("duplicate", f"It repeats row {first}.")
        prompt = prompt_key(example)
        if source == "evaluation" and prompt in self._prompts:
            find("overlap", "The training data has the same prompt.")

        use = "held_out" if source == "evaluation" or prompt in self._held_out else "train"
        for sequence in kept:
            self._keep(use, example.row, sequence)
        self._views[source].add(example.row, {"use": use, "sequences": [self._pieces(s) for s in sequences]})

    def never_trained(self, tokens: list[str]) -> list[str]:
        return [t for t in tokens if self._tokenizer.convert_tokens_to_ids(t) not in self._trained_ids]

    def _why_useless(
        self, sequences: list[Sequence], kept: list[Sequence]
    ) -> tuple[FindingKind | None, str] | None:
        """With the finding to file the row under, unless it is already among the lost answers."""
        limit = self._max_length
        if not kept or (self._task == "dpo" and len(kept) < 2):
            return None, f"The answer starts after the maximum length of {limit:,} tokens."
        if self._task == "grpo" and len(sequences[0].ids) > limit:
            return "long_prompt", f"The prompt is longer than the maximum length of {limit:,} tokens."
        if self._task == "dpo" and kept[0].ids == kept[1].ids:
            return "unusable", "The chosen and the rejected answer are the same."
        if self._task == "dpo" and kept[0].ids[:limit] == kept[1].ids[:limit]:
            return "unusable", f"The two answers only differ after the maximum length of {limit:,} tokens."
        return None

    def _keep(self, use: str, row: int, sequence: Sequence) -> None:
        if self._task == "grpo":
            self._tokens[use].add(sequence.ids, np.frombuffer(sequence.mask, dtype=bool))
            self._requests[use].add(row, sequence.example)
            self.rows_without_answers += sequence.example["answer"] is None
            return
        # Whatever follows the last trained token would only cost time.
        end = sequence.mask.rindex(1, 0, self._max_length) + 1
        ids, mask = sequence.ids[:end], sequence.mask[:end]
        self._tokens[use].add(ids, np.frombuffer(mask, dtype=bool))
        if use == "held_out":
            self._held_out_examples.write(json.dumps({"row": row, **sequence.example}) + "\n")
        else:
            self._trained_ids.update(compress(ids, mask))

    def _skip(self, source: Source, row: int, reason: str, sequences: Any = ()) -> None:
        self.findings.skip_reasons[source][reason] += 1
        self._views[source].add(row, {"use": "skipped", "reason": reason, "sequences": sequences})

    def _pieces(self, sequence: Sequence) -> list[dict[str, Any]]:
        runs = _RUNS.finditer(b"\0" + sequence.mask[1 : self._max_length])
        spans = [("trained" if run[0][0] else "untrained", *run.span()) for run in runs]
        if len(sequence.ids) > self._max_length:
            spans.append(("cut", self._max_length, len(sequence.ids)))
        decode = self._tokenizer.backend_tokenizer.decode
        return [
            {"text": decode(sequence.ids[start:end], False), "kind": kind, "tokens": end - start}
            for kind, start, end in spans
        ]


def _excerpt(value: Any) -> str:
    return " · ".join(text[:_EXCERPT_CHARACTERS] for text in texts_in(value) if text)[:_EXCERPT_CHARACTERS]
