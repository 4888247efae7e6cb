"""What one way of running costs in memory, time and disk. docs/performance.md says how close it comes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..hardware.device import Device
from ..models.formats import PACKED_BYTES
from ..models.shape import ModelShape
from ..recipe import Method, Parallelism, Precision, Recipe, Sampler
from ..tasks import TASKS, TaskName
from ..units import GIB
from .cards import link_speed, speed_of
from .images import ImageCosts, ImageWork
from .prefixes import MOST_REPEATS, SharedRows
from .steps import round_up, split_packed, split_padded

# The driver's context, kernels and graphs, which torch's allocator does not count; on a CPU, the libraries.
RUNTIME_BYTES = int(0.8 * GIB)
# The head works through trained tokens in pieces of about this many logits.
HEAD_LOGITS = 2**27
KEPT_CHECKPOINTS = 2
COMPILE_SECONDS = 20
# Transformers' own layers have more kinds of kernel, and the experts and the delta rule have theirs.
_UNFUSED_COMPILE_SECONDS = 45
# Unsloth compiles whole layers, and again for each new kind of batch.
STOCK_COMPILE_SECONDS = 70
EXPERT_COMPILE_SECONDS = 180
# The padded engine's Python, for one pass through one layer, by whether it is compiled.
_LAUNCH_SECONDS = {True: 3.2e-3, False: 6.2e-3}
# The same with routing to experts, which compiling has not been seen to shorten.
_EXPERT_LAUNCH_SECONDS = 13.6e-3
# The packed engine's grouped products beside dense ones, for experts in 16 bits and in 4.
_EXPERT_EFFICIENCY = {False: 0.65, True: 0.47}
# What the allocator loses between tensors.
_SLACK = 1.05
# Answers are written in batches of at most this many tokens, prompts included.
SAMPLING_TOKENS = 2**16
# A long row's MLP takes this many tokens at a time.
TILE_TOKENS = 4096
# The share of free RAM that layers' inputs may take.
RAM_SHARE = 0.8
# Bytes a second between a GPU and pinned RAM.
_RAM_SPEED = 2e10
# FP8's products beside those in 16 bits, with the rounding and the adapter's separate sum.
_FP8_SPEED = 1.55
# The small kernels that sharing adds to each layer.
_GATHER_SECONDS = 7e-5
# Numbers written for each of a spelt-out query's: its result, the gradients and their 32-bit sums.
_SPELT_OUT_COPIES = 12


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    shape: ModelShape
    device: Device
    method: Method
    engine: Literal["tuned", "stock"]
    precision: Precision
    token_budget: int
    checkpointed_layers: int
    compile: bool
    trained_share: float
    task: TaskName = "sft"
    parallelism: Parallelism | None = None
    sampler: Sampler | None = None
    # GRPO: the most tokens in one rank's prompts and answers.
    sampled_tokens: int = 0
    # The tokens of shared prefixes that a batch has room for. 0 where nothing is shared.
    repeated_tokens: int = 0
    repeats_per_token: int = MOST_REPEATS
    fp8: bool = False
    tiled: bool = False
    offloaded_layers: int = 0
    images: ImageWork | None = None

    @property
    def image_costs(self) -> ImageCosts | None:
        sizes = self.shape.hidden, self.width
        return ImageCosts(self.images, self.recipe, self.device, self.method, *sizes) if self.images else None

    @property
    def shards(self) -> int:
        return self.recipe.world_size if self.parallelism == "fsdp" else 1

    @property
    def width(self) -> int:
        """Bytes in one number of the working precision."""
        return 4 if self.precision == "fp32" else 2

    @property
    def fuses_kernels(self) -> bool:
        """Compiled, or with our Triton kernels, which leave trained norms to torch."""
        has_ours = self.engine == "tuned" and self.shape.fused and self.device.kind != "cpu"
        return self.compile or (has_ours and self.method != "full")

    @property
    def has_flash(self) -> bool:
        """Whether the flash kernel runs here. `whole_row_queries` has the layers that it does not take."""
        return has_bf16_kernels(self.device, self.precision)

    @property
    def whole_row_queries(self) -> tuple[int, ...]:
        """The query width of each layer that attends over whole rows, even where they share a prefix."""
        if not self.has_flash:
            return (self.shape.query_width,) * self.shape.layers
        return () if self.device.kind == "cpu" else self.shape.census.without_flash

    @property
    def trainable_weights(self) -> int:
        recipe = self.recipe
        tower = self.images.tower if self.images and recipe.train_vision else None
        if self.method == "full":
            return self.shape.text_weights + (tower.layer_weights if tower else 0)
        of_text = self.shape.adapter_weights(recipe.lora_rank, recipe.target_modules, recipe.train_experts)
        return of_text + (tower.adapter_weights(recipe.lora_rank) if tower else 0)

    @property
    def packed_weights(self) -> int:
        """Those held in fewer than 16 bits. A model that is stored so is loaded as it is."""
        return self.shape.packed_weights or (self.shape.quantisable_weights if self.method == "qlora" else 0)


def has_bf16_kernels(device: Device, precision: Precision) -> bool:
    """A CPU has plain stand-ins for them, in any precision."""
    return device.kind == "cpu" or precision == "bf16"


def obstacle_to_tuning(shape: ModelShape, device: Device, precision: Precision) -> str | None:
    return shape.obstacle(has_bf16_kernels(device, precision))


def optimizer_bytes(recipe: Recipe, trainable_weights: int) -> int:
    return trainable_weights * (2 if recipe.optimizer == "adamw_8bit" else 8)


def keeps_reference(recipe: Recipe, task: TaskName, method: Method) -> bool:
    return TASKS[task].keeps_reference(recipe, method)


def memory(setup: Setup) -> dict[str, int]:
    """Of one rank."""
    shape, trainable = setup.shape, setup.trainable_weights
    weights = shape.text_weights + shape.other_weights
    if setup.method == "full":
        # Updates are too small for 16 bits to hold, so the weights are kept in 32.
        model, gradients = 4.0 * weights, 4 * trainable
    else:
        model, gradients = _frozen_bytes(setup) + 4 * trainable, 4 * trainable
        # Adapters on projections have a copy in the working precision, and so do their gradients.
        copies = setup.width * shape.adapter_weights(setup.recipe.lora_rank, setup.recipe.target_modules)
        model, gradients = model + copies, gradients + copies
    if keeps_reference(setup.recipe, setup.task, setup.method):
        model += 4 * trainable
    activations = _activations(setup)
    if images := setup.image_costs:
        activations += images.memory(setup.token_budget, bool(setup.checkpointed_layers), activations)
    return {
        "Model": int(model / setup.shards + _gathered(setup)),
        # One for each direction, of a byte a weight.
        **({"FP8 copies": 2 * shape.dense_weights} if setup.fp8 else {}),
        "Gradients": gradients // setup.shards,
        "Optimizer": optimizer_bytes(setup.recipe, trainable) // setup.shards,
        "Activations": int(activations),
        **({"Sampling": sampling_bytes(setup)} if setup.sampler in ("builtin", "vllm") else {}),
        # NCCL has buffers of its own.
        "Runtime": RUNTIME_BYTES * (2 if setup.parallelism and setup.device.kind != "cpu" else 1),
    }


def is_long(row_tokens: int) -> bool:
    """Whether tiling could save enough to be tried."""
    return 2 * row_tokens > TILE_TOKENS


def layers_that_ram_holds(device: Device, free_ram: int | None, layer_bytes: int, layers: int) -> int:
    """All of them, where the RAM is not known."""
    if device.kind == "cpu" or device.shares_ram:
        return 0
    return layers if free_ram is None else min(layers, int(RAM_SHARE * free_ram / layer_bytes))


def offloaded_bytes(setup: Setup) -> int:
    """The RAM that a machine's ranks take together."""
    each = setup.offloaded_layers * setup.token_budget * setup.shape.hidden * setup.width
    return each * setup.recipe.processes


