"""A table, a recipe and a tokenizer become a prepared folder: token files, an audit and the tokenizer.

audit.json        the Audit
train/ held_out/  token files, in the order of the source. For GRPO, `requests` holds each row's example
held_out.jsonl    for each row of held_out/, its example and its source `row`
tokenizer/        what the trainer loads and exports ship
findings/ views/  the rows of each finding, and every row's decoded tokens, for the pages
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import date
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..job_folder import Progress
from ..recipe import Recipe, Task
from . import lengths
from .audit import Audit, Source
from .auditor import Auditor
from .examples import FIX_THE_ROWS, Example, Mapper, nothing_usable
from .holdout import choose_held_out, prompt_key
from .importing import new_folder, no_progress
from .mapping import Mapping
from .messages import has_reasoning
from .table import Skip, TableFolder, texts_in
from .token_file import TokenFile
from .tokenizer import Tokenization, set_up_tokenizer
from .tokens import ChatEncoder, PairEncoder, PromptEncoder, TextEncoder

_SETTINGS = {
    "system",
    "prompt",
    "answer",
    "task",
    "train_on",
    "thinking",
    "special_tokens",
    "holdout",
    "seed",
}
_TOKENIZER_FILES = (
    "*token*",
    "vocab*",
    "merges.txt",
    "chat_template*",
    "config.json",
    "generation_config.json",
)
_BATCH_CHARACTERS = 200_000


def prepare_data(
    recipe: Recipe,
    table: Path,
    eval_table: Path | None,
    tokenizer_folder: Path,
    context_length: int | None,
    cache: Path,
    progress: Progress = no_progress,
) -> Path:
    """The prepared folder, under `cache`. It is never changed once it is there."""
    mappers: dict[Source, Mapper] = {"dataset": _mapper(table, recipe)}
    if eval_table is not None:
        mappers["evaluation"] = _eval_mapper(eval_table, recipe, mappers["dataset"].task)
    if recipe.task == "grpo" and context_length:
        context_length = _room_for_prompts(recipe, context_length)
    path = cache / _key(recipe, mappers.values(), tokenizer_folder, context_length)
    if not path.exists():
        with new_folder(path) as folder:
            audit = _prepare(folder, recipe, mappers, tokenizer_folder, context_length, progress)
            (folder / "audit.json").write_text(audit.model_dump_json(indent=2), encoding="utf-8")
    return path


def _mapper(table: Path, recipe: Recipe) -> Mapper:
    return Mapper(TableFolder(table), Mapping.from_recipe(recipe))


def _eval_mapper(table: Path, recipe: Recipe, task: str) -> Mapper:
    try:
        return _mapper(table, recipe.model_copy(update={"task": task}))
    except InputError as error:
        raise InputError(f"In the evaluation dataset: {error}") from None


def _room_for_prompts(recipe: Recipe, context_length: int) -> int:
    if recipe.max_completion_length >= context_length:
        raise InputError(
            f"The model takes {context_length:,} tokens in all, which leaves no room for a prompt. "
            "Lower max_completion_length."
        )
    return context_length - recipe.max_completion_length


def _key(recipe: Recipe, mappers: Iterable[Mapper], tokenizer: Path, context_length: int | None) -> str:
    settings = recipe.model_dump(include={*_SETTINGS, "max_length", "trust_remote_code"})
    tables = [(mapper.table.table.checksum, mapper.table.table.notes) for mapper in mappers]
    libraries = [version("transformers"), version("tokenizers")]
    digest = hashlib.sha256(
        json.dumps([settings, tables, libraries, context_length], sort_keys=True).encode()
    )
    # With this package's own source in the key, an update never serves tokens that it would not make.
    files = sorted(Path(__file__).parent.glob("*.py"))
    files += sorted(
        {file for pattern in _TOKENIZER_FILES for file in tokenizer.glob(pattern) if file.is_file()}
    )
    for file in files:
        content = file.read_bytes()
        digest.update(b"%b %d %b" % (file.name.encode(), len(content), content))
        if file.suffix != ".py" and b"strftime_now(" in content:
            digest.update(date.today().isoformat().encode())
    return digest.hexdigest()[:32]


def _prepare(
    folder: Path,
    recipe: Recipe,
    mappers: dict[Source, Mapper],
    tokenizer_folder: Path,
    context_length: int | None,
    progress: Progress,
) -> Audit:
    dataset = mappers["dataset"]
    prompts, data_has_reasoning = _survey(dataset, progress)
    share = 0 if "evaluation" in mappers else recipe.holdout
    held_out = choose_held_out(prompts, share, recipe.seed)

    progress("Loading the tokenizer", 0, 0)
    setup = set_up_tokenizer(tokenizer_folder, recipe, dataset.task != "text", data_has_reasoning)
    setup.tokenizer.save_pretrained(folder / "tokenizer")
    max_length = min(recipe.max_length, context_length or recipe.max_length)
    encoder = _encoder(setup, recipe, dataset.task, max_length)

    with ExitStack() as files:
        auditor = Auditor(folder, files, setup.tokenizer, dataset.task, max_length, prompts.keys(), held_out)
        for source, mapper in mappers.items():
            stage = "Tokenising" if source == "dataset" else "Tokenising the evaluation rows"
            for batch in _batches(_counted(mapper, stage, progress)):
                results = encoder.encode([item for item in batch if isinstance(item, Example)])
                for item in batch:
                    if isinstance(item, Example):
                        auditor.add(source, item, next(results))
                    else:
                        auditor.add_skip(source, item, mapper.table.cells(item.row))

    train, held = TokenFile(folder / "train"), TokenFile(folder / "held_out")
    sizes = np.array(auditor.lengths)
    longest = int(sizes.max(initial=0))
    roomy = lengths.room_for(longest, context_length)
    longer = roomy if roomy > max_length else None
    advice = f"Set `max_length: {longer}`." if longer else "Correct the rows, or choose another model."
    if not len(train):
        raise nothing_usable(auditor.findings.skip_reasons["dataset"], advice)
    if "evaluation" in mappers and not len(held):
        problem = nothing_usable(auditor.findings.skip_reasons["evaluation"], advice)
        raise InputError(f"In the evaluation dataset: {problem}")

    notes = dataset.table.table.notes + setup.notes
    if max_length < min(recipe.max_length, longest) and dataset.task != "grpo":
        notes.append(f"The model takes {max_length:,} tokens at most, so rows are cut there.")
    if share and not len(held):
        notes.append("No rows are held out: there are too few different prompts to spare any.")
    if dataset.task != "grpo" and (unused := auditor.never_trained(recipe.special_tokens)):
        notes.append(f"No trained text holds {', '.join(unused[:10])}, so the model will not write it.")
    if recipe.train_on == "everything" and dataset.task in ("dpo", "grpo"):
        notes.append(f"{dataset.task.upper()} learns from answers alone, so `train_on` has no effect.")
    sides = 2 if dataset.task == "dpo" else 1
    tokens, trained = int(train.lengths.sum()), int(train.trained.sum())
    return Audit(
        task=dataset.task,
        layout=dataset.describe(),
        checksum=dataset.table.table.checksum,
        source_rows=dataset.table.table.rows + dataset.table.table.unreadable,
        skipped_rows=auditor.findings.skip_reasons["dataset"].total(),
        train_rows=len(train) // sides,
        held_out_rows=len(held) // sides,
        tokens=tokens,
        trained_tokens=trained,
        trained_share=trained / tokens,
        max_length=max_length,
        suggested_max_length=lengths.suggest(sizes, context_length),
        median_length=int(np.median(sizes)),
        longest=longest,
        histogram=lengths.histogram(sizes),
        findings=auditor.findings.summarise(longer, setup.thinking),
        stop_token=setup.tokenizer.eos_token,
        stop_token_id=setup.tokenizer.eos_token_id,
        stop_token_ids=sorted(auditor.stop_ids | {setup.tokenizer.eos_token_id}),
        new_token_ids=setup.new_token_ids,
        vocabulary_size=max(setup.tokenizer.get_vocab().values()) + 1,
        thinking=setup.thinking,
        notes=notes,
        rows_without_answers=auditor.rows_without_answers,
    )


def _survey(mapper: Mapper, progress: Progress) -> tuple[Counter[int], bool]:
    """How often each prompt occurs, and whether any answer has reasoning."""
    prompts: Counter[int] = Counter()
    reasons: Counter[str] = Counter()
    reasoning = False
    for item in _counted(mapper, "Checking rows", progress):
        if isinstance(item, Skip):
            reasons[item.reason] += 1
        else:
            prompts[prompt_key(item)] += 1
            turns = item.data.get("messages") or item.data.get("chosen", ())
            reasoning = reasoning or any(map(has_reasoning, turns))
    if not prompts:
        raise nothing_usable(reasons, FIX_THE_ROWS)
    return prompts, reasoning


def _encoder(
    setup: Tokenization, recipe: Recipe, task: Task, max_length: int
) -> ChatEncoder | PairEncoder | PromptEncoder | TextEncoder:
    if setup.template is None:
        return TextEncoder(setup, max_length)
    if task == "dpo":
        return PairEncoder(setup.tokenizer, setup.template, max_length)
    if task == "grpo":
        return PromptEncoder(setup.tokenizer, setup.template)
    return ChatEncoder(setup.tokenizer, setup.template, max_length, recipe.train_on == "everything")


def _counted(mapper: Mapper, stage: str, progress: Progress) -> Iterator[Example | Skip]:
    total = mapper.table.table.rows + mapper.table.table.unreadable
    for done, item in enumerate(mapper, 1):
        progress(stage, done, total)
        yield item


def _batches(items: Iterable[Example | Skip]) -> Iterator[list[Example | Skip]]:
    """Enough text at a time to keep the tokenizer's threads busy, in little memory."""
    batch: list[Example | Skip] = []
    size = 0
    for item in items:
        batch.append(item)
        size += 100 + (sum(map(len, texts_in(item.data))) if isinstance(item, Example) else 0)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
