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
from ..protocol.specs import Progress
from ..recipe import Recipe
from ..tasks import TASKS, task_named
from .audit.auditor import Auditor, choose_held_out, histogram, prompt_key, room_for, suggest
from .audit.offers import Offer, TemplateTrial
from .audit.report import Audit, Source
from .examples.mapper import FIX_THE_ROWS, Example, Mapper, nothing_usable
from .examples.mapping import Mapping
from .examples.messages import has_reasoning
from .importing import new_folder, no_progress
from .table import Skip, TableFolder, texts_in
from .tokens.encoders import encoder_of
from .tokens.token_file import TokenFile
from .tokens.tokenizer import replacement_template, set_up_tokenizer

_SETTINGS = {
    *("model", "start_from", "chat_template", "thinking", "special_tokens"),
    *("holdout", "seed", "max_length", "trust_remote_code"),
}
_TOKENIZER_FILES = (
    "*token*",
    "vocab*",
    "merges.txt",
    "chat_template*",
    "additional_chat_templates/*",
    "config.json",
    "generation_config.json",
)
_BATCH_CHARACTERS = 200_000
_PACKAGE = Path(__file__).parents[1]


def prepare_data(
    recipe: Recipe,
    table: Path,
    eval_table: Path | None,
    tokenizer_folder: Path,
    context_length: int | None,
    cache: Path,
    progress: Progress = no_progress,
    may_be_empty: bool = False,
) -> Path:
    """The prepared folder, under `cache`. It is never changed once it is there.

    With `may_be_empty`, data of which the model can take no row still gets its audit.
    """
    recipe = recipe.model_copy(update={"chat_template": replacement_template(recipe, tokenizer_folder)})
    mappers: dict[Source, Mapper] = {"dataset": Mapper(TableFolder(table), Mapping.from_recipe(recipe))}
    if eval_table is not None:
        mappers["evaluation"] = _eval_mapper(eval_table, recipe, mappers["dataset"].task)
    if task_named(recipe.task).writes_answers and context_length:
        context_length = _room_for_prompts(recipe, context_length)
    path = cache / _key(recipe, mappers.values(), tokenizer_folder, context_length, may_be_empty)
    if not path.exists():
        with new_folder(path) as folder:
            audit = _prepare(
                folder, recipe, mappers, tokenizer_folder, context_length, progress, may_be_empty
            )
            (folder / "audit.json").write_text(audit.model_dump_json(indent=2), encoding="utf-8")
    return path


def _eval_mapper(table: Path, recipe: Recipe, task: str) -> Mapper:
    try:
        return Mapper(TableFolder(table), Mapping.from_recipe(recipe.model_copy(update={"task": task})))
    except InputError as error:
        raise InputError(f"In the evaluation dataset: {error}") from None


def _room_for_prompts(recipe: Recipe, context_length: int) -> int:
    if recipe.max_completion_length >= context_length:
        raise InputError(
            f"The model takes {context_length:,} tokens in all, which leaves no room for a prompt. "
            "Lower max_completion_length."
        )
    return context_length - recipe.max_completion_length