def _frozen_bytes(setup: Setup) -> float:
    shape, packed = setup.shape, setup.packed_weights
    # A CPU has no kernels for MXFP4, so there it is widened to 16 bits.
    widened = shape.packed_as == "mxfp4" and setup.device.kind == "cpu"
    each = 2 if widened else PACKED_BYTES[shape.packed_as or "bitsandbytes"]
    return each * packed + setup.width * (shape.text_weights + shape.other_weights - packed)


def loading_bytes(setup: Setup) -> int:
    """A 4-bit model is loaded whole before it is sharded."""
    if setup.method != "qlora" or setup.parallelism != "fsdp":
        return 0
    return int(_frozen_bytes(setup) + RUNTIME_BYTES)


def sampling_bytes(setup: Setup) -> int:
    shape, recipe = setup.shape, setup.recipe
    tokens = min(setup.sampled_tokens, SAMPLING_TOKENS)
    cache = 2 * shape.layers * shape.key_width * setup.width * tokens
    rows = max(1, tokens // recipe.max_completion_length)
    each_row = 16 * shape.vocabulary + 4 * shape.census.recurrent_state
    # vLLM has its own copy of the weights, and its own graphs.
    return cache + rows * each_row + (2 * shape.text_weights + 2 * GIB if setup.sampler == "vllm" else 0)


def _gathered(setup: Setup) -> float:
    """FSDP holds the layer at work, the next one, the embedding and the head whole, with their gradients."""
    if setup.parallelism != "fsdp":
        return 0
    shape = setup.shape
    whole = 2 * shape.layer_weights / shape.layers + shape.text_weights - shape.layer_weights
    return whole * (setup.width + (4 if setup.method == "full" else 0))


def _picked_width(shape: ModelShape) -> float:
    """The inner widths of one token's experts in a layer, together."""
    return shape.expert_weights * shape.active_share / (3 * shape.hidden)


def _also_kept(setup: Setup) -> float:
    """Numbers that each layer keeps for a token's backward pass, beyond those that the census counts."""
    shape, picked = setup.shape, _picked_width(setup.shape)
    more = 0.0
    if setup.engine == "stock":
        # Each of a token's experts gets its own copy, and uncompiled leaves another.
        more += picked + (1 if setup.compile else 2) * shape.experts_per_token * shape.hidden
    elif picked and (setup.method == "full" or setup.recipe.train_experts):
        more += picked + shape.hidden
    if setup.precision == "fp16":
        # That attention kernel wants a key and a value for every query head.
        more += 2 * (shape.query_width - shape.key_width)
        # Gemma's residual has 32 bits then.
        more += 2 * shape.hidden if shape.family == "gemma3_text" else 0
    if not setup.fuses_kernels:
        more += shape.intermediate + picked + 2 * shape.hidden
    return more


def _activations(setup: Setup) -> float:
    shape, recomputed, packed = setup.shape, setup.checkpointed_layers, setup.engine == "tuned"
    census = shape.census
    # The first layers are the recomputed ones, and one of those at a time is whole.
    whole = [*census.kept[recomputed:], *([max(census.kept[:recomputed])] if recomputed else [])]
    # A recomputed layer keeps its input, which in the fused layers is in two parts.
    inputs = (2 if packed and shape.fused else 1) * recomputed * shape.hidden
    # A layer's experts give a result for each pick, and their activation has two gradients.
    picks = shape.experts_per_token * shape.hidden + 2 * _picked_width(shape) if packed else 0
    in_flight = max(3 * shape.intermediate, picks) + 8 * shape.hidden + 4 * census.layer_inputs
    per_token = sum(whole) + len(whole) * _also_kept(setup) + inputs + in_flight
    # A matrix is unpacked or narrowed for its product. The stock path does so to all of a layer's experts.
    largest = max(matrix.inputs * matrix.outputs for matrix in census.matrices)
    if not packed or setup.method == "full":
        largest = max(largest, shape.expert_weights)
    unpacked = _SLACK * setup.width * 2 * largest if setup.packed_weights or setup.method == "full" else 0
    if setup.tiled:
        return _tiled_activations(setup) + unpacked + _whole_rows(setup)
    # Graphs hold on to their memory. Without them, the head and the layers take turns with it.
    passing = unpacked + _head(setup) if packed else max(unpacked, _head(setup))
    return _SLACK * setup.width * per_token * setup.token_budget + passing + _whole_rows(setup)


def _tiled_activations(setup: Setup) -> float:
    """The kept inputs, and the largest of what take turns: a layer's attention, a tile, and the head."""
    shape, tokens, each = setup.shape, setup.token_budget, _SLACK * setup.width
    # The passes' buffers, the embedding, the output and the gradients on their way.
    standing = (7 + shape.layers - setup.offloaded_layers) * shape.hidden
    # All that the attention half keeps, its restored input and its output.
    half = max(shape.census.kept) - 3 * shape.intermediate - shape.hidden + _also_kept(setup)
    half -= 0 if setup.fuses_kernels else shape.intermediate
    # The kernel's backward pass has a gradient of each key and value for every query head, and 32-bit sums.
    attention = ((6 if setup.has_flash else 10) * shape.query_width + 2 * shape.key_width) * tokens
    tile = ((6 if setup.fuses_kernels else 8) * shape.intermediate + 6 * shape.hidden) * min(
        tokens, TILE_TOKENS
    )
    layer = each * (half * tokens + max(attention, tile))
    return each * standing * tokens + max(layer, _head(setup) + each * 2 * shape.hidden * tokens)


def _whole_row_numbers(shape: ModelShape, for_queries: float) -> float:
    """What a layer's attention needs for each token of its whole rows, with that for spelt-out queries."""
    return 6 * shape.key_width + 2 * shape.query_width + for_queries


def _whole_rows(setup: Setup) -> float:
    """With the states from which several rows predict."""
    # Without bf16, the kernel also holds a copy of the keys and values for every query head.
    held = 6 if setup.has_flash else 12
    each = _whole_row_numbers(setup.shape, held * max(setup.whole_row_queries, default=0))
    each += 3 * setup.trained_share * setup.shape.hidden
    return _SLACK * setup.width * each * setup.repeated_tokens


def _head(setup: Setup) -> float:
    shape = setup.shape
    logits = setup.token_budget * shape.vocabulary
    if setup.engine == "stock":
        # Unsloth's loss works in pieces on a GPU. DPO and GRPO need the logits themselves.
        in_pieces = setup.device.kind != "cpu" and not TASKS[setup.task].weighs_tokens
        return (6 if setup.compile else 12) * min(logits, 2 * HEAD_LOGITS) if in_pieces else 12 * logits
    # A head that is trained, even in a few rows, needs a working copy and a gradient of its own size.
    trained_head = 8 * shape.head_weights if setup.method == "full" or setup.recipe.special_tokens else 0
    return min(logits, HEAD_LOGITS) * (6 if setup.fuses_kernels else 16) + trained_head


def step_seconds(setup: Setup, steps: list[list[int]], sharing: Sequence[SharedRows] = ()) -> float:
    """The mean time of steps whose rows have these lengths, and in `sharing` those prefixes in common."""
    shape, speed = setup.shape, speed_of(setup.device)
    on_gpu, packed = setup.device.kind != "cpu", setup.engine == "tuned"
    flops = speed.flops / (8 if on_gpu and setup.precision == "fp32" else 1)
    passes = 3 if setup.method == "full" else 2
    task = TASKS[setup.task]
    passes += task.scoring_passes * (task.weighs_tokens and setup.recipe.beta_for(setup.task) > 0)
    layer_passes = passes + setup.checkpointed_layers / shape.layers

    kept = sum(shape.census.kept) + shape.layers * _also_kept(setup)
    # transformers' own layers are compiled piece by piece, and pass over memory as often as uncompiled ones.
    traffic = (3.4 if setup.fuses_kernels and (shape.fused or not packed) else 8) * setup.width * kept
    efficiency = _EXPERT_EFFICIENCY[bool(setup.packed_weights)] if packed and on_gpu else 1
    dense = shape.dense_weights / (_FP8_SPEED if setup.fp8 else 1)
    multiplied = dense + (shape.active_weights - shape.dense_weights) / efficiency
    per_token = layer_passes * (2 * multiplied / flops + traffic / speed.bytes_per_second)
    per_token += 2 * setup.offloaded_layers * shape.hidden * setup.width / _RAM_SPEED
    # Whole rows are gathered in each pass, and their gradients summed: about three trips through memory.
    spelt_out = sum(setup.whole_row_queries) / shape.layers
    gathered = shape.layers * setup.width * _whole_row_numbers(shape, _SPELT_OUT_COPIES * spelt_out)
    gathering = 3 * layer_passes * gathered / speed.bytes_per_second
    per_trained_token = passes * 2 * shape.head_weights / flops
    # Grouped products read the experts as they lie.
    converted = shape.dense_weights if packed and setup.method != "full" else shape.layer_weights
    each_weight = {"lora": 0.5, "qlora": 2, "full": 4}[setup.method]
    weight_traffic = setup.width * (each_weight * converted + 0.5 * (shape.layer_weights - converted))
    per_batch = layer_passes * weight_traffic / speed.bytes_per_second + shape.layers * 3e-4
    # Without graphs, the GPU waits for Python on small batches.
    launching = _EXPERT_LAUNCH_SECONDS if shape.expert_weights else _LAUNCH_SECONDS[setup.compile]
    replayed = packed and not setup.tiled
    shortest_batch = shape.layers * layer_passes * launching if on_gpu and not replayed else 0
    link = link_speed(setup.device, setup.recipe.world_size // setup.recipe.processes)
    travelling = (1 - 1 / setup.recipe.world_size) / link
    if setup.parallelism == "fsdp":
        # Each batch gathers the weights twice and scatters the gradients, while it computes.
        moved = 2 * setup.width * shape.text_weights + 4 * setup.trainable_weights
        shortest_batch = max(shortest_batch, moved * travelling)

    total = 0.0
    for number, lengths in enumerate(steps):
        if setup.sampler:
            total += _sampling_seconds(setup, lengths, flops) / setup.recipe.num_iterations
        for batch in _batches(setup, lengths, sharing[number] if setup.repeated_tokens else None):
            rows, tokens, pairs = batch.lengths, batch.computed, sum(n * n for n in batch.lengths)
            tokens = max(rows) * len(rows) if not packed else round_up(tokens) if on_gpu else tokens
            seconds = per_batch + per_token * tokens + per_trained_token * setup.trained_share * sum(rows)
            products: float = shape.query_width * pairs
            if setup.repeated_tokens:
                seconds += gathering * (tokens + setup.repeated_tokens) + shape.layers * _GATHER_SECONDS
                products -= (shape.query_width - spelt_out) * sum(n * n for n in batch.shared)
                # Whole rows are attended over once more in the backward pass.
                products += spelt_out * pairs / 3
            attention = 5 * layer_passes * shape.layers * products / flops
            total += max(shortest_batch, seconds + attention)
    if images := setup.image_costs:
        total += images.step_seconds(sum(map(sum, steps)), bool(setup.checkpointed_layers))
    update = 48 * setup.trainable_weights / setup.shards / speed.bytes_per_second + 0.003
    summing = 8 * setup.trainable_weights * travelling if setup.parallelism == "ddp" else 0
    return total / len(steps) + update + summing


def _batches(setup: Setup, lengths: list[int], step: SharedRows | None) -> Iterator[SharedRows]:
    if step:
        return iter(step.split(setup.token_budget, setup.repeated_tokens))
    split = split_packed if setup.engine == "tuned" else split_padded
    return (SharedRows.apart(group, lengths) for group in split(lengths, setup.token_budget))


def _sampling_seconds(setup: Setup, lengths: list[int], flops: float) -> float:
    """If some answer runs to the limit. Each token reads every weight, and waits for each kernel."""
    shape, weights = setup.shape, setup.shape.active_weights + setup.shape.head_weights
    each_weight = {"lora": 1, "qlora": 2.3, "full": 1 if setup.precision == "fp32" else 4}[setup.method]
    read = setup.width * (each_weight * weights + 2 * shape.layers * shape.key_width * sum(lengths))
    on_gpu = setup.device.kind != "cpu"
    fast = not obstacle_to_tuning(shape, setup.device, setup.precision) or setup.sampler != "builtin"
    has_our_kernels = shape.fused and (setup.device.capability or (0, 0)) >= (8, 0)
    launches = shape.layers * ((6e-5 if has_our_kernels else 2e-4) if on_gpu and fast else 1e-3)
    token = read / speed_of(setup.device).bytes_per_second + 2 * weights * len(lengths) / flops + launches
    return setup.recipe.max_completion_length * token


def start_seconds(setup: Setup) -> float:
    loading = 2 * (setup.shape.text_weights + setup.shape.other_weights) / 1.5e9
    compiling = compile_seconds(setup.shape, setup.engine) if setup.compile else 0
    return (20 if setup.device.kind == "cpu" else 35) + loading + compiling


def compile_seconds(shape: ModelShape, engine: Literal["tuned", "stock"]) -> float:
    if engine == "tuned":
        return COMPILE_SECONDS if shape.fused else _UNFUSED_COMPILE_SECONDS
    return EXPERT_COMPILE_SECONDS if shape.expert_weights else STOCK_COMPILE_SECONDS


def verdict_seconds(training_seconds: float) -> float:
    """Answering held-out rows is given a tenth of the training time, and short runs somewhat more."""
    return max(15.0, training_seconds / 10)


def suspect_seconds(training_seconds: float, on_gpu: bool) -> float:
    """The most that scoring the training rows may take. On a CPU, a few hundred rows need minutes."""
    return max(10.0 if on_gpu else 180.0, training_seconds / 10)


def disk_bytes(setup: Setup) -> int:
    """Checkpoints with one more being written, the best weights so far, and the result."""
    recipe, weights = setup.recipe, 4 * setup.trainable_weights
    # A full run's checkpoint also holds the model in 16 bits, ready to export.
    exportable = 2 * setup.trainable_weights if setup.method == "full" else 0
    checkpoint = weights + exportable + optimizer_bytes(recipe, setup.trainable_weights)
    best = weights if recipe.keep_best or recipe.early_stopping else 0
    features = images.disk_bytes if (images := setup.image_costs) else 0
    return (max(KEPT_CHECKPOINTS, recipe.keep_checkpoints) + 1) * checkpoint + best + weights + features
