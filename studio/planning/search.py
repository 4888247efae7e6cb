"""The search for the fastest way to run one method in the memory there is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..data.tokens.token_file import TokenFile
from ..errors import InputError
from ..extras import how_to_install
from ..hardware.device import Device
from ..models.packing import obstacle_to_sharing
from ..models.shape import ModelShape
from ..recipe import Method, Parallelism, Precision, Recipe, Sampler
from ..tasks import TASKS, TaskName
from ..units import GIB
from . import costs
from .costs import Setup
from .images import ImageWork
from .learning import batch_size_for, total_steps_for
from .prefixes import REPEATS, SharedRows, room_for_repeats
from .steps import Lengths, Steps, round_up, share_out, steps_for

# Left free, for the estimate's error and for what else uses the device.
HEADROOM = 0.06
# Where nothing smaller is left to choose, this share of all but the weights is enough: their size is known.
_LEAST_HEADROOM = 0.1
# Past this, larger batches are no faster.
LARGEST_BUDGET = {"cuda": 16384, "rocm": 16384, "cpu": 2048}
# Memory is only spent where it buys more speed than this.
WORTHWHILE_GAIN = 0.005
# Prefixes are shared where that is expected to save this share of the time.
WORTH_SHARING = 0.02


@dataclass(frozen=True)
class Work:
    """A recipe with the facts about its model, its rows and its device."""

    recipe: Recipe
    shape: ModelShape
    device: Device
    lengths: Lengths
    trained_share: float
    held_out_lengths: Lengths
    task: TaskName = "sft"
    has_vllm: bool = False
    # The training rows. Without them, none is taken to share a prefix.
    tokens: TokenFile | None = None
    # None where it is not known, as for another machine.
    free_ram: int | None = None
    images: ImageWork | None = None

    @property
    def examples(self) -> int:
        return len(self.lengths) // TASKS[self.task].rows_per_example

    @cached_property
    def total_steps(self) -> int:
        return total_steps_for(self.recipe, self.examples, self.task)

    @cached_property
    def steps(self) -> Steps:
        size = batch_size_for(self.recipe, self.examples, self.task)
        return steps_for(self.recipe, self.task, self.lengths, size)

    @cached_property
    def sample_steps(self) -> list[list[int]]:
        """Row lengths in some steps, on the busiest rank: the others wait for it."""
        sample = self.steps.sample(self.total_steps, max(4, 2048 // self.steps.most_rows))
        return [
            max(([rows[row] for row in share] for share in share_out(rows, self.recipe.world_size)), key=sum)
            for rows in sample
        ]

    @cached_property
    def sample_sharing(self) -> list[SharedRows]:
        """The same steps, with what the rows of their busiest rank have in common."""
        if self.tokens is None:
            return []
        steps = (SharedRows.of_step(self.steps, self.tokens, n) for n in range(len(self.sample_steps)))
        return [max(step.share_out(self.recipe.world_size), key=lambda own: own.computed) for step in steps]

    @property
    def repeated_share(self) -> float:
        """Of the tokens, those that an earlier row of their step has too."""
        steps = self.sample_sharing
        return sum(step.repeated for step in steps) / max(1, sum(sum(step.lengths) for step in steps))

    @cached_property
    def is_worth_sharing(self) -> bool:
        """Whatever the method and the memory: it decides dropout's masks, which those must not change."""
        if not self.repeated_share or obstacle_to_sharing({"model_type": self.shape.family}):
            return False
        budget = max(round_up(self.longest_row), max(map(sum, self.sample_steps)))
        apart = Setup(
            recipe=self.recipe,
            shape=self.shape,
            device=self.device,
            method="lora",
            engine="tuned",
            precision=self.precision,
            token_budget=budget,
            checkpointed_layers=0,
            compile=self.device.kind != "cpu",
            trained_share=self.trained_share,
            task=self.task,
        )
        shared = replace(apart, repeated_tokens=room_for_repeats(self.sample_sharing, budget))
        return self.training_seconds(shared) < (1 - WORTH_SHARING) * self.training_seconds(apart)

    @cached_property
    def longest_row(self) -> int:
        return int(max(self.lengths.max(), self.held_out_lengths.max(initial=0)))

    @property
    def available_bytes(self) -> int:
        limit = self.recipe.memory_limit_gb
        return min(self.device.free_bytes, int(limit * GIB)) if limit else self.device.free_bytes

    @property
    def precision(self) -> Precision:
        return self.recipe.precision or usual_precision(self.device)

    def fits(self, setup: Setup) -> bool:
        memory = costs.memory(setup)
        peak = max(sum(memory.values()), costs.loading_bytes(setup))
        spare = HEADROOM * self.available_bytes
        smallest = setup.checkpointed_layers == self.shape.layers and setup.token_budget <= round_up(
            self.longest_row
        )
        # A tiled run can still move more to RAM.
        smallest &= not setup.tiled or setup.offloaded_layers == self.most_offloaded_layers(setup)
        if smallest and (setup.engine, setup.method) == ("tuned", "qlora"):
            spare = min(spare, _LEAST_HEADROOM * (peak - memory["Model"]))
        return peak + spare <= self.available_bytes

    def most_offloaded_layers(self, setup: Setup) -> int:
        each = costs.offloaded_bytes(replace(setup, offloaded_layers=1))
        return costs.layers_that_ram_holds(self.device, self.free_ram, each, self.shape.layers)

    @cached_property
    def obstacle_to_tuning(self) -> str | None:
        if self.images and self.recipe.train_vision:
            return "it has no backward pass through a vision tower"
        has_kernels = costs.has_bf16_kernels(self.device, self.precision)
        if self.images and self.images.tower.two_way_layers and not has_kernels:
            return "its kernel for attention within images needs bf16, and so an Ampere GPU or a newer one"
        return costs.obstacle_to_tuning(self.shape, self.device, self.precision)

    def training_seconds(self, setup: Setup) -> float:
        return costs.step_seconds(setup, self.sample_steps, self.sample_sharing) * self.total_steps

    def with_settings(self, **changes: object) -> "Work":
        return replace(self, recipe=self.recipe.model_copy(update=changes))

    def cut_to(self, length: int) -> "Work":
        return replace(
            self,
            lengths=self.lengths.clip(max=length),
            held_out_lengths=self.held_out_lengths.clip(max=length),
        )


