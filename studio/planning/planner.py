"""Puts the plan together: the method, what it costs, and a reason for every choice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from statistics import median
from typing import Any

from ..errors import InputError
from ..models.packing import DELTA_RULE_FAMILIES, obstacle_to_sharing
from ..recipe import Method
from ..tasks import TASKS
from ..units import duration, size
from . import costs
from .cards import CARDS, speed_of
from .learning import choose_learning
from .plan import Choice, Execution, Learning, Note, Plan
from .search import (
    Work,
    check_sampler,
    choose_sampler,
    fastest_setup,
    obstacle_to_fp8,
    obstacle_to_sharding,
    usual_precision,
)

METHOD_NAMES: dict[Method, str] = {"full": "Full tuning", "lora": "LoRA", "qlora": "QLoRA"}
SPEED_SETTINGS = ("engine", "precision", "token_budget", "checkpointed_layers", "compile")
_ALWAYS_COMPILED = "On the tuned path this architecture is always compiled, which its memory depends on."
# Smaller gains than this are not worth a note.
_NOTABLE = 0.1


def make_plan(work: Work, *, hypothetical: bool = False, past_slowdowns: Sequence[float] = ()) -> Plan:
    _check_device_can(work)
    slowdown = median(past_slowdowns) if past_slowdowns and not hypothetical else 1.0
    methods = {method: _execution(work, method, slowdown) for method in METHOD_NAMES}
    chosen = methods[_method(work, methods)]
    if TASKS[work.task].writes_answers:
        check_sampler(work.recipe, work.device, chosen.method, work.has_vllm)
    learning, choices = _learning(work, chosen.method)
    return Plan(
        device=work.device,
        hypothetical=hypothetical,
        available_bytes=work.available_bytes,
        learning=learning,
        execution=chosen,
        methods=list(methods.values()),
        choices=choices + _reasons(work, chosen, methods),
        notes=_notes(work, chosen, slowdown) if chosen.fits else [],
        refusal=None if chosen.fits else _refusal(work, chosen),
    )


def _learning(work: Work, method: Method) -> tuple[Learning, list[Choice]]:
    held_out = len(work.held_out_lengths) * work.examples // len(work.lengths)
    return choose_learning(work.recipe, work.shape, method, work.examples, held_out, work.task)


def _check_device_can(work: Work) -> None:
    recipe, usual = work.recipe, usual_precision(work.device)
    TASKS[work.task].check(recipe)
    if recipe.train_vision and not work.images:
        raise InputError("The data has no images for the vision tower to learn from. Turn train_vision off.")
    if recipe.parallelism == "fsdp" and (obstacle := obstacle_to_sharding(work)):
        raise InputError(f"{obstacle}. Set parallelism to auto or ddp.")
    if work.device.kind == "cpu" and recipe.optimizer == "adamw_8bit":
        raise InputError("8-bit AdamW needs a GPU. Set optimizer to adamw.")
    if recipe.precision not in (None, usual, "fp32") and usual != "bf16":
        raise InputError(
            f"{work.device.name} cannot train in {recipe.precision}. Leave precision empty for {usual}."
        )
    if work.shape.prequantised and recipe.method == "full":
        raise InputError(
            "This model is stored quantised, so it cannot be fully tuned. Use its 16-bit original."
        )


def _method(work: Work, methods: dict[Method, Execution]) -> Method:
    if work.recipe.method != "auto":
        return work.recipe.method
    lora, qlora = methods["lora"], methods["qlora"]
    # Tiling is slow on the short rows among the long.
    is_last_resort = lora.tiled and qlora.fits and not qlora.tiled
    return "lora" if lora.fits and not is_last_resort and not work.shape.packed_weights else "qlora"


def _search_seconds(work: Work, training: float, epochs: float, saved: float) -> float:
    """For suspect rows: a forward pass over the training rows, or over as many as there is time for."""
    task, wanted = TASKS[work.task], work.recipe.suspect_rows
    if task.writes_answers:
        return 0
    passes = (2 + task.scoring_passes * task.weighs_tokens) * task.rows_per_example
    # It shares no prefixes.
    whole = training / (1 - saved) / epochs / passes * work.recipe.world_size
    if wanted is None:
        return min(whole, costs.suspect_seconds(training, work.device.kind != "cpu"))
    return whole * min(1, wanted / work.examples)


def _execution(work: Work, method: Method, slowdown: float = 1.0) -> Execution:
    setup = fastest_setup(work, method)
    memory, training = costs.memory(setup), work.training_seconds(setup)
    learning, _ = _learning(work, method)
    evaluated = (ceil(learning.total_steps / learning.eval_steps) + 1) * int(work.held_out_lengths.sum())
    has_loss = not TASKS[work.task].writes_answers
    evaluation_share = has_loss * evaluated / 2 / (learning.epochs * int(work.lengths.sum()))
    verdict = costs.verdict_seconds(training * slowdown) if evaluated else 0
    saved = _saved_share(work, setup)
    afterwards = verdict + _search_seconds(work, training * slowdown, learning.epochs, saved)
    before = costs.start_seconds(setup)
    if images := setup.image_costs:
        before += images.start_seconds(learning.epochs) * slowdown
    return Execution(
        method=method,
        engine=setup.engine,
        precision=setup.precision,
        token_budget=setup.token_budget,
        checkpointed_layers=setup.checkpointed_layers,
        compile=setup.compile,
        memory=memory,
        peak_bytes=sum(memory.values()),
        fits=work.fits(setup),
        disk_bytes=costs.disk_bytes(setup),
        seconds=before + training * slowdown * (1 + evaluation_share) + afterwards,
        step_seconds=training,
        parallelism=setup.parallelism,
        sampler=setup.sampler,
        shares_prefixes=bool(setup.repeated_tokens),
        saved_share=saved,
        repeats_per_token=setup.repeats_per_token if setup.repeated_tokens else 0,
        fp8=setup.fp8,
        tiled=setup.tiled,
        offloaded_layers=setup.offloaded_layers,
    )


def _saved_share(work: Work, setup: costs.Setup) -> float:
    if not setup.repeated_tokens:
        return 0.0
    batches = [
        b for step in work.sample_sharing for b in step.split(setup.token_budget, setup.repeated_tokens)
    ]
    return sum(batch.repeated for batch in batches) / sum(sum(batch.lengths) for batch in batches)


def _reasons(work: Work, chosen: Execution, methods: dict[Method, Execution]) -> list[Choice]:
    recipe, shape, on_cpu = work.recipe, work.shape, work.device.kind == "cpu"
    shared = [step.computed for step in work.sample_sharing]
    sizes = shared if chosen.shares_prefixes else list(map(sum, work.sample_steps))
    whole_steps = sum(tokens <= chosen.token_budget for tokens in sizes) / len(sizes)
    recomputed = chosen.checkpointed_layers

    if chosen.method == "lora":
        method = "It fits, and it is more exact than 4-bit QLoRA."
        if (saving := 1 - methods["qlora"].seconds / chosen.seconds) > 0.05:
            method += f" QLoRA would leave more memory for speed, and take {saving:.0%} less time."
    elif shape.packed_weights:
        method = "The model is stored quantised."
    elif methods["lora"].fits:
        method = "LoRA would only fit with its long rows worked through in tiles, which is slow."
    else:
        method = (
            f"LoRA would need {size(methods['lora'].peak_bytes)}, and {size(work.available_bytes)} is free."
        )
    if chosen.parallelism == "fsdp":
        engine = "The tuned path needs the whole model on each GPU, so Unsloth's own runs the shards."
    elif chosen.engine == "stock":
        engine = f"Unsloth's own path runs it. The tuned one cannot: {work.obstacle_to_tuning}."
    else:
        engine = "Rows are laid end to end with no padding" + (
            "." if on_cpu or chosen.tiled else ", and replayed from CUDA graphs."
        )
    if on_cpu:
        compiling = "Kernels are only compiled for a GPU."
    elif chosen.compile and chosen.engine == "stock" and shape.needs_compiling:
        compiling = "It can take minutes, but uncompiled this model's attention needs far more memory."
    elif chosen.engine == "tuned" and not shape.fused:
        compiling = _ALWAYS_COMPILED
    elif chosen.compile:
        wait = costs.compile_seconds(shape, chosen.engine)
        compiling = f"About {wait:.0f} s at the start, repaid in speed or memory."
    elif shape.expert_weights:
        compiling = "For a mixture of experts it takes minutes, and has not been seen to make a step faster."
    elif chosen.engine == "tuned" and chosen.method != "full":
        compiling = "Our own Triton kernels are as fast, and ready sooner."
    else:
        compiling = "The run is too short to repay it."

    choices = {
        "method": (METHOD_NAMES[chosen.method], method),
        "engine": (chosen.engine, engine),
        "precision": (
            chosen.precision,
            {
                "bf16": "The card has it, and it does not overflow.",
                "fp16": "Cards before Ampere or Radeon RX 7000 have no fast bf16.",
                "fp32": "Most CPUs are fastest in it.",
            }[chosen.precision],
        ),
        "token_budget": (
            f"{chosen.token_budget:,}",
            f"The fastest that fits: {whole_steps:.0%} of steps run in one piece. Splitting never changes a "
            "result.",
        ),
        "checkpointed_layers": (
            f"{recomputed} of {shape.layers}",
            "The fewest that make it fit."
            if recomputed
            else "There is memory enough to compute nothing twice.",
        ),
        "compile": ("yes" if chosen.compile else "no", compiling),
    }
    if chosen.parallelism == "ddp":
        choices["parallelism"] = ("DDP", "Each GPU holds the whole model, and takes a share of every step.")
    elif chosen.parallelism == "fsdp":
        choices["parallelism"] = ("FSDP", "One GPU cannot hold the run, so the model is split among them.")
    if chosen.sampler:
        choices["sampler"] = choose_sampler(recipe, shape, work.device, chosen.method, work.has_vllm)
    return [
        Choice(setting=setting, value=value, reason=reason)
        for setting, (value, reason) in choices.items()
        if getattr(recipe, setting) in (None, "auto")
    ]


def _overrides(work: Work) -> dict[str, Any]:
    """For each speed setting that the user has set, the value that hands it back to the planner."""
    unset = {name: type(work.recipe).model_fields[name].default for name in SPEED_SETTINGS}
    return {name: value for name, value in unset.items() if getattr(work.recipe, name) != value}


def _notes(work: Work, chosen: Execution, slowdown: float) -> list[Note]:
    notes = []
    for setting, unset in _overrides(work).items():
        free = _execution(work.with_settings(**{setting: unset}), chosen.method, slowdown)
        slower = chosen.seconds > 1.02 * free.seconds
        cost = f"takes {chosen.seconds / free.seconds - 1:.0%} longer" if slower else "takes no longer"
        text = (
            f"With your {setting}, the run {cost} and peaks at {size(chosen.peak_bytes)} "
            f"where the studio's choice would at {size(free.peak_bytes)}."
        )
        notes.append(
            Note(text=text, level="warning" if slower else "info", fix={setting: unset} if slower else None)
        )
    if work.recipe.token_budget and work.recipe.token_budget < work.longest_row:
        notes.append(
            Note(text=f"The token budget is raised to the longest row, {work.longest_row:,} tokens.")
        )
    if work.recipe.compile is not None and work.recipe.compile != chosen.compile:
        notes.append(
            Note(text=_ALWAYS_COMPILED if chosen.compile else "The compile setting applies only on a GPU.")
        )
    if chosen.method == "qlora" and work.shape.family in DELTA_RULE_FAMILIES:
        text = (
            "Unsloth advises against 4 bits for Qwen3.5, which loses more accuracy in them than other "
            "models. Use LoRA, with a smaller model of the family if need be."
        )
        notes.append(Note(text=text, level="warning"))
    if work.recipe.lora_dropout and TASKS[work.task].weighs_tokens:
        notes.append(Note(text=f"{work.task.upper()} compares passes over one row, so dropout is left off."))
    if idle := max(0, work.recipe.world_size - work.steps.most_rows):
        text = f"A step has too few rows for every GPU, so {idle} of them would stand idle."
        notes.append(Note(text=text, level="warning", fix={"batch_size": 2 * work.recipe.world_size}))
    if work.recipe.world_size > 1:
        notes.append(Note(text="Memory is for each GPU. The time assumes the usual links between them."))
    if abs(slowdown - 1) > 0.05:
        notes.append(Note(text=f"The time is scaled by {slowdown:.2f}, from earlier runs on this device."))
    elif not speed_of(work.device).known:
        notes.append(
            Note(text="This card's speed is not known, so the time is rough until a run has finished.")
        )
    return [
        *notes,
        *_image_notes(work, chosen),
        *_prefix_notes(work, chosen),
        *_fp8_notes(work, chosen, slowdown),
        *_tiling_notes(work, chosen),
    ]


def _image_notes(work: Work, chosen: Execution) -> Iterator[Note]:
    if work.images and (images := fastest_setup(work, chosen.method).image_costs):
        yield from images.notes(_learning(work, chosen.method)[0].epochs)


def _prefix_notes(work: Work, chosen: Execution) -> Iterator[Note]:
    if chosen.saved_share:
        text = (
            "Rows of a step that start alike compute that start once, which saves about "
            f"{chosen.saved_share:.0%} of the tokens and gives the same gradient."
        )
        if work.recipe.lora_dropout and chosen.method != "full" and not TASKS[work.task].weighs_tokens:
            text += " They share its dropout mask too."
        yield Note(text=text)
    elif work.repeated_share > 2 * _NOTABLE:
        why = "only the tuned path shares them" if chosen.engine == "stock" else "sharing would be no faster"
        why = "there is memory for only one row at a time" if chosen.shares_prefixes else why
        why = obstacle_to_sharing({"model_type": work.shape.family}) or why
        yield Note(
            text=f"{work.repeated_share:.0%} of the tokens are prefixes that rows have in common. Each row "
            f"computes its own: {why}."
        )


def _fp8_notes(work: Work, chosen: Execution, slowdown: float) -> Iterator[Note]:
    obstacle = obstacle_to_fp8(work, chosen.method, chosen.engine == "tuned")
    if work.recipe.fp8 and not chosen.fp8:
        why = obstacle or f"its {size(2 * work.shape.dense_weights)} of copies of the weights do not fit"
        text = f"FP8 is not used: {why}. The run goes on in {chosen.precision}."
        yield Note(text=text, level="warning", fix={"fp8": False})
    elif not obstacle:
        other = _execution(work.with_settings(fp8=not chosen.fp8), chosen.method, slowdown)
        narrow, wide = (chosen, other) if chosen.fp8 else (other, chosen)
        gain = wide.step_seconds / narrow.step_seconds
        cost = f"for {size(2 * work.shape.dense_weights)} of copies of the weights"
        if chosen.fp8 and gain <= 1:
            text = "FP8 is no faster here: its copies of the weights take memory that bought more speed."
            yield Note(text=text, level="warning", fix={"fp8": False})
        elif chosen.fp8:
            text = f"FP8 should make steps {gain:.2f} times as fast, {cost}. It changes results slightly."
            yield Note(text=text)
        elif narrow.fp8 and gain > 1 + _NOTABLE and narrow.seconds < wide.seconds:
            text = (
                f"FP8 would make steps about {gain:.2f} times as fast and save "
                f"{duration(wide.seconds - narrow.seconds)}, {cost}. It changes results slightly, so it is "
                "yours to turn on."
            )
            yield Note(text=text, fix={"fp8": True})


def _tiling_notes(work: Work, chosen: Execution) -> Iterator[Note]:
    if chosen.tiled:
        text = f"To fit a row of {work.longest_row:,} tokens, each layer's MLP works through it in tiles"
        if chosen.offloaded_layers:
            ram = size(costs.offloaded_bytes(fastest_setup(work, chosen.method)))
            text += f", and the inputs of {chosen.offloaded_layers} layers wait in {ram} of RAM"
        yield Note(text=f"{text}. That takes longer, and gives the same gradient.")


def _refusal(work: Work, chosen: Execution) -> Note:
    problem = (
        f"{METHOD_NAMES[chosen.method]} needs at least {size(chosen.peak_bytes)}, which does not fit with "
        f"room to spare in the {size(work.available_bytes)} available on {work.device.name}."
    )
    if chosen.tiled and work.free_ram is not None:
        ample = replace(work, free_ram=None)
        if ample.fits(setup := fastest_setup(ample, chosen.method)):
            ram = size(int(costs.offloaded_bytes(setup) / costs.RAM_SHARE))
            problem += (
                f" It would with {ram} of free RAM to hold activations, and {size(work.free_ram)} is free."
            )
    for changes, advice in _smaller_runs(work, chosen.method):
        smaller = work.with_settings(**changes)
        if "max_length" in changes:
            smaller = smaller.cut_to(changes["max_length"])
        if smaller.fits(fastest_setup(smaller, changes.get("method", chosen.method))):
            return Note(text=f"{problem} {advice}", level="warning", fix=changes)
    larger = [card.device for card in CARDS.values() if card.device.total_bytes > 1.1 * chosen.peak_bytes]
    card = min(larger, key=lambda device: device.total_bytes, default=None)
    elsewhere = f", or a device with {size(card.total_bytes)} such as the {card.name}" if card else ""
    smaller_images = " or a lower max_image_size" if work.images else ""
    return Note(text=f"{problem} Choose a smaller model{smaller_images}{elsewhere}.", level="warning")


def _smaller_runs(work: Work, method: Method) -> list[tuple[dict[str, Any], str]]:
    """Changes that save memory, those that alter the run least first."""
    unset = _overrides(work)
    runs = [(unset, "It would with the speed settings left to the studio.")] if unset else []
    if work.available_bytes < work.device.free_bytes:
        runs.append(({"memory_limit_gb": None}, "It would without your memory limit."))
    if work.recipe.parallelism == "ddp":
        runs.append(({"parallelism": "auto"}, "It would with the model split among the GPUs."))
    if method == "full" and work.device.kind != "cpu" and work.recipe.parallelism != "fsdp":
        runs.append(({**unset, "optimizer": "adamw_8bit"}, "It would with the 8-bit optimizer."))
    runs += [({**unset, "method": name}, f"{METHOD_NAMES[name]} would fit.") for name in ("lora", "qlora")]
    # Cutting a row short would cut its image, and so leave it out.
    if TASKS[work.task].writes_answers or work.images:
        return runs
    for length in (2**power for power in range(16, 6, -1) if 2**power < work.longest_row):
        advice = f"QLoRA would fit with rows cut to {length:,} tokens."
        runs.append(({**unset, "method": "qlora", "max_length": length}, advice))
    return runs
