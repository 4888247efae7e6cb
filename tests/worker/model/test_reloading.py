"""Whatever trains is loaded again as it was trained, and exported: each class, layout and stored format."""

import json
import textwrap
from contextlib import chdir, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
from families import FAMILIES, SIZES, SMALL_VOCABULARY
from safetensors import safe_open
from tiny_models import make_model
from worker_jobs import CLOSE, ON_GPU, Job, evaluate, in_one_process, in_process

from tuneloft.protocol.chat import Question
from tuneloft.protocol.manifest import Manifest
from tuneloft.recipe import RecipeError, parse_recipe

pytestmark = pytest.mark.slow
QLORA, EXPERTS, TOKENS = {"method": "qlora"}, {"train_experts": True}, {"special_tokens": ["<n>"]}
GEMMA_WITH_EXPERTS = {"text_config": FAMILIES["gemma4_text"]}
DENSE_LAYERS_IN_FP8 = {"stored": "fp8", "mlp_only_layers": [0, 1, 2], "num_hidden_layers": 4}
cpu_only = pytest.mark.skipif(ON_GPU, reason="it stands in for a GPU")


def image_class():
    """As Unsloth loads these on a GPU. On a CPU it takes the causal class."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return patch.object(AutoModelForCausalLM, "from_pretrained", AutoModelForImageTextToText.from_pretrained)


def packed_experts():
    """As Unsloth holds them on a GPU. On a CPU it widens them."""
    return patch("tuneloft.worker.model.loading._suits_unsloth", return_value=False)


# A family, how it is stored, the recipe's settings, and what stands in for a GPU.
CASES = {
    "Qwen3.5": ("qwen3_5", {}, QLORA | TOKENS, image_class),
    "Ministral 3 in FP8": ("mistral3", {"stored": "fp8 by matrix"}, QLORA, nullcontext),
    "Gemma 4 with 4-bit experts": ("gemma4", GEMMA_WITH_EXPERTS, QLORA, packed_experts),
    "gpt-oss in MXFP4": ("gpt_oss", {}, QLORA | EXPERTS, packed_experts),
    "4-bit experts stored one by one": ("qwen3_moe", {}, QLORA | EXPERTS, packed_experts),
    "a base stored in 4 bits": ("llama", {"stored": "nf4"}, QLORA, nullcontext),
    "a tied head that is stored": ("qwen2", {"stored": "tied head"}, TOKENS, nullcontext),
}
SLOW_CASES = {
    "Qwen3.5 with stacked experts": ("qwen3_5_moe", {}, EXPERTS, nullcontext),
    "Qwen3-VL": ("qwen3_vl", {}, {}, nullcontext),
    "Llama 3.2 Vision": ("mllama", {}, QLORA, image_class),
    "Gemma 4 with a table for each layer": ("gemma4", {}, TOKENS | {"engine": "stock"}, nullcontext),
    "dense layers among experts in FP8": ("qwen3_moe", DENSE_LAYERS_IN_FP8, {"method": "lora"}, nullcontext),
    "experts stored in 4 bits": ("qwen3_moe", {"stored": "nf4"}, QLORA, packed_experts),
    "Mixtral": ("mixtral", {}, EXPERTS, nullcontext),
}


def train(folder, small_tokenizer, case):
    family, storage, settings, as_on_a_gpu = (CASES | SLOW_CASES)[case]
    model = in_process(
        partial(make_model, folder / "model", small_tokenizer, family, **storage), shared="plain"
    )
    job = Job(folder, model, **{"holdout": 0, "lora_alpha": 32, "max_steps": 2, **settings})
    with nullcontext() if ON_GPU else as_on_a_gpu():
        return job.train()


@pytest.fixture(scope="module")
def trained(small_tokenizer, tmp_path_factory):
    jobs = {}

    def job_for(case):
        if case not in jobs:
            jobs[case] = in_one_process(train, tmp_path_factory.mktemp("run"), small_tokenizer, case)
        assert jobs[case].ending == "finished"
        return jobs[case]

    return job_for


def plainly(function, *arguments):
    return in_one_process(partial(in_process, function, *arguments, shared="plain"))


def reload(result):
    """The larger gap from what training recorded, the parameters in 4 bits, and the adapter's count."""
    import torch

    from tuneloft.worker.model import probes
    from tuneloft.worker.model.inference import InferenceModel, Weights
    from tuneloft.worker.model.precision import DTYPES

    manifest, loaded = Manifest.load(result), InferenceModel()
    loaded.load(Weights.of(manifest, manifest.base.path))
    packed = {name for name, weight in loaded.model.named_parameters() if weight.dtype == torch.uint8}
    torch.manual_seed(manifest.recipe.seed)
    loaded.fit(result, manifest.vocabulary_size)
    probe, gaps = manifest.probes[0], []
    for tuned, recorded in ((True, probe.trained), (False, probe.base)):
        with loaded.tuned(tuned):
            now = torch.tensor(probes.measure(loaded.model, DTYPES[manifest.precision], probe))
        gaps.append((now - torch.tensor(recorded)).abs().mean().item())
    return max(gaps), packed, sum(".lora_" in name for name, _ in loaded.model.named_parameters())