def usual_precision(device: Device) -> Precision:
    if device.kind == "cpu":
        return "fp32"
    before_ampere = device.capability is not None and device.capability < (8, 0)
    # These Radeons claim bf16, but Triton crashes on it, so Unsloth denies it them.
    before_rdna3 = (device.architecture or "").startswith("gfx10")
    return "fp16" if before_ampere or before_rdna3 else "bf16"


def fastest_setup(work: Work, method: Method) -> Setup:
    """The fastest that fits or, when none does, the smallest."""
    recipe = work.recipe
    if recipe.parallelism != "auto":
        return _fastest(work, method, recipe.parallelism)
    whole = _fastest(work, method, "ddp" if recipe.is_distributed else None)
    can_shard = recipe.is_distributed and not obstacle_to_sharding(work)
    return _fastest(work, method, "fsdp") if can_shard and not work.fits(whole) else whole


def obstacle_to_sharding(work: Work) -> str | None:
    if TASKS[work.task].weighs_tokens:
        return f"{work.task.upper()} needs the whole model on each GPU"
    if work.images:
        return "Images need the whole model on each GPU"
    if work.recipe.optimizer == "adamw_8bit":
        return "8-bit AdamW needs whole weights on each GPU"
    return "New special tokens need the whole embedding on each GPU" if work.recipe.special_tokens else None


def obstacle_to_fp8(work: Work, method: Method, packed: bool) -> str | None:
    device = work.device
    if device.kind != "cuda" or (device.capability or (0, 0)) < (8, 9):
        return f"it needs an NVIDIA card from the Ada generation (RTX 40, L4) or later, not {device.name}"
    if work.precision != "bf16":
        return "it needs bf16 as the precision"
    if not packed:
        return "only the tuned path has it"
    if method == "full":
        return "it is for a frozen base, which full tuning does not have"
    if method == "qlora" or work.shape.packed_weights:
        return "its copies of the weights would take four times the memory of the 4-bit ones"
    return "it does not cover a mixture's experts" if work.shape.expert_weights else None


def _fastest(work: Work, method: Method, parallelism: Parallelism | None) -> Setup:
    recipe = work.recipe
    packed = recipe.engine == "auto" and not work.obstacle_to_tuning and parallelism != "fsdp"
    starts = _starts(work, method, parallelism, packed)
    # Each way is only tried where none before it fits.
    ways = [starts]
    if recipe.fp8 and not obstacle_to_fp8(work, method, packed):
        ways.insert(0, [replace(start, fp8=True) for start in starts])
    wanted = recipe.checkpointed_layers
    may_tile = costs.is_long(work.longest_row) and (wanted is None or wanted >= work.shape.layers)
    if packed and work.shape.fused and may_tile:
        least = starts[0].token_budget
        ways.append([replace(start, tiled=True) for start in starts if start.token_budget == least])
    for way in ways:
        if work.fits(setup := _fastest_of(work, way)):
            break
    return setup


def _rooms(work: Work, budget: int, shares: bool) -> dict[int, int]:
    """The repeated tokens that a batch might have room for, each with the highest limit that gives it."""
    return {room_for_repeats(work.sample_sharing, budget, limit) if shares else 0: limit for limit in REPEATS}


