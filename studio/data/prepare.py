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
from .audit.report import MIXED, Audit, Source, source_title
from .examples.images import NO_IMAGES, ONLY_SUPERVISED
from .examples.mapper import FIX_THE_ROWS, Example, Mapper, nothing_usable
from .examples.mapping import Mapping
from .images.sight import sight_of, why_blind
from .images.store import IMAGES, ImageStore
from .importing import new_folder, no_progress
from .mixing import Draw, draw, mixed_mappers
from .split import Split, Survey
from .table import Skip, TableFolder, texts_in
from .tokens.encoders import encoder_of
from .tokens.token_file import TokenFile
from .tokens.tokenizer import replacement_template, set_up_tokenizer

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
    folders = tokenizer_folder, model_folder or tokenizer_folder
    path = cache / _key(recipe, mappers.values(), folders, context_length, may_be_empty, inherited)
    if not path.exists():
        with new_folder(path) as folder:
            audit = _prepare(
                folder, recipe, mappers, folders, context_length, progress, may_be_empty, inherited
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


def _prepare(
    folder: Path,
    recipe: Recipe,
    mappers: dict[Source, Mapper],
    folders: tuple[Path, Path],
    context_length: int | None,
    progress: Progress,
    may_be_empty: bool,
    inherited: Sequence[int],
) -> Audit:
    dataset, (tokenizer_folder, model_folder) = mappers["dataset"], folders
    task = TASKS[dataset.task]
    survey = Survey(dataset, progress)
    if count := survey.skip_reasons[ONLY_SUPERVISED]:
        raise InputError(
            f"{count:,} of the rows have images, and {task.name.upper()} cannot learn from images. Set "
            f"`task: sft`, or `image: {NO_IMAGES}` to train on the text alone."
        )
    if not survey.rows:
        raise nothing_usable(survey.skip_reasons, FIX_THE_ROWS)
    share = 0 if "evaluation" in mappers else recipe.holdout
    split = survey.split(recipe.model_copy(update={"holdout": share}), inherited)
    judged = Survey(mappers["evaluation"]) if _needs_survey_of_evaluation(mappers) else None
    draws = _draws(recipe, mappers, split, survey, judged, progress)
    has_images = survey.images or (judged and judged.images) or any(one.has_images for one in draws.values())
    if has_images and (blind := why_blind(model_folder, recipe.model)):
        raise InputError(blind)
    data_has_reasoning = survey.has_reasoning or any(one.has_reasoning for one in draws.values())

    progress("Loading the tokenizer", 0, 0)
    seeing = (model_folder, folder / "tokenizer") if has_images else None
    setup = set_up_tokenizer(tokenizer_folder, recipe, task.has_prompts, data_has_reasoning, seeing)
    if sight_of(setup.tokenizer) and not seeing:
        # A run on text that goes on from one with images hands on its processor.
        for file in tokenizer_folder.glob("*processor_config.json"):
            (folder / "tokenizer").mkdir(exist_ok=True)
            shutil.copyfile(file, folder / "tokenizer" / file.name)
    setup.tokenizer.save_pretrained(folder / "tokenizer")
    max_length = min(recipe.max_length, context_length or recipe.max_length)
    everything = recipe.train_on == "everything"
    encoder = encoder_of(task.name)(setup.tokenizer, setup.template, max_length, everything)
    # Reasoning that the recipe turns off is not the template's fault.
    trial = TemplateSearch(ignored={"reasoning_dropped"} if recipe.thinking is False else set())

    with ExitStack() as files:
        prompts, held_out = split.prompts.keys(), split.held_out
        auditor = Auditor(
            folder, files, setup.tokenizer, dataset.task, max_length, prompts, held_out, survey.images
        )
        for source, mapper in mappers.items():
            stage = "Tokenising" if source == "dataset" else f"Tokenising {source_title(source)}"
            taken = split.taken if source == "dataset" else draws[source].rows if source in draws else None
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
                        trial.add(item, encoded)
                    elif source == "dataset":
                        auditor.leave_out(item.row)
            auditor.findings.explain("unused_columns", source, mapper.column_notes())
    # No other template has a place for an image.
    can_change = setup.template and not has_images
    offer = trial.offer(tokenizer_folder, recipe, task.name, data_has_reasoning) if can_change else None
    for id, (source, _) in auditor.images.items():
        ImageStore(folder / IMAGES).take(id, ImageStore(mappers[source].table.path / IMAGES))
    image_tokens = [tokens for _, tokens in auditor.images.values()]

    train, held = TokenFile(folder / "train"), TokenFile(folder / "held_out")
    sizes = np.array(auditor.lengths or [0])
    longest = int(sizes.max())
    roomy = room_for(longest, context_length)
    longer = roomy if roomy > max_length else None
    kept: dict[Source, TokenFile] = {"dataset": train, "evaluation": held}
    for source, tokens_kept in kept.items():
        if source in mappers and not (len(tokens_kept) or may_be_empty):
            advice = _advice(longer, int(sizes.min()), roomy, offer)
            problem = nothing_usable(auditor.findings.skip_reasons[source], advice)
            raise problem if source == "dataset" else InputError(f"In the evaluation dataset: {problem}")

    notes = dataset.table.table.notes + dataset.notes() + setup.notes
    notes += split.notes + [one.note for one in draws.values()]
    for source, mapper in mappers.items():
        own = (note for note in mapper.table.table.notes + mapper.notes() if note not in notes)
        notes += [f"In {source_title(source)}: {note}" for note in own]
    if max_length < min(recipe.max_length, longest) and not task.writes_answers:
        notes.append(f"The model takes {max_length:,} tokens at most, so rows are cut there.")
    if longest > roomy and context_length:
        notes.append(
            f"The longest row has {longest:,} tokens, and no maximum length holds more than {roomy:,} with "
            "this model. Shorten such rows, or split them into several."
        )
    if share and not len(held):
        spared = "images" if survey.images else "prompts"
        notes.append(f"No rows are held out: there are too few different {spared} to spare any.")
    if not task.writes_answers and (unused := auditor.never_trained(recipe.special_tokens)):
        notes.append(f"No trained text holds {', '.join(unused[:10])}, so the model will not write it.")
    if recipe.train_on != "answers" and task.weighs_tokens:
        notes.append(f"{dataset.task.upper()} learns from answers alone, so `train_on` has no effect.")
    tokens, trained = int(train.lengths.sum()), int(train.trained.sum())
    learnt_from = [mapper.table.table for source, mapper in mappers.items() if source != "evaluation"]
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
        teachers=sorted({name for table in learnt_from for name in table.teachers}),
        images=len(image_tokens),
        image_tokens=sum(image_tokens),
        most_image_tokens=max(image_tokens, default=0),
        image_uses=len(auditor.image_uses),
        image_use_tokens=sum(auditor.image_uses),
    )


def _advice(longer: int | None, shortest: int, most: int, offer: Offer | None) -> str:
    """For when no row is left."""
    if offer and "refused" in offer.mends:
        return offer.advice
    if shortest > most:
        return f"The shortest row has {shortest:,} tokens. Shorten the rows, or split them into several."
    return f"Set `max_length: {longer}`." if longer else "Correct the rows, or choose another model."


def _needs_survey_of_evaluation(mappers: dict[Source, Mapper]) -> bool:
    evaluation = mappers.get("evaluation")
    return evaluation is not None and (MIXED[0] in mappers or bool(evaluation.table.table.images))


def _draws(
    recipe: Recipe,
    mappers: dict[Source, Mapper],
    split: Split,
    own: Survey,
    judged: Survey | None,
    progress: Progress,
) -> dict[Source, Draw]:
    if not (mixed := [source for source in MIXED if source in mappers]):
        return {}
    judged_on = set(judged.prompts) if judged else split.held_out
    images = (judged or own).images_with(judged_on)
    own_rows = sum(split.prompts[prompt] for prompt in split.trained)
    return {
        source: draw(recipe, place, mappers[source], own_rows, judged_on, images, progress)
        for place, source in enumerate(mixed)
    }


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
