"""The grouped experts compute what transformers' own do, in every format, with every gradient.

Without a GPU, one test runs the comparisons again with the Triton kernels in Triton's interpreter.
"""

import copy
import os
import re
import subprocess
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from worker_jobs import ON_GPU, gpu_only

from tuneloft.worker.engine.interface import UnsuitableError
from tuneloft.worker.engine.packed import experts
from tuneloft.worker.engine.packed.expert_weights import MXFP4_VALUES
from tuneloft.worker.engine.packed.experts import GroupedExperts
from tuneloft.worker.engine.packed.kernels import Kernels

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter has no bf16.
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
CLOSE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# No tile divides these widths, and a block of 64 runs on from one row into the next.
EXPERTS, PICKS, HIDDEN, INNER = 5, 3, 160, 96
UNPICKED = 2
FAMILIES = {
    "qwen3_moe": Qwen3MoeExperts,
    "qwen3_5_moe_text": Qwen3_5MoeExperts,
    "mixtral": MixtralExperts,
    "granitemoe": GraniteMoeExperts,
    "gemma4_text": Gemma4TextExperts,
    "gpt_oss": GptOssExperts,
    "nemotron_h": NemotronHExperts,
}


@pytest.fixture(autouse=True)
def _kernels_in_the_interpreter(monkeypatch):
    if INTERPRETED:
        from triton.runtime import interpreter

        from tuneloft.worker.engine.packed.grouped_products import TiledProducts

        monkeypatch.setattr(experts, "LoopedProducts", TiledProducts)
        # The interpreter passes constants as plain numbers, but a tensor's shape as constants.
        monkeypatch.setattr("triton.language.constexpr.__rmod__", lambda c, n: n % c.value, raising=False)
        # It also holds a loaded number in an array of one, which numpy no longer takes for an index.
        patch = interpreter._patch_lang_tensor

        def with_an_index(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda number: number.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_an_index)


def make_outline(family):
    config = AutoConfig.for_model(family)
    config.hidden_size, config.intermediate_size, config.moe_intermediate_size = HIDDEN, INNER, INNER
    config.num_experts = config.num_local_experts = config.n_routed_experts = EXPERTS
    config._experts_implementation = "eager"
    with torch.device("meta"):
        return FAMILIES[family](config)


