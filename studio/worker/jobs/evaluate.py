"""The evaluate job: a result and its base on any table, loaded as a user would load them."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from ...data.examples.mapper import FIX_THE_ROWS
from ...data.examples.mapping import MappingError, list_columns
from ...data.prepare import prepare_data
from ...data.table import TableFolder
from ...errors import InputError
from ...home import Home
from ...models.bases import base_folder, doubt_about
from ...protocol.job_folder import JobFolder
from ...protocol.manifest import Manifest
from ...protocol.specs import EvaluateSpec, TrainedRows
from ...protocol.verdict import Verdict
from ...recipe import Recipe
from ..model.inference import InferenceModel
from ..model.memory import out_of_memory_means
from ..model.precision import DTYPES
from ..model.weights import Weights
from ..reporting import announce, inform, progress_reporter, warn
from ..verdict.evaluator import Evaluator, ModelOutputs
from ..verdict.for_graders import held_out_columns
from ..verdict.held_out import HeldOut
from ..verdict.report import write_report
from ..verdict.seen_rows import doubts_about
from ..vision.reading import images_in


def run(spec: EvaluateSpec, folder: JobFolder) -> Verdict:
    with ExitStack() as afterwards:
        return _evaluate(spec, folder, afterwards)


def _evaluate(spec: EvaluateSpec, folder: JobFolder, afterwards: ExitStack) -> Verdict:
    manifest, progress = Manifest.load(spec.source), progress_reporter(folder)
    base = base_folder(manifest, progress)
    if doubt := doubt_about(manifest.base):
        warn(folder, doubt)
    config = AutoConfig.from_pretrained(base, trust_remote_code=manifest.recipe.trust_remote_code)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    held_out = _read_rows(spec, manifest, base, context, folder, afterwards)
    doubts = _doubts(spec, manifest, held_out)
    for doubt in doubts:
        warn(folder, doubt)
    loaded, is_full = InferenceModel(), manifest.method == "full"

    def measure(who: str) -> ModelOutputs:
        evaluator = Evaluator(
            loaded.model,
            DTYPES[manifest.plain_precision],
            held_out,
            progress,
            partial(inform, folder),
        )
        measurements = evaluator.score(who)
        evaluator.answer(who, measurements, held_out.questions_in(spec.answers))
        return measurements

    with out_of_memory_means(
        "The model does not fit in the GPU's free memory. Close other programs that use it and try again."
    ):
        announce(folder, f"Loading {manifest.base.name}")
        loaded.load(Weights.of(manifest, base, None if is_full else spec.source))
        # New tokens get their first embeddings at random.
        torch.manual_seed(manifest.recipe.seed)
        loaded.fit(None, manifest.vocabulary_size)
        before = measure("base")
        # An earlier full run is this one's base.
        start = before if spec.start else None
        if spec.start and Manifest.load(spec.start).method != "full":
            loaded.fit(spec.start, manifest.vocabulary_size)
            start = measure("earlier")
        announce(folder, "Loading the tuned model")
        if is_full:
            loaded.load(Weights.of(manifest, spec.source))
        else:
            loaded.fit(spec.source, manifest.vocabulary_size)
        after = measure("tuned")
    why = f"{spec.answers} answers were asked for"
    labels = manifest.verdict.labels if manifest.verdict else []
    return write_report(folder.path, held_out, before, after, why, start, doubts, progress, labels)


def _doubts(spec: EvaluateSpec, manifest: Manifest, held_out: HeldOut) -> list[str]:
    trained_on = list(spec.trained_on)
    if held_out.audit.checksum == manifest.data_checksum:
        inherited = trained_on[0].inherited if trained_on else []
        trained_on[:1] = [TrainedRows(recipe=manifest.recipe, table=spec.table, inherited=inherited)]
    doubts = doubts_about(spec.table, manifest.recipe, trained_on)
    if manifest.recipe.start_from and not spec.start:
        doubts.append("The run that it started from is no longer here, so this is against the base model.")
    return doubts


def _read_rows(
    spec: EvaluateSpec,
    manifest: Manifest,
    base: Path,
    context: int | None,
    folder: JobFolder,
    afterwards: ExitStack,
) -> HeldOut:
    # The result's tokenizer has the run's template already.
    recipe = manifest.recipe.model_copy(update={"chat_template": None})
    # Thinking is fixed at what the run used: left open, it would follow these rows instead.
    if manifest.thinking is not None:
        recipe = recipe.model_copy(update={"thinking": manifest.thinking})
    cache, progress = Home.from_environment().cache, progress_reporter(folder)
    try:
        data = prepare_data(
            recipe, spec.table, spec.table, spec.source, context, cache, progress, model_folder=base
        )
    except MappingError:
        raise InputError(_other_columns(spec, recipe)) from None
    except InputError as error:
        raise InputError(str(error).replace(FIX_THE_ROWS, "Correct the rows in the file.")) from None
    tokenizer = AutoTokenizer.from_pretrained(data / "tokenizer", trust_remote_code=recipe.trust_remote_code)
    held_out = HeldOut(
        data, tokenizer, recipe, images=afterwards.enter_context(images_in(data, recipe, folder))
    )
    held_out.columns = held_out_columns(recipe, data, spec.table)

    for finding in held_out.audit.findings:
        if finding.source == "evaluation" and finding.level == "warning" and finding.kind != "overlap":
            left_out = " They are left out." if finding.detail.startswith("They are skipped") else ""
            warn(folder, f"{finding.title}: {finding.count:,}.{left_out}")
    return held_out


def _other_columns(spec: EvaluateSpec, recipe: Recipe) -> str:
    """The mapper's own advice is to change the templates, which are the run's and stay as they are."""
    has = f"This dataset has the columns {list_columns(TableFolder(spec.table).table.columns)}"
    own = next((rows.table for rows in spec.trained_on), None)
    templates = [f'"{text[:80]}"' for text in (recipe.prompt, recipe.answer) if text]
    if own:
        needs = f"the run was trained on {list_columns(TableFolder(own).table.columns)}"
    else:
        needs = f"the run reads {' and '.join(templates) or 'a known layout, such as question and answer'}"
    return f"{has}, and {needs}. Give the file's columns those names, and score it again."