def _starts(work: Work, method: Method, parallelism: Parallelism | None, packed: bool) -> list[Setup]:
    recipe, shares = work.recipe, packed and work.is_worth_sharing
    sampler, _ = choose_sampler(recipe, work.shape, work.device, method, work.has_vllm)
    return [
        Setup(
            recipe=recipe,
            shape=work.shape,
            device=work.device,
            method=method,
            engine="tuned" if packed else "stock",
            precision=work.precision,
            token_budget=budget,
            checkpointed_layers=0,
            compile=compiled,
            trained_share=work.trained_share,
            task=work.task,
            parallelism=parallelism,
            sampler=sampler if TASKS[work.task].writes_answers else None,
            sampled_tokens=work.steps.most_rows * work.longest_row // recipe.world_size,
            repeated_tokens=room,
            repeats_per_token=limit,
            images=work.images,
        )
        for compiled in _compiling(work, packed)
        for budget in _budgets(work)
        for room, limit in _rooms(work, budget, shares).items()
    ]


def _fastest_of(work: Work, starts: list[Setup]) -> Setup:
    candidates = [
        (_offload_until_it_fits if setup.tiled else _recompute_until_it_fits)(work, setup) for setup in starts
    ]
    candidates.sort(key=lambda setup: sum(costs.memory(setup).values()))
    timed = [
        (work.training_seconds(setup), costs.start_seconds(setup), setup)
        for setup in candidates
        if work.fits(setup)
    ]
    if not timed:
        return candidates[0]
    best = min(training * (1 + WORTHWHILE_GAIN) + start for training, start, _ in timed)
    return next(setup for training, start, setup in timed if training + start <= best)


def _compiling(work: Work, packed: bool) -> list[bool]:
    if work.device.kind == "cpu":
        return [False]
    if packed and not work.shape.fused:
        return [True]
    if work.recipe.compile is not None:
        return [work.recipe.compile]
    if work.shape.needs_compiling and not packed:
        return [True]
    # Compiling experts takes minutes, and has not been seen to make a step faster.
    return [False] if work.shape.expert_weights else [True, False]


def _budgets(work: Work) -> Iterator[int]:
    # A row is never cut to fit, so the longest one is the floor.
    if work.recipe.token_budget:
        yield max(work.recipe.token_budget, work.longest_row)
        return
    budget = round_up(work.longest_row)
    whole_step = max(max(lengths) * len(lengths) for lengths in work.sample_steps)
    largest = round_up(min(whole_step, LARGEST_BUDGET[work.device.kind]))
    while budget < largest:
        yield budget
        budget = round_up(int(budget * 1.25))
    yield max(largest, round_up(work.longest_row))


def _recompute_until_it_fits(work: Work, setup: Setup) -> Setup:
    layers, wanted = work.shape.layers, work.recipe.checkpointed_layers
    counts = range(layers + 1) if wanted is None else [min(wanted, layers)]
    if setup.engine == "stock":  # Unsloth recomputes every layer or none.
        counts = sorted({layers if count else 0 for count in counts})
    for count in counts:
        setup = replace(setup, checkpointed_layers=count)
        if work.fits(setup):
            break
    return setup


def _offload_until_it_fits(work: Work, setup: Setup) -> Setup:
    for count in range(work.most_offloaded_layers(setup) + 1):
        setup = replace(setup, checkpointed_layers=work.shape.layers, offloaded_layers=count)
        if work.fits(setup):
            break
    return setup


def choose_sampler(
    recipe: Recipe, shape: ModelShape, device: Device, method: Method, has_vllm: bool
) -> tuple[Sampler, str]:
    """With the reason. A method that cannot have the recipe's sampler gets the built-in one."""
    obstacle = _obstacle_to_vllm(recipe, device, method, has_vllm)
    if recipe.sampler == "vllm_server" and not obstacle:
        return "vllm_server", "vLLM has a GPU of its own."
    if recipe.sampler != "builtin" and not obstacle:
        return "vllm", "vLLM is installed. It shares the GPU with training."
    tuned = not costs.obstacle_to_tuning(shape, device, recipe.precision or usual_precision(device))
    how = "replayed from CUDA graphs" if tuned and device.kind != "cpu" else "by the model itself"
    return "builtin", f"Answers are written in batches, {how}. {obstacle or ''}".strip()


def check_sampler(recipe: Recipe, device: Device, method: Method, has_vllm: bool) -> None:
    if recipe.sampler.startswith("vllm") and (why := _obstacle_to_vllm(recipe, device, method, has_vllm)):
        raise InputError(f"{why} To train without vLLM, set `sampler: builtin`.")


def _obstacle_to_vllm(recipe: Recipe, device: Device, method: Method, has_vllm: bool) -> str | None:
    if device.kind == "cpu":
        return "vLLM needs a GPU."
    if not has_vllm:
        return f"vLLM is not installed. {how_to_install('vllm')}"
    if method == "qlora":
        return "vLLM cannot take the changing weights of a 4-bit model."
    if recipe.special_tokens:
        return "vLLM cannot take new special tokens."
    if recipe.sampler == "vllm_server" and recipe.cluster:
        return "A vLLM server is only started on this machine, not on a cluster."
    return None