def store(weight, storage, dtype):
    """The parameter as a loader leaves it, and the 32-bit weights that it stands for."""
    if storage == "trained":
        return torch.nn.Parameter(weight.clone()), weight
    if storage == "frozen":
        return torch.nn.Parameter(weight.to(dtype), requires_grad=False), weight.to(dtype).float()
    if storage == "mxfp4":
        groups = (EXPERTS, weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, device=DEVICE)
        stored = torch.nn.Parameter(blocks, requires_grad=False)
        stored.mxfp4_scales = torch.randint(120, 124, groups, dtype=torch.uint8, device=DEVICE)
        stored.mxfp4_transposed = True
        return stored, convert_moe_packed_tensors(blocks, stored.mxfp4_scales).float()
    codes, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=storage == "nf4")
    stored = torch.nn.Parameter(codes, requires_grad=False)
    stored.quant_state = state
    # With AVX-512, bitsandbytes gives a block that runs on into the next row the wrong scale.
    flat = copy.copy(state)
    flat.shape = (weight.numel() // state.blocksize, state.blocksize)
    return stored, dequantize_4bit(codes, flat).view_as(weight)


def make_pair(family, storage="frozen", rank=0, dtype=DTYPE, compiled=False):
    """Ours, the module whose weights it reads, and transformers' own in 32 bits."""
    torch.manual_seed(0)
    outline = make_outline(family)
    plain = torch.nn.ModuleDict({"experts": copy.deepcopy(outline).to_empty(device=DEVICE)})
    stored = {}
    for name, weight in plain.experts.named_parameters():
        kind = "frozen" if weight.ndim == 2 and storage != "trained" else storage
        stored[name], weight.data = store(torch.randn_like(weight) * 0.1, kind, dtype)
        weight.requires_grad_(storage == "trained")
    if rank:
        targets = [f"experts.{name}" for name in stored if not name.endswith("bias")]
        config = LoraConfig(r=rank, lora_alpha=3 * rank, target_modules=[], target_parameters=targets)
        for name, weight in inject_adapter_in_model(config, plain).named_parameters():
            if "lora_" in name:
                weight.data.normal_(std=0.05)
    loaded = copy.deepcopy(plain.experts)
    for name, weight in stored.items():
        setattr(loaded.get_base_layer() if rank else loaded, name, weight)
    return GroupedExperts(outline, loaded, dtype, Kernels(compiled)), loaded, plain.experts


def make_inputs(tokens, dtype=DTYPE):
    scores = torch.rand(tokens, EXPERTS, device=DEVICE)
    scores[:, UNPICKED] = -1
    weights, index = scores.topk(PICKS)
    x = torch.randn(tokens, HIDDEN, device=DEVICE).to(dtype)
    return x.requires_grad_(), index, weights.requires_grad_()


def results(compute, owner, x, index, weights):
    """The output, and the gradient of all that has one."""
    trained = {name: weight for name, weight in owner.named_parameters() if weight.requires_grad}
    sources = {"x": x, "weights": weights, **trained}
    y = compute(x, index, weights)
    dy = torch.arange(y.numel(), device=DEVICE).view_as(y).sin().to(y.dtype)
    gradients = torch.autograd.grad(y, list(sources.values()), dy)
    return {"y": y.detach(), **dict(zip(sources, gradients, strict=True))}


def assert_close(found, expected, dtype=DTYPE):
    assert found.keys() == expected.keys()
    errors = {name: float((found[name] - value).norm() / value.norm()) for name, value in expected.items()}
    assert all(error < CLOSE[dtype] for error in errors.values()), errors


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "storage", "rank", "tokens", "dtype"),
    [
        ("qwen3_moe", "frozen", 0, 211, DTYPE),
        ("qwen3_moe", "nf4", 16, 211, DTYPE),
        ("qwen3_moe", "nf4", 4, 1, DTYPE),
        ("gemma4_text", "single nf4", 0, 37, torch.float16),
        ("gpt_oss", "trained", 0, 211, torch.float16),
        ("gpt_oss", "mxfp4", 20, 211, torch.float16),
        ("gpt_oss", "mxfp4", 0, 37, DTYPE),
        ("gpt_oss", "mxfp4", 0, 7, DTYPE),
        ("gpt_oss", "nf4", 0, 7, DTYPE),
        ("nemotron_h", "trained", 0, 37, DTYPE),
        *((family, "frozen", 0, 7, DTYPE) for family in ("qwen3_5_moe_text", "mixtral", "granitemoe")),
    ],
    ids=str,
)
def test_outputs_and_gradients_match_transformers(family, storage, rank, tokens, dtype):
    ours, loaded, plain = make_pair(family, storage, rank, dtype)
    x, index, weights = make_inputs(tokens, dtype)

    found = results(ours, loaded, x, index, weights)

    assert found["y"].dtype == dtype
    assert_close(found, results(plain, plain, x.float(), index, weights), dtype)


@gpu_only
@pytest.mark.parametrize("rank", [0, 16])
def test_widths_that_fill_hopper_s_wide_tile_are_right_too(rank, monkeypatch):
    for width in ("HIDDEN", "INNER"):
        monkeypatch.setitem(globals(), width, 256)
    ours, loaded, plain = make_pair("gpt_oss", "frozen", rank)
    x, index, weights = make_inputs(300)

    found = results(ours, loaded, x, index, weights)

    assert_close(found, results(plain, plain, x.float(), index, weights))


@pytest.mark.skipif(ON_GPU or INTERPRETED, reason="the other tests run the kernels")
@pytest.mark.slow
def test_the_kernels_are_right_in_the_interpreter():
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qp",
        "no:cacheprovider",
        __file__,
        "-k",
        "match_transformers",
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_disabled_adapters_leave_the_base():
    ours, loaded, plain = make_pair("qwen3_moe", rank=16)
    x, index, weights = make_inputs(37)
    adapted = ours(x, index, weights)

    for wrapper in (loaded, loaded.base_layer):
        wrapper.enable_adapters(False)

    base = plain.get_base_layer()
    assert_close(results(ours, loaded, x, index, weights), results(base, base, x.float(), index, weights))
    assert not torch.allclose(adapted, ours(x, index, weights), atol=0.1)


