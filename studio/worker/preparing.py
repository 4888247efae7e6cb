"""The prepare job: fix the model, tokenise and audit the data, and plan the run. It never loads torch."""

import shutil
from dataclasses import replace
from importlib.util import find_spec

from transformers import AutoConfig

from ..data.audit import Audit, load_audit
from ..data.prepare import prepare_data
from ..data.token_file import TokenFile
from ..errors import InputError
from ..hardware.detect import cpu, training_device
from ..hardware.device import Device
from ..job_folder import JobFolder, PrepareSpec
from ..models import Found, download_weights, find_model
from ..planning.cards import CARDS
from ..planning.plan import Note, Plan
from ..planning.planner import make_plan
from ..planning.search import Work
from ..planning.shape import ModelShape
from ..planning.steps import full_lengths
from ..prepared import Prepared
from ..recipe import Recipe
from ..rewards.catalog import check_rewards
from ..settings import Home
from ..units import size
from .export_support import supported_exports
from .files import link_or_copy
from .manifest import Manifest
from .reporting import announce, progress_reporter, tell


def run(spec: PrepareSpec, folder: JobFolder) -> Prepared:
    recipe, progress = spec.recipe, progress_reporter(folder)
    earlier = Manifest.load(folder.start) if recipe.start_from else None
    announce(folder, f"Finding {recipe.model}")
    found = _find(recipe, earlier, folder)
    shape = _read_shape(found, recipe)

    tokenizer = folder.start if earlier else found.snapshot.path
    cache = Home.from_environment().cache
    data = prepare_data(recipe, spec.table, spec.eval_table, tokenizer, shape.context_length, cache, progress)
    shutil.rmtree(folder.data, ignore_errors=True)
    shutil.copytree(data, folder.data, copy_function=link_or_copy)
    audit = load_audit(data)

    train, held_out = TokenFile(data / "train"), TokenFile(data / "held_out")
    lengths = full_lengths(recipe, audit.task, train.lengths)
    if audit.task == "grpo":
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
    )
    if earlier and earlier.method != "full":
        _check_continues(recipe, earlier, audit)
        if recipe.method == "auto":
            work = work.with_settings(method=earlier.method)
    slowdowns = () if recipe.cluster else spec.past_slowdowns
    plan = make_plan(work, hypothetical=spec.card is not None, past_slowdowns=slowdowns)
    _check_disk(plan, found, folder)
    if found.hub_unreachable:
        plan.notes.append(
            Note(text=f"The Hub was not reached, so the copy of {recipe.model} kept here is used.")
        )

    exports, limits = supported_exports(plan.execution.method, found.snapshot.path, data / "tokenizer")
    prepared = Prepared(model=found.snapshot, audit=audit, plan=plan, exports=exports, export_limits=limits)
    if spec.for_training:
        if plan.refusal:
            tell(folder, plan.refusal)
            raise InputError(plan.refusal.text)
        download_weights(found, progress)
    folder.prepared.write_text(prepared.model_dump_json(), encoding="utf-8")
    return prepared


def _find(recipe: Recipe, earlier: Manifest | None, folder: JobFolder) -> Found:
    if earlier is None:
        return find_model(recipe.model, recipe.revision)
    if recipe.model != earlier.recipe.model:
        raise InputError(f"The run to start from trained {earlier.recipe.model}. Set model to that.")
    if earlier.method == "full":
        return find_model(str(folder.start))
    return find_model(earlier.base.name, earlier.base.commit)


def _read_shape(found: Found, recipe: Recipe) -> ModelShape:
    snapshot = found.snapshot
    try:
        config = AutoConfig.from_pretrained(snapshot.path, trust_remote_code=recipe.trust_remote_code)
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{snapshot.name} needs its own Python code. Set trust_remote_code if you trust its "
                "publisher."
            ) from None
        reason = str(error).splitlines()[0]
        raise InputError(
            f"transformers cannot read {snapshot.name}: {reason} Choose another model."
        ) from None
    text = config.get_text_config()
    shape = ModelShape.from_config(text.to_dict())
    encoder = any(name.endswith(("ForMaskedLM", "Classification")) for name in config.architectures or [])
    if getattr(config, "is_encoder_decoder", False) or encoder or not (shape.layers and shape.vocabulary):
        raise InputError(
            f"{snapshot.name} is not a model that continues text. Choose a causal language model."
        )
    if wrong := [name for name in recipe.target_modules if shape.tuned and name not in shape.projections]:
        raise InputError(
            f"This model has no {wrong[0]}. Choose target modules from: {', '.join(shape.projections)}."
        )
    stored_weights = snapshot.weight_bytes // (4 if "32" in str(config.dtype) else 2)
    return replace(
        shape,
        other_weights=max(0, stored_weights - shape.text_weights) if text is not config else 0,
        prequantised=bool(getattr(config, "quantization_config", None)),
    )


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
    free = device.total_bytes if spec.device_busy or recipe.cluster else device.free_bytes
    sharing = recipe.processes if device.kind == "cpu" else 1
    cores = device.cores and max(1, device.cores // sharing)
    return device.model_copy(update={"free_bytes": free // sharing, "cores": cores})


def _check_continues(recipe: Recipe, earlier: Manifest, audit: Audit) -> None:
    before = earlier.recipe
    if recipe.method == "full":
        raise InputError(
            "An adapter cannot be fully tuned. Export it merged, and give that folder as the model."
        )
    for setting in ("lora_rank", "lora_alpha", "target_modules"):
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
