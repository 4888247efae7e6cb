"""A table, a recipe and a tokenizer become a prepared folder: token files, an audit and the tokenizer.

audit.json        the Audit
train/ held_out/  token files, in the order of the source. For GRPO, `requests` holds each row's example
held_out.jsonl    for each row of held_out/, its example and its source `row`
tokenizer/        what the trainer loads and exports ship
images/           the files of the images that the token files name
findings/ views/  the rows of each finding, and every row's decoded tokens, for the pages
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import date
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..protocol.specs import Progress
from ..recipe import Recipe
from ..tasks import TASKS, task_named
from .audit.auditor import Auditor, histogram, room_for, suggest
from .audit.offers import Offer, TemplateSearch
from .audit.report import Audit, Source, source_title
from .examples.mapper import Example, Mapper, nothing_usable
from .examples.mapping import Mapping
from .images.sight import sight_of, why_blind
from .images.store import IMAGES, ImageStore
from .importing import new_folder, no_progress
from .mixing import mixed_mappers
from .selection import RowSelection, select_rows
from .table import Skip, TableFolder, texts_in
from .tokens.encoders import encoder_of
from .tokens.token_file import TokenFile
from .tokens.tokenizer import Tokenization, replacement_template, set_up_tokenizer

_SETTINGS = {
    *("model", "start_from", "chat_template", "thinking", "special_tokens"),
    *("holdout", "seed", "max_length", "trust_remote_code", "max_rows", "mix", "max_image_size"),
}
_TOKENIZER_FILES = (
    "*token*",
    "vocab*",
    "merges.txt",
    "chat_template*",
    "additional_chat_templates/*",
    "config.json",
    "*processor_config.json",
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
    mix_tables: Sequence[Path] = (),
    inherited: Sequence[int] = (),
    model_folder: Path | None = None,
) -> Path:
    """The prepared folder, under `cache`. It is never changed once it is there.

    With `may_be_empty`, data of which the model can take no row still gets its audit. `inherited` are
    prompts to hold out. `model_folder` has the image processor, where the tokenizer's folder is another.
    """
    recipe = recipe.model_copy(update={"chat_template": replacement_template(recipe, tokenizer_folder)})
    mappers: dict[Source, Mapper] = {"dataset": Mapper(TableFolder(table), Mapping.from_recipe(recipe))}
    if eval_table is not None:
        mappers["evaluation"] = _eval_mapper(eval_table, recipe, mappers["dataset"].task)
    mappers |= mixed_mappers(recipe, mix_tables, mappers["dataset"].task)
    if task_named(recipe.task).writes_answers and context_length:
        context_length = _room_for_prompts(recipe, context_length)
    model_folder = model_folder or tokenizer_folder
    folders = tokenizer_folder, model_folder
    path = cache / _key(recipe, mappers.values(), folders, context_length, may_be_empty, inherited)
    if not path.exists():
        rows = select_rows(recipe, mappers, inherited, progress)
        with new_folder(path) as folder:
            preparation = _Preparation(folder, recipe, rows, tokenizer_folder, model_folder, context_length)
            audit = preparation.run(progress, may_be_empty)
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


def _key(recipe: Recipe, mappers: Iterable[Mapper], folders: Iterable[Path], *others: object) -> str:
    settings = recipe.model_dump(include={*Mapping.model_fields, *_SETTINGS})
    tables = [(mapper.table.table.checksum, mapper.table.table.notes) for mapper in mappers]
    libraries = [version("transformers"), version("tokenizers")]
    digest = hashlib.sha256(json.dumps([settings, tables, libraries, others], sort_keys=True).encode())
    if "strftime_now(" in (recipe.chat_template or ""):
        digest.update(date.today().isoformat().encode())
    # With our own source in the key, an update never serves tokens that it would not make.
    files = sorted(file for part in ("data", "recipe", "tasks") for file in (_PACKAGE / part).rglob("*.py"))
    files += sorted(
        {
            file
            for one in folders
            for pattern in _TOKENIZER_FILES
            for file in one.glob(pattern)
            if file.is_file()
        }
    )
    for file in files:
        content = file.read_bytes()
        digest.update(b"%b %d %b" % (file.name.encode(), len(content), content))
        if file.suffix != ".py" and b"strftime_now(" in content:
            digest.update(date.today().isoformat().encode())
    return digest.hexdigest()[:32]


class _Preparation:
    """Fills one prepared folder."""

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        rows: RowSelection,
        tokenizer_folder: Path,
        model_folder: Path,
        context_length: int | None,
    ) -> None:
        self._folder, self._recipe, self._rows = folder, recipe, rows
        self._tokenizer_folder, self._model_folder = tokenizer_folder, model_folder
        self._task = TASKS[rows.mappers["dataset"].task]
        self._context_length = context_length
        self._max_length = min(recipe.max_length, context_length or recipe.max_length)

    def run(self, progress: Progress, may_be_empty: bool) -> Audit:
        recipe, rows = self._recipe, self._rows
        if rows.has_images and (blind := why_blind(self._model_folder, recipe.model)):
            raise InputError(blind)
        progress("Loading the tokenizer", 0, 0)
        setup = self._save_tokenizer()
        # Reasoning that the recipe turns off is not the template's fault.
        search = TemplateSearch(ignored={"reasoning_dropped"} if recipe.thinking is False else set())
        auditor, offer = self._tokenise(setup, search, progress), None
        # No other template has a place for an image.
        if setup.template and not rows.has_images:
            offer = search.offer(self._tokenizer_folder, recipe, self._task.name, rows.has_reasoning)
        for id, (source, _) in auditor.images.items():
            ImageStore(self._folder / IMAGES).take(id, ImageStore(rows.mappers[source].table.path / IMAGES))
        return self._audit(setup, auditor, offer, may_be_empty)

    def _save_tokenizer(self) -> Tokenization:
        source, target, rows = self._tokenizer_folder, self._folder / "tokenizer", self._rows
        seeing = (self._model_folder, target) if rows.has_images else None
        setup = set_up_tokenizer(source, self._recipe, self._task.has_prompts, rows.has_reasoning, seeing)
        if sight_of(setup.tokenizer) and not seeing:
            # A run on text that goes on from one with images hands on its processor.
            target.mkdir(exist_ok=True)
            for file in source.glob("*processor_config.json"):
                shutil.copyfile(file, target / file.name)
        setup.tokenizer.save_pretrained(target)
        return setup

    def _tokenise(self, setup: Tokenization, search: TemplateSearch, progress: Progress) -> Auditor:
        rows, task, max_length = self._rows, self._task.name, self._max_length
        everything = self._recipe.train_on == "everything"
        encoder = encoder_of(task)(setup.tokenizer, setup.template, max_length, everything)
        prompts, held_out = rows.split.prompts.keys(), rows.split.held_out
        with ExitStack() as files:
            auditor = Auditor(
                self._folder, files, setup.tokenizer, task, max_length, prompts, held_out, rows.survey.images
            )
            for source, mapper in rows.mappers.items():
                stage = "Tokenising" if source == "dataset" else f"Tokenising {source_title(source)}"
                taken = rows.taken_from(source)
                for batch in _batches(_examples(mapper, stage, progress)):
                    wanted = {
                        item.row: item
                        for item in batch
                        if isinstance(item, Example) and (taken is None or item.row in taken)
                    }
                    results = encoder.encode(list(wanted.values()))
                    for item in batch:
                        if isinstance(item, Skip):
                            auditor.add_skip(source, item, mapper.table.cells(item.row))
                        elif item.row in wanted:
                            encoded = next(results)
                            auditor.add(source, item, encoded)
                            search.add(item, encoded)
                        elif source == "dataset":
                            auditor.leave_out(item.row)
                auditor.findings.explain("unused_columns", source, mapper.column_notes())
        return auditor

    def _audit(self, setup: Tokenization, auditor: Auditor, offer: Offer | None, may_be_empty: bool) -> Audit:
        mappers, task, tokenizer = self._rows.mappers, self._task, setup.tokenizer
        train, held_out = TokenFile(self._folder / "train"), TokenFile(self._folder / "held_out")
        sizes = np.array(auditor.lengths or [0])
        longest = int(sizes.max())
        roomy = room_for(longest, self._context_length)
        longer = roomy if roomy > self._max_length else None
        kept: dict[Source, TokenFile] = {"dataset": train, "evaluation": held_out}
        for source, tokens_kept in kept.items():
            if source in mappers and not (len(tokens_kept) or may_be_empty):
                advice = _advice(longer, int(sizes.min()), roomy, offer)
                problem = nothing_usable(auditor.findings.skip_reasons[source], advice)
                raise problem if source == "dataset" else InputError(f"In the evaluation dataset: {problem}")

        table = mappers["dataset"].table.table
        tokens, trained = int(train.lengths.sum()), int(train.trained.sum())
        learnt_from = [mapper.table.table for source, mapper in mappers.items() if source != "evaluation"]
        image_tokens = [count for _, count in auditor.images.values()]
        return Audit(
            task=task.name,
            layout=mappers["dataset"].describe(),
            checksum=table.checksum,
            source_rows=table.source_rows,
            skipped_rows=auditor.findings.skip_reasons["dataset"].total(),
            train_rows=len(train) // task.rows_per_example,
            held_out_rows=len(held_out) // task.rows_per_example,
            tokens=tokens,
            trained_tokens=trained,
            trained_share=trained / max(tokens, 1),
            max_length=self._max_length,
            suggested_max_length=suggest(sizes, self._context_length),
            median_length=int(np.median(sizes)),
            longest=longest,
            histogram=histogram(sizes),
            findings=auditor.findings.summarise(longer, setup.thinking, offer),
            stop_token=tokenizer.eos_token,
            stop_token_id=tokenizer.eos_token_id,
            stop_token_ids=sorted(auditor.stop_ids | {tokenizer.eos_token_id}),
            new_token_ids=setup.new_token_ids,
            vocabulary_size=max(tokenizer.get_vocab().values()) + 1,
            thinking=setup.thinking,
            notes=[*self._notes_on_reading(setup), *self._notes_on_tokens(auditor, longest, len(held_out))],
            rows_without_answers=auditor.rows_without_answers,
            teachers=sorted({name for one in learnt_from for name in one.teachers}),
            images=len(image_tokens),
            image_tokens=sum(image_tokens),
            most_image_tokens=max(image_tokens, default=0),
            image_uses=len(auditor.image_uses),
            image_use_tokens=sum(auditor.image_uses),
        )

    def _notes_on_reading(self, setup: Tokenization) -> list[str]:
        rows, dataset = self._rows, self._rows.mappers["dataset"]
        notes = dataset.table.table.notes + dataset.notes() + setup.notes
        notes += rows.split.notes + [one.note for one in rows.draws.values()]
        for source, mapper in rows.mappers.items():
            own = (note for note in mapper.table.table.notes + mapper.notes() if note not in notes)
            notes += [f"In {source_title(source)}: {note}" for note in own]
        return notes

    def _notes_on_tokens(self, auditor: Auditor, longest: int, held_out_rows: int) -> Iterator[str]:
        recipe, task = self._recipe, self._task
        if self._max_length < min(recipe.max_length, longest) and not task.writes_answers:
            yield f"The model takes {self._max_length:,} tokens at most, so rows are cut there."
        if self._context_length and longest > (roomy := room_for(longest, self._context_length)):
            yield (
                f"The longest row has {longest:,} tokens, and no maximum length holds more than {roomy:,} "
                "with this model. Shorten such rows, or split them into several."
            )
        if self._rows.held_out_share and not held_out_rows:
            spared = "images" if self._rows.survey.images else "prompts"
            yield f"No rows are held out: there are too few different {spared} to spare any."
        if not task.writes_answers and (unused := auditor.never_trained(recipe.special_tokens)):
            yield f"No trained text holds {', '.join(unused[:10])}, so the model will not write it."
        if recipe.train_on != "answers" and task.weighs_tokens:
            yield f"{task.name.upper()} learns from answers alone, so `train_on` has no effect."


def _advice(longer: int | None, shortest: int, most: int, offer: Offer | None) -> str:
    """For when no row is left."""
    if offer and "refused" in offer.mends:
        return offer.advice
    if shortest > most:
        return f"The shortest row has {shortest:,} tokens. Shorten the rows, or split them into several."
    return f"Set `max_length: {longer}`." if longer else "Correct the rows, or choose another model."


def _examples(mapper: Mapper, stage: str, progress: Progress) -> Iterator[Example | Skip]:
    total = mapper.table.table.source_rows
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