def weights_in(file):
    with safe_open(file, "np") as saved:
        return {key: saved.get_slice(key).get_dtype() for key in saved.keys()}  # noqa: SIM118


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(case) for case in SLOW_CASES)])
def test_a_run_is_reloaded_as_trained_and_its_exports_pass(tmp_path, trained, case):
    job = trained(case)
    manifest, result = Manifest.load(job.folder.result), job.folder.result
    adapted = [name for name in weights_in(result / "adapter_model.safetensors") if ".lora_" in name]

    gap, packed, reloaded = plainly(reload, result)

    assert gap < 10 * CLOSE
    assert reloaded == len(adapted)
    assert any(".experts." in name for name in adapted) == job.recipe.train_experts
    assert set(manifest.quantised) <= packed
    assert any(".experts." in name for name in packed) == ((CASES | SLOW_CASES)[case][3] is packed_experts)

    for format in ("adapter", "merged"):
        assert in_one_process(job.export, format, tmp_path / format) == []
    base, merged = (weights_in(folder / "model.safetensors") for folder in (job.model, tmp_path / "merged"))
    assert set(merged.values()) == {"BF16"}
    assert merged.keys() <= {key.removesuffix("_blocks") for key in base}
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_bytes())


def ask(result):
    from tuneloft.worker.generate.chat import ChatSession

    messages = [{"role": "user", "content": "Count from 3 to 6."}]
    question = Question(source=result, tuned=True, messages=messages, max_tokens=3, temperature=0)
    *pieces, done = ChatSession().answer(question)
    return [piece.text for piece in pieces if piece.kind == "note"], done.completion_tokens


@pytest.mark.parametrize("case", ["Qwen3.5", "gpt-oss in MXFP4"])
def test_the_playground_and_scoring_take_the_run(tmp_path, trained, case):
    job = trained(case)
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join((job.model.parent / "rows.jsonl").read_text().splitlines(keepends=True)[:8]))

    notes, tokens = plainly(ask, job.folder.result)
    verdict = in_one_process(partial(evaluate, job.folder.result, rows, tmp_path, answers=0))["finished"][0]

    assert (notes, tokens) == ([], 3)
    assert verdict["result"]["tuned"]["loss"] < verdict["result"]["base"]["loss"]


def check_with_room_for(job, out, fits):
    """With just the room for the base as it was trained, or with none."""
    from tuneloft.worker.export import verifying, writing
    from tuneloft.worker.model.weights import Weights

    result = job.folder.result
    writing.write_export(result, None, "adapter", out, print)
    needed = Weights.of(Manifest.load(result), job.model, result).bytes_needed(plainly=False)
    with patch.object(verifying, "_room", return_value=verifying.WORKING_BYTES + needed - (not fits)):
        return verifying.check(result, job.model, out, beside_a_job=False)


@pytest.mark.parametrize("case", ["Gemma 4 with 4-bit experts", "gpt-oss in MXFP4"])
def test_an_adapter_is_checked_in_the_memory_that_trained_it_or_says_why_not(tmp_path, trained, case):
    tight, too_little = (
        plainly(check_with_room_for, trained(case), tmp_path, fits) for fits in (True, False)
    )

    assert (tight.unchecked, [check.passed for check in tight.checks]) == (None, [True] * 6)
    assert "quantised as in training" in tight.checks[0].detail
    assert "Free some memory" in too_little.unchecked
    assert [check.name for check in too_little.checks] == ["Tokenizer", "Chat template", "Stop token"]


def check_from_the_disk(job, out):
    from tuneloft.worker.export import verifying, writing

    writing.write_export(job.folder.result, job.model, "merged", out, lambda *_: None)
    # The share that it takes holds the embedding and, in its turn, the head, but not the layers too.
    two_tables = 2 * 4 * SMALL_VOCABULARY * SIZES["hidden_size"]
    little_ram = verifying.cpu().model_copy(update={"free_bytes": (two_tables + 1000) / verifying.RAM_SHARE})
    with patch.object(verifying, "cpu", return_value=little_ram):
        return verifying.check(job.folder.result, job.model, out, beside_a_job=False)


@cpu_only
def test_a_merged_model_that_is_larger_than_memory_is_checked_from_the_disk(tmp_path, trained):
    checked = plainly(check_from_the_disk, trained("4-bit experts stored one by one"), tmp_path)

    assert (checked.unchecked, [check.passed for check in checked.checks]) == (None, [True] * 6)


