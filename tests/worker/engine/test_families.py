"""On packed rows, every ordinary decoder gives the loss and gradients that transformers gives row by row."""

from functools import partial

import pytest
from families import FAMILIES, SIZES, SMALL_VOCABULARY, tiny_config, tiny_network, with_vocabulary
from worker_jobs import ON_GPU, import_unsloth, in_process

from tuneloft.models.packing import obstacle_to_packing

PACKED = [family for family in FAMILIES if family != "gemma2"]
WITH_EXPERTS = ["gemma4_text", "gpt_oss", "qwen3_5_moe", "qwen3_moe", "mixtral"]
# The engine has no line about these.
STRANGERS = {
    "cohere2": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "glm4": {"head_dim": 32},
    "exaone4": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo": {"clip_qkv": 1.0},
    "starcoder2": {"sliding_window": 8},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "n_group": 1,
        "topk_group": 1,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "trained", "recomputed"),
    [
        *((family, "adapter", 0) for family in [*PACKED, *STRANGERS]),
        *((family, "experts", 1) for family in WITH_EXPERTS),
        *((family, "all", 4) for family in ["gemma4", "gpt_oss", "qwen3_5_moe", "granitemoehybrid"]),
    ],
)
def test_loss_and_gradients_are_those_of_separate_rows(family, trained, recomputed):
    shared = "delta rule" if "qwen3_5" in family else "plain"
    loss_error, gradient_error = in_process(_check, family, trained, recomputed, shared=shared)

    assert loss_error < (0.01 if ON_GPU else 1e-5)
    assert gradient_error < (0.25 if ON_GPU else 1e-4)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_rounding_that_changes_the_routing_does_not_fail_the_check(family):
    loss_error, gradient_error = in_process(_check, family, "adapter", 0, None, "bfloat16")

    assert loss_error < 0.01
    assert gradient_error < 0.06


def test_a_row_that_starts_with_a_state_of_zeros_is_not_taken_for_a_leak():
    loss_error, _ = in_process(partial(_check, padding=70), "llama", "adapter", 0)

    assert loss_error < 0.01


@pytest.mark.parametrize(
    ("family", "fault", "reason"),
    [
        ("mistral", "window", "past the sliding window"),
        ("gemma4", "window", "past the sliding window"),
        ("gpt_oss", "window", "past the sliding window"),
        ("qwen3_5", "state", "could see each other"),
        ("qwen3_5", "convolution", "could see each other"),
    ],
)
def test_the_check_catches_a_fault_that_short_rows_or_losses_would_hide(family, fault, reason):
    assert reason in in_process(_refusal, family, fault)


@pytest.mark.parametrize(
    ("family", "changes", "bf16", "obstacle"),
    [
        ("gemma2", {}, True, "a soft cap on attention scores"),
        ("llama", {"attention_dropout": 0.1}, True, "dropout"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, True, "linear_attention layers"),
        ("qwen3_moe", {}, False, "Ampere"),
        ("qwen3_5_text", {}, False, "Ampere"),
        ("granite", {}, False, None),
    ],
)
def test_what_the_engine_cannot_take_is_known_from_the_config(family, changes, bf16, obstacle):
    found = obstacle_to_packing(in_process(_settings, family, changes, shared="plain"), bf16)

    assert obstacle in found if obstacle else found is None


def _settings(family, changes):
    return tiny_config(family, **changes).to_dict()


def _refusal(family, fault):
    from tuneloft.worker.engine.interface import UnsuitableError
    from tuneloft.worker.engine.packed import delta_net, packing

    if fault == "window":
        attend = packing.PackedContext.attend
        packing.PackedContext.attend = lambda *a: attend(*a[:6], None, *a[7:])
    elif fault == "state":
        delta_net.FORGET = 0.0
    else:
        convolve = delta_net._convolve
        delta_net._convolve = lambda x, positions, *rest: convolve(x, positions + 9, *rest)
    with pytest.raises(UnsuitableError) as refusal:
        # Longer than the rows whose gradients are compared.
        _check(family, "adapter", 0, window=48)
    return str(refusal.value)


def _check(
    family, trained, recomputed, window=None, precision="bfloat16" if ON_GPU else "float32", padding=0
):
    if "qwen3_5" in family:
        import_unsloth()
    import numpy as np
    import torch

    from tuneloft.worker.engine import check
    from tuneloft.worker.engine.interface import MemoryLimits, TokenRow
    from tuneloft.worker.engine.packed.engine import PackedEngine, Workload

    dtype = getattr(torch, precision)
    model = _trainable_model(family, trained, dtype).to("cuda" if ON_GPU else "cpu")
    for holder in [model.config.get_text_config(), *model.modules()] if window else []:
        if getattr(holder, "sliding_window", None):
            holder.sliding_window = window
    ids = np.random.default_rng(0).integers(10, 1000, (3, 100))
    ids[1, :padding] = SIZES["pad_token_id"]
    rows = [TokenRow(row, np.ones(100, bool)) for row in ids]
    workload = Workload([], 100, 3, dropout=0.0, temperature=1.0, seed=0, compile=False)

    def build():
        return PackedEngine(model, dtype, MemoryLimits(128, recomputed), workload, lambda: torch.ones(()))

    _, agreement = check.checked_engine(model, dtype, check.check_rows(rows, 128), build, rows[0])
    return agreement.loss_error, agreement.gradient_error


def _trainable_model(family, trained, dtype):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    if family in STRANGERS:
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **with_vocabulary(SIZES | STRANGERS[family], SMALL_VOCABULARY))
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = tiny_network(family, dtype)
    if trained == "all":
        model.requires_grad_(False).get_decoder().requires_grad_().float()
        return model
    text = set(model.get_decoder().modules())
    targets = [name for name, m in model.named_modules() if m in text and type(m) is torch.nn.Linear]
    experts = ["experts.gate_up_proj", "experts.down_proj"] if trained == "experts" else None
    pattern = "|".join(name for name in targets if "router" not in name)
    return get_peft_model(model, LoraConfig(lora_alpha=20, target_modules=pattern, target_parameters=experts))
