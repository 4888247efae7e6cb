"""The prepare job: fix the model, tokenise and audit the data, and plan the run. It never loads torch."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from pydantic import RootModel

from ...data.audit.report import Audit, load_audit
from ...data.prepare import prepare_data
from ...data.split import held_out_prompts
from ...data.table import TableFolder
from ...data.tokens.token_file import TokenFile
from ...errors import InputError
from ...files import link_or_copy, write_whole
from ...grading.catalog import check_rewards
from ...grading.judge import what_is_sent
from ...hardware.detect import cpu, training_device
from ...hardware.device import Device
from ...home import Home
from ...models.bases import confirmed, difference, doubt_about
from ...models.fingerprints import fingerprint_of
from ...models.formats import read_json
from ...models.shape import ModelShape
from ...models.snapshots import Found, download_weights, find_model
from ...models.towers import Tower
from ...planning.cards import CARDS
from ...planning.images import ImageWork
from ...planning.plan import Note, Plan
from ...planning.planner import make_plan
from ...planning.search import Work
from ...planning.steps import full_lengths
from ...protocol.job_folder import JobFolder
from ...protocol.manifest import Manifest
from ...protocol.results import Prepared, Snapshot
from ...protocol.specs import PrepareSpec
from ...recipe import Recipe
from ...tasks import TASKS
from ...units import size
from ..export.support import supported_exports
from ..reporting import announce, progress_reporter, tell, warn
from ..sizing.shapes import count_weights, read_shape
from ..verdict.for_graders import prepare_graders


def run(spec: PrepareSpec, folder: JobFolder) -> Prepared:
    recipe, progress = spec.recipe, progress_reporter(folder)
    earlier = Manifest.load(folder.start) if recipe.start_from else None
    announce(folder, f"Finding {recipe.model}")
    known = _known_base(recipe, earlier, folder)
    found = _find(recipe, known, folder)
    shape = read_shape(found.snapshot, recipe.trust_remote_code)

    tokenizer = folder.start if earlier else found.snapshot.path
    cache = Home.from_environment().cache
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(count_weights, shape, found.snapshot, recipe.trust_remote_code, cache)
        inherited, unlike_parent = _inherit_held_out(spec, folder)
        data = prepare_data(
            *(recipe, spec.table, spec.eval_table, tokenizer, shape.context_length, cache, progress),
            mix_tables=spec.mix_tables,
            inherited=inherited,
            model_folder=found.snapshot.path,
        )
        shape, doubts = counting.result()
    if not doubts:
        _check_targets(recipe, shape)
    shutil.rmtree(folder.data, ignore_errors=True)
    shutil.copytree(data, folder.data, copy_function=link_or_copy)
    audit = load_audit(data)

    train, held_out = TokenFile(data / "train"), TokenFile(data / "held_out")
    lengths = full_lengths(recipe, audit.task, train.lengths)
    if TASKS[audit.task].writes_answers:
        check_rewards(recipe.rewards, has_answers=audit.rows_without_answers < len(train) + len(held_out))
    work = Work(
        recipe=recipe,
        shape=shape,
        device=_device(spec),
        lengths=lengths,
        # What GRPO's rows grow by is trained.
        trained_share=float((train.trained + lengths - train.lengths).sum() / lengths.sum()),
        held_out_lengths=full_lengths(recipe, audit.task, held_out.lengths),
        task=audit.task,
        has_vllm=find_spec("vllm") is not None,
        tokens=train,
        free_ram=None if spec.card or recipe.cluster else cpu().free_bytes,
        images=_image_work(audit, found.snapshot.path, int(train.lengths.sum())),
    )
    if earlier and earlier.method != "full":
        _check_continues(recipe, earlier, audit)
        if recipe.method == "auto":
            work = work.with_settings(method=earlier.method)
    slowdowns = () if recipe.cluster else spec.past_slowdowns
    plan = make_plan(work, hypothetical=spec.card is not None, past_slowdowns=slowdowns)
    plan.notes += doubts + unlike_parent
    sent = [Note(text=text) for text in what_is_sent([*recipe.rewards, *recipe.graders])]
    if audit.images and any(grader.is_judge for grader in recipe.graders):
        sent.append(Note(text="A judge reads only text, and is not shown the images.", level="warning"))
    plan.notes += sent
    if known and (doubt := doubt_about(known)):
        plan.notes.append(Note(text=doubt, level="warning"))
    _check_disk(plan, found, folder)
    if found.hub_unreachable:
        plan.notes.append(
            Note(text=f"The Hub was not reached, or refused, so the copy of {recipe.model} here is used.")
        )

    exports, limits = supported_exports(plan.execution.method, found.snapshot.path, data / "tokenizer")
    prepared = Prepared(model=found.snapshot, audit=audit, plan=plan, exports=exports, export_limits=limits)
    if spec.for_training:
        if plan.refusal:
            tell(folder, plan.refusal)
            raise InputError(plan.refusal.text)
        for note in sent + unlike_parent:
            tell(folder, note)
        for note in prepare_graders(recipe, folder.data, spec.eval_table or spec.table):
            tell(folder, note)
        download_weights(found, progress)
        if known:
            confirmed(known.model_copy(update={"path": found.snapshot.path}), progress)
        prepared.model.fingerprint = fingerprint_of(found.snapshot.path)
    folder.prepared.write_text(prepared.model_dump_json(), encoding="utf-8")
    return prepared


def _image_work(audit: Audit, model: Path, training_tokens: int) -> ImageWork | None:
    if not audit.images:
        return None
    tower, share = (
        Tower.from_config(read_json(model / "config.json")),
        audit.image_use_tokens / training_tokens,
    )
    return ImageWork(tower, audit.images, audit.image_tokens, audit.most_image_tokens, share)


def _inherit_held_out(spec: PrepareSpec, folder: JobFolder) -> tuple[list[int], list[Note]]:
    """The prompts that a clone's parent held out, or else why there are none."""
    recipe, parent = spec.recipe, spec.parent
    if folder.inherited.exists() or not recipe.cloned_from or recipe.eval_dataset or not recipe.holdout:
        return folder.inherited_prompts(), []
    if parent is None or parent.table is None:
        reason = "The run that this was cloned from, or its dataset, is no longer here"
    elif changed := [
        name
        for name in ("holdout", "seed", "max_rows", "eval_dataset")
        if getattr(recipe, name) != getattr(parent.recipe, name)
    ]:
        reason = f"The run that this was cloned from had another `{changed[0]}`"
    else:
        try:
            prompts = held_out_prompts(parent, TableFolder(parent.table), recipe)
        except InputError:
            # Its templates never fitted, so it held nothing out.
            return [], []
        write_whole(folder.inherited, RootModel[list[int]](prompts))
        return prompts, []
    return [], [Note(text=f"{reason}, so held-out rows are chosen anew.")]