def load_by_the_card(job, out):
    from tuneloft.worker.export.writing import write_export

    write_export(job.folder.result, None, "adapter", out, print)
    card, names = (out / "README.md").read_text(), {}
    with chdir(out):
        exec(textwrap.dedent(card.partition("### transformers")[2].partition("chat = ")[0]), names)
    return [
        name for name, weight in names["model"].named_parameters() if getattr(weight, "quant_state", None)
    ]


def test_the_cards_lines_load_the_class_and_the_4_bit_layers_of_training(tmp_path, trained):
    job = trained("Qwen3.5")

    names = plainly(load_by_the_card, job, tmp_path)

    as_loaded = [name.removeprefix("base_model.model.").replace(".base_layer", "") for name in names]
    assert as_loaded == Manifest.load(job.folder.result).quantised


def train_on(folder, earlier, as_on_a_gpu):
    settings = earlier.recipe.model_dump(include={"method", "train_experts", "special_tokens", "lora_alpha"})
    with as_on_a_gpu():
        return Job(
            folder, earlier.model, start=earlier, holdout=0, max_steps=1, learning_rate=0, **settings
        ).train()


@cpu_only
@pytest.mark.parametrize(
    ("case", "as_on_a_gpu"), [("Qwen3.5", nullcontext), ("4-bit experts stored one by one", packed_experts)]
)
def test_an_adapter_is_restored_in_either_class_and_on_experts(tmp_path, trained, case, as_on_a_gpu):
    earlier = trained(case)

    later = in_one_process(train_on, tmp_path, earlier, as_on_a_gpu)

    assert later.ending == "finished"
    before, after = (Manifest.load(job.folder.result).probes[0].trained[-1] for job in (earlier, later))
    assert after == pytest.approx(before, abs=1e-3)


def test_adapters_on_experts_take_no_dropout():
    with pytest.raises(RecipeError, match=r"train_experts: .*Set lora_dropout to 0"):
        parse_recipe({"model": "m", "dataset": "d", "train_experts": True, "lora_dropout": 0.1})


def routing_gaps(family):
    """In 16 bits and in 32, and whether the model is left as it was."""
    import numpy as np
    import torch
    from families import tiny_network

    from tuneloft.worker.engine.interface import TokenRow
    from tuneloft.worker.model import probes

    gaps, row = [], TokenRow(np.arange(40), np.ones(40, bool))
    for dtype in (torch.bfloat16, torch.float32):
        model = tiny_network(family, dtype, vocabulary=512)
        [probe] = probes.make_probes(model, dtype, [row])
        gaps.append(probes.routing_gap(model, dtype, [probe]))
    return *gaps, probes.measure(model, dtype, probe) == probe.base


def test_what_rounding_does_to_a_mixture_of_experts_is_measured():
    narrow, wide, unchanged = plainly(routing_gaps, "qwen3_moe")

    assert 0 < wide < 1e-4 < narrow < 0.15
    assert unchanged
    assert plainly(routing_gaps, "llama") == (0, 0, True)


def converted(names):
    from families import tiny_network
    from transformers.quantizers.quantizers_utils import should_convert_module

    from tuneloft.worker.model.four_bits import left_whole

    pattern = left_whole(tiny_network("mistral3", None), [f"{names[0]}.weight"])
    return [should_convert_module(name, [pattern]) for name in names]


def test_a_layer_is_held_in_4_bits_under_each_of_unsloths_spellings():
    layer = "language_model.layers.0.self_attn.q_proj"
    names = [f"model.{layer}", layer, f"model.{layer.replace('q_', 'k_')}", "lm_head"]

    assert plainly(converted, names) == [True, True, False, False]


def default_targets(family):
    import torch
    from families import tiny_network

    from tuneloft.worker.model.adapters import target_modules

    with torch.device("meta"):
        names = target_modules(tiny_network(family, torch.float32), [])
    return {name.split(".layers.")[1].partition(".")[2] for name in names}


ATTENTION = {f"self_attn.{part}_proj" for part in "qkvo"}
MLP = {f"mlp.{part}_proj" for part in ("gate", "up", "down")}
DELTA_RULE = {"linear_attn.out_proj", *(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b"))}


@pytest.mark.parametrize(
    ("family", "others"),
    [
        ("qwen3_5_moe", DELTA_RULE | {name.replace(".", ".shared_expert.") for name in MLP}),
        ("granitemoehybrid", {"shared_mlp.input_linear", "shared_mlp.output_linear"}),
        ("gemma4", MLP | {"per_layer_input_gate", "per_layer_projection"}),
        ("gemma4_text", MLP),
        ("gpt_oss", set()),
    ],
)
def test_adapters_go_on_every_projection_of_the_text_but_what_routes(family, others):
    assert plainly(default_targets, family) == ATTENTION | others