def _key(recipe: Recipe, mappers: Iterable[Mapper], tokenizer: Path, *others: object) -> str:
    settings = recipe.model_dump(include={*Mapping.model_fields, *_SETTINGS})
    tables = [(mapper.table.table.checksum, mapper.table.table.notes) for mapper in mappers]
    libraries = [version("transformers"), version("tokenizers")]
    digest = hashlib.sha256(json.dumps([settings, tables, libraries, others], sort_keys=True).encode())
    if "strftime_now(" in (recipe.chat_template or ""):
        digest.update(date.today().isoformat().encode())
    # With our own source in the key, an update never serves tokens that it would not make.
    files = sorted(file for part in ("data", "recipe", "tasks") for file in (_PACKAGE / part).rglob("*.py"))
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
    may_be_empty: bool,
) -> Audit:
    dataset = mappers["dataset"]
    task = TASKS[dataset.task]
    prompts, data_has_reasoning = _survey(_examples(dataset, "Checking rows", progress))
    share = 0 if "evaluation" in mappers else recipe.holdout
    held_out = choose_held_out(prompts, share, recipe.seed)

    progress("Loading the tokenizer", 0, 0)
    setup = set_up_tokenizer(tokenizer_folder, recipe, task.has_prompts, data_has_reasoning)
    setup.tokenizer.save_pretrained(folder / "tokenizer")
    max_length = min(recipe.max_length, context_length or recipe.max_length)
    everything = recipe.train_on == "everything"
    encoder = encoder_of(task.name)(setup.tokenizer, setup.template, max_length, everything)
    # Reasoning that the recipe turns off is not the template's fault.
    trial = TemplateTrial(ignored={"reasoning_dropped"} if recipe.thinking is False else set())

    with ExitStack() as files:
        auditor = Auditor(folder, files, setup.tokenizer, dataset.task, max_length, prompts.keys(), held_out)
        for source, mapper in mappers.items():
            stage = "Tokenising" if source == "dataset" else "Tokenising the evaluation rows"
            for batch in _batches(_examples(mapper, stage, progress)):
                results = encoder.encode([item for item in batch if isinstance(item, Example)])
                for item in batch:
                    if isinstance(item, Example):
                        encoded = next(results)
                        auditor.add(source, item, encoded)
                        trial.add(item, encoded)
                    else:
                        auditor.add_skip(source, item, mapper.table.cells(item.row))
            auditor.findings.explain("unused_columns", source, mapper.column_notes())
    offer = trial.offer(tokenizer_folder, recipe, task.name, data_has_reasoning) if setup.template else None

    train, held = TokenFile(folder / "train"), TokenFile(folder / "held_out")
    sizes = np.array(auditor.lengths or [0])
    longest = int(sizes.max())
    roomy = room_for(longest, context_length)
    longer = roomy if roomy > max_length else None
    for source, tokens_kept in zip(mappers, (train, held), strict=False):
        if not (len(tokens_kept) or may_be_empty):
            advice = _advice(longer, int(sizes.min()), roomy, offer)
            problem = nothing_usable(auditor.findings.skip_reasons[source], advice)
            raise problem if source == "dataset" else InputError(f"In the evaluation dataset: {problem}")

    notes = dataset.table.table.notes + dataset.notes() + setup.notes
    if evaluation := mappers.get("evaluation"):
        own = (note for note in evaluation.table.table.notes + evaluation.notes() if note not in notes)
        notes += [f"In the evaluation dataset: {note}" for note in own]
    if max_length < min(recipe.max_length, longest) and not task.writes_answers:
        notes.append(f"The model takes {max_length:,} tokens at most, so rows are cut there.")
    if longest > roomy and context_length:
        notes.append(
            f"The longest row has {longest:,} tokens, and no maximum length holds more than {roomy:,} with "
            "this model. Shorten such rows, or split them into several."
        )
    if share and not len(held):
        notes.append("No rows are held out: there are too few different prompts to spare any.")
    if not task.writes_answers and (unused := auditor.never_trained(recipe.special_tokens)):
        notes.append(f"No trained text holds {', '.join(unused[:10])}, so the model will not write it.")
    if recipe.train_on != "answers" and task.weighs_tokens:
        notes.append(f"{dataset.task.upper()} learns from answers alone, so `train_on` has no effect.")
    tokens, trained = int(train.lengths.sum()), int(train.trained.sum())
    return Audit(
        task=dataset.task,
        layout=dataset.describe(),
        checksum=dataset.table.table.checksum,
        source_rows=dataset.table.table.rows + dataset.table.table.unreadable,
        skipped_rows=auditor.findings.skip_reasons["dataset"].total(),
        train_rows=len(train) // task.rows_per_example,
        held_out_rows=len(held) // task.rows_per_example,
        tokens=tokens,
        trained_tokens=trained,
        trained_share=trained / max(tokens, 1),
        max_length=max_length,
        suggested_max_length=suggest(sizes, context_length),
        median_length=int(np.median(sizes)),
        longest=longest,
        histogram=histogram(sizes),
        findings=auditor.findings.summarise(longer, setup.thinking, offer),
        stop_token=setup.tokenizer.eos_token,
        stop_token_id=setup.tokenizer.eos_token_id,
        stop_token_ids=sorted(auditor.stop_ids | {setup.tokenizer.eos_token_id}),
        new_token_ids=setup.new_token_ids,
        vocabulary_size=max(setup.tokenizer.get_vocab().values()) + 1,
        thinking=setup.thinking,
        notes=notes,
        rows_without_answers=auditor.rows_without_answers,
    )


def _advice(longer: int | None, shortest: int, most: int, offer: Offer | None) -> str:
    """For when no row is left."""
    if offer and "refused" in offer.mends:
        return offer.advice
    if shortest > most:
        return f"The shortest row has {shortest:,} tokens. Shorten the rows, or split them into several."
    return f"Set `max_length: {longer}`." if longer else "Correct the rows, or choose another model."


def _survey(items: Iterable[Example | Skip]) -> tuple[Counter[int], bool]:
    """How often each prompt occurs, and whether any answer has reasoning."""
    prompts: Counter[int] = Counter()
    reasons: Counter[str] = Counter()
    reasoning = False
    for item in items:
        if isinstance(item, Skip):
            reasons[item.reason] += 1
        else:
            prompts[prompt_key(item)] += 1
            turns = item.data.get("messages") or item.data.get("chosen", ())
            reasoning = reasoning or any(map(has_reasoning, turns))
    if not prompts:
        raise nothing_usable(reasons, FIX_THE_ROWS)
    return prompts, reasoning


def _examples(mapper: Mapper, stage: str, progress: Progress) -> Iterator[Example | Skip]:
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