def test_checkpointing_and_autocast_change_no_bit():
    ours, loaded, _ = make_pair("qwen3_moe", "nf4", 16, torch.bfloat16)
    inputs = make_inputs(211, torch.bfloat16)

    def recomputed(*arguments):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(ours, *arguments, use_reentrant=False)

    assert_equal(results(recomputed, loaded, *inputs), results(ours, loaded, *inputs))


@pytest.mark.slow
def test_layers_and_token_counts_share_one_compilation():
    layers = [make_pair("qwen3_moe", compiled=True) for _ in range(2)]
    for number, (ours, loaded, plain) in enumerate(layers):
        x, index, weights = make_inputs(37 + 64 * number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = results(ours, loaded, x, index, weights)
        assert_close(found, results(plain, plain, x.float(), index, weights))


def test_experts_that_cannot_be_read_are_refused_with_the_reason():
    outline = make_outline("qwen3_moe")
    loaded = copy.deepcopy(outline).to_empty(device=DEVICE)
    with pytest.raises(UnsuitableError, match=r"held as torch\.float8_e4m3fn"):
        GroupedExperts(outline, loaded.to(torch.float8_e4m3fn), DTYPE, Kernels(False))
    with pytest.raises(UnsuitableError, match="not held as one stack"):
        GroupedExperts(outline, torch.nn.ModuleList(), DTYPE, Kernels(False))


@gpu_only
@pytest.mark.parametrize(("family", "storage", "rank"), [("qwen3_moe", "nf4", 16), ("gpt_oss", "mxfp4", 0)])
def test_a_graph_follows_new_routing_and_tokens_do_not_meet(family, storage, rank):
    ours, loaded, _ = make_pair(family, storage, rank)
    inputs, others = make_inputs(211), make_inputs(211)
    before = results(ours, loaded, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results(ours, loaded, *inputs)

    for place, other in zip(inputs, others, strict=True):
        place.data[50:] = other.data[50:]
    graph.replay()

    assert_equal(replayed, results(ours, loaded, *inputs))
    for name in ("y", "x", "weights"):
        assert_equal(replayed[name][:50], before[name][:50])


def run_ptx(ptx, word, scale, dtype):
    """The few instructions that unpacking uses, since Triton's interpreter runs no assembly."""
    registers = {"$8": word, "$9": scale.view(torch.uint16).item()}

    def floats(bits):
        return torch.tensor([bits], dtype=torch.uint32).view(dtype)

    def permute(a, b, choices):
        assert not choices & 0x8888, "a choice's top bit would spread the byte's sign"
        return sum(((b << 32 | a) >> 8 * (choices >> 4 * n & 7) & 255) << 8 * n for n in range(4))

    operations = {
        "mov": lambda low, high=0: high << 16 | low,
        "and": int.__and__,
        "or": int.__or__,
        "shr": int.__rshift__,
        "prmt": permute,
        "fma": lambda a, b, c: (floats(a) * floats(b) + floats(c)).view(torch.uint32).item(),
    }
    weights = {}
    for name, operands in re.findall(r"^(\w+)\.\S+ (.*);", ptx, re.MULTILINE):
        target, *sources = re.findall(r"[$\w]+", operands)
        if target.startswith("$"):
            weights[target], weights[sources[0]] = floats(registers[sources[1]])
        else:
            registers[target] = operations[name](
                *(registers[s] if s in registers else int(s, 0) for s in sources)
            )
    return torch.stack([weights[f"${n}"] for n in range(8)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("high_half_first", [False, True])
def test_the_assembly_unpacks_every_code(dtype, high_half_first):
    pytest.importorskip("triton")
    from tuneloft.worker.engine.packed.grouped_products import unpacking_ptx

    scale = torch.tensor(0.3, dtype=dtype)
    for values in (MXFP4_VALUES, tuple(torch.linspace(-1, 0.9, 16).tolist())):
        for first in range(16):
            codes = [(first + 5 * n) % 16 for n in range(8)]
            word = sum(code << 4 * (n ^ high_half_first) for n, code in enumerate(codes))
            found = run_ptx(unpacking_ptx(values, high_half_first, dtype), word, scale, dtype)
            assert_equal(found, torch.tensor(values, dtype=dtype)[codes] * scale)
