"""The evaluate job: a result and its base on any table, loaded as a user would load them."""

import torch
from transformers import AutoConfig, AutoTokenizer

from ..data.prepare import prepare_data
from ..errors import TuneloftError
from ..job_folder import EvaluateSpec, JobFolder
from ..planning.plan import Note
from ..settings import Home
from ..verdict import Verdict
from .chat_model import ChatModel, Weights
from .engine import DTYPES
from .exporting import base_folder
from .judging.examiner import Examiner, Measurements
from .judging.held_out import HeldOut
from .judging.report import write_report
from .manifest import Manifest
from .reporting import announce, progress_reporter, tell


def run(spec: EvaluateSpec, folder: JobFolder) -> Verdict:
    manifest, progress = Manifest.load(spec.source), progress_reporter(folder)
    base = base_folder(manifest, progress)
    config = AutoConfig.from_pretrained(base, trust_remote_code=manifest.recipe.trust_remote_code)
    held_out = _read_rows(
        spec, manifest, getattr(config.get_text_config(), "max_position_embeddings", None), folder
    )
    loaded, is_full = ChatModel(), manifest.method == "full"

    def measure(who: str) -> Measurements:
        examiner = Examiner(
            loaded.model,
            DTYPES[manifest.plain_precision],
            held_out,
            progress,
            lambda text: tell(folder, Note(text=text)),
        )
        measurements = examiner.score(who)
        examiner.answer(who, measurements, spec.answers)
        return measurements

    try:
        announce(folder, f"Loading {manifest.base.name}")
        loaded.load(Weights.of(manifest, base))
        # New tokens get their first embeddings at random.
        torch.manual_seed(manifest.recipe.seed)
        loaded.fit(None, manifest.vocabulary_size)
        before = measure("base")
        announce(folder, "Loading the tuned model")
        if is_full:
            loaded.load(Weights.of(manifest, spec.source))
        else:
            loaded.fit(spec.source, manifest.vocabulary_size)
        after = measure("tuned")
    except torch.OutOfMemoryError:
        raise TuneloftError(
            "The model does not fit in the GPU's free memory. Close other programs that use it and try again."
        ) from None
    return write_report(folder.path, held_out, before, after, f"{spec.answers} answers were asked for")


def _read_rows(spec: EvaluateSpec, manifest: Manifest, context: int | None, folder: JobFolder) -> HeldOut:
    # Thinking is fixed at what the run used: left open, it would follow these rows instead.
    recipe = manifest.recipe
    if manifest.thinking is not None:
        recipe = recipe.model_copy(update={"thinking": manifest.thinking})
    cache, progress = Home.from_environment().cache, progress_reporter(folder)
    data = prepare_data(recipe, spec.table, spec.table, spec.source, context, cache, progress)
    tokenizer = AutoTokenizer.from_pretrained(data / "tokenizer", trust_remote_code=recipe.trust_remote_code)
    held_out = HeldOut(data, tokenizer, recipe)

    audit = held_out.audit
    if audit.checksum == manifest.data_checksum:
        text = (
            "The run was trained on this dataset, so these scores flatter it. Use rows that it has not seen."
        )
        tell(folder, Note(text=text, level="warning"))
    for finding in audit.findings:
        if finding.source == "evaluation" and finding.level == "warning" and finding.kind != "overlap":
            left_out = " They are left out." if finding.detail.startswith("They are skipped") else ""
            tell(folder, Note(text=f"{finding.title}: {finding.count:,}.{left_out}", level="warning"))
    return held_out