def _known_base(recipe: Recipe, earlier: Manifest | None, folder: JobFolder) -> Snapshot | None:
    """The model that weights which this run goes on from were trained on."""
    if folder.kept_steps() and folder.prepared.exists():
        return Prepared.model_validate_json(folder.prepared.read_bytes()).model
    if earlier is None:
        return None
    base, named, before = earlier.base, Path(recipe.model), earlier.recipe.model
    if recipe.model != before and named != Path(before).resolve():
        if not base.fingerprint or not named.is_absolute() or difference(base, named):
            raise InputError(
                f"The run to start from trained {before}. Set model to that, or to a copy of it."
            )
        base = base.model_copy(update={"name": recipe.model, "commit": None, "path": named})
    return None if earlier.method == "full" else base


def _find(recipe: Recipe, known: Snapshot | None, folder: JobFolder) -> Found:
    if known is None:
        return (
            find_model(str(folder.start)) if recipe.start_from else find_model(recipe.model, recipe.revision)
        )
    if known.commit:
        return find_model(known.name, known.commit)
    return find_model(str(confirmed(known, progress_reporter(folder)).path))


def with_confirmed_base(folder: JobFolder) -> Prepared:
    """What this job left, for a train job: the model may have moved or changed while the run waited."""
    prepared = Prepared.model_validate_json(folder.prepared.read_bytes())
    prepared.model = confirmed(prepared.model, progress_reporter(folder))
    if doubt := doubt_about(prepared.model):
        warn(folder, doubt)
    return prepared


def _check_targets(recipe: Recipe, shape: ModelShape) -> None:
    if wrong := [name for name in recipe.target_modules if name not in shape.projections]:
        present = ", ".join(sorted(shape.projections))
        raise InputError(f"This model has no {wrong[0]}. Choose target modules from: {present}.")
    if recipe.train_experts and recipe.method != "full" and not shape.expert_weights:
        raise InputError("This model has no experts that can take an adapter. Turn train_experts off.")


def _device(spec: PrepareSpec) -> Device:
    """What one rank has."""
    recipe = spec.recipe
    card = spec.card or (recipe.cluster.card if recipe.cluster else None)
    if card in CARDS:
        return CARDS[card].device
    if card not in (None, "cpu"):
        raise InputError(f"There is no card called {card!r}. Choose from: {', '.join(CARDS)}.")
    device = cpu() if card else training_device()
    # Runs take turns, so memory that our own workers hold now is free by the time this one starts.
    free = device.total_bytes if spec.device_busy or recipe.cluster else spec.free_bytes or device.free_bytes
    sharing = recipe.processes if device.kind == "cpu" else 1
    cores = device.cores and max(1, device.cores // sharing)
    return device.model_copy(update={"free_bytes": free // sharing, "cores": cores})


def _check_continues(recipe: Recipe, earlier: Manifest, audit: Audit) -> None:
    before = earlier.recipe
    if recipe.method == "full":
        raise InputError(
            "An adapter cannot be fully tuned. Export it merged, and give that folder as the model."
        )
    for setting in ("lora_rank", "lora_alpha", "target_modules", "train_experts", "train_vision"):
        if getattr(recipe, setting) != getattr(before, setting):
            raise InputError(
                f"The adapter to start from has {setting}: {getattr(before, setting)}. Keep that."
            )
    if set(audit.new_token_ids) - set(earlier.token_ids):
        raise InputError(
            "Special tokens cannot be added to an existing adapter. Export it merged, and give that folder "
            "as the model."
        )


def _check_disk(plan: Plan, found: Found, folder: JobFolder) -> None:
    needs = {folder.path: plan.execution.disk_bytes, found.snapshot.path: sum(found.missing.values())}
    for path in needs:
        need = sum(more for other, more in needs.items() if other.stat().st_dev == path.stat().st_dev)
        free = shutil.disk_usage(path).free
        if need > free and not (plan.hypothetical or plan.refusal):
            plan.refusal = Note(
                text=f"The run needs {size(need)} on the disk of {path}, which has {size(free)} free. "
                "Free some space, or move TUNELOFT_JOBS and HF_HOME.",
                level="warning",
            )
