"""Tuned decoding writes what transformers does, on every family, and steps aside where it cannot."""

import math

import pytest
from families import FAMILIES, tiny_network
from tiny_models import make_loud_gemma
from worker_jobs import ON_GPU, in_process

PROMPTS = [[5, 900, 31], list(range(100, 125)), [44], [5, 900, 31]]
# Enough for the buffers to grow.
TOKENS = 300 if ON_GPU else 45


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gemma2"])
def test_each_step_s_logits_are_the_plain_forward_pass_s(family):
    errors = in_process(_largest_errors, family, shared="plain")

    assert max(errors.values()) < (0.1 if ON_GPU else 1e-4), errors


def test_gemma_is_decoded_in_fp16_although_its_own_forward_pass_overflows(tmp_path, smol):
    plain_error, tuned_error = in_process(_errors_in_fp16, tmp_path, smol, shared="plain")

    assert math.isnan(plain_error)
    assert tuned_error < 0.01


def test_another_architecture_is_decoded_plainly_and_says_so_once():
    answers, expected, told = in_process(_write, "gemma2", False, shared="plain")

    assert answers == expected
    assert len(told) == 1
    assert "soft cap" in told[0]


def test_wrong_decoding_is_caught_before_it_writes():
    answers, expected, told = in_process(_write, "llama", True)

    assert answers == expected
    assert "from the plain forward pass's" in told[0]


def _adapted_model(family, dtype):
    from peft import LoraConfig, get_peft_model

    model = tiny_network(family, dtype)
    targets = r"(?!.*vis(ion|ual)).*\.((o|k|qkv|down)_proj|in_proj_qkv)"
    model = get_peft_model(model, LoraConfig(lora_alpha=20, target_modules=targets, init_lora_weights=False))
    return model.to("cuda" if ON_GPU else "cpu")


def _largest_errors(family):
    """With rows ending at different times, with the adapter and without."""
    import torch

    from tuneloft.worker.engine.check import fixed_routing
    from tuneloft.worker.generate.generator import _triton_kernels
    from tuneloft.worker.generate.graph_decoding import GraphDecoding
    from tuneloft.worker.model.precision import inference

    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = _adapted_model(family, dtype)

    def largest_error():
        rows, found = [list(prompt) for prompt in PROMPTS], [[] for _ in PROMPTS]
        run = _triton_kernels() if ON_GPU else None
        decoding = GraphDecoding(model, dtype, max(map(len, PROMPTS)) + TOKENS, run)
        unfinished, logits = range(len(PROMPTS)), decoding.start(PROMPTS)
        for step in range(TOKENS):
            for place, row_logits in zip(unfinished, logits, strict=True):
                found[place].append(row_logits[:500].float())
                rows[place].append(10 + 7 * step + place)
            unfinished = [place for place in unfinished if step < (4, TOKENS, 9, TOKENS)[place]]
            if step + 1 < TOKENS:
                tokens = torch.tensor([rows[place][-1] for place in unfinished], device=model.device)
                logits = decoding.advance(tokens, unfinished)
        errors = []
        for row, steps in zip(rows, found, strict=True):
            plain = (
                model(torch.tensor([row[:-1]], device=model.device)).logits[0, -len(steps) :, :500].float()
            )
            errors.append(((torch.stack(steps) - plain).norm(dim=1) / plain.norm(dim=1)).max().item())
        return max(errors)

    with inference(model, dtype), fixed_routing(model, dtype):
        tuned = largest_error()
        with model.disable_adapter():
            return {"tuned": tuned, "base": largest_error()}


def _errors_in_fp16(folder, smol):
    import torch
    from transformers import AutoModelForCausalLM

    from tuneloft.worker.generate.graph_decoding import GraphDecoding
    from tuneloft.worker.generate.plain_decoding import PlainDecoding
    from tuneloft.worker.model.precision import inference

    model = AutoModelForCausalLM.from_pretrained(make_loud_gemma(folder, smol), dtype=torch.float32)
    with inference(model.to("cuda" if ON_GPU else "cpu"), torch.float32):
        exact = PlainDecoding(model).start(PROMPTS)
    with inference(model.half(), torch.float16):
        ways = PlainDecoding(model), GraphDecoding(model, torch.float16, 32)
        return [((way.start(PROMPTS) - exact).norm() / exact.norm()).item() for way in ways]


def _write(family, forget_the_past):
    import torch

    from tuneloft.worker.generate import paged_cache
    from tuneloft.worker.generate.generator import GREEDY, Generator

    if forget_the_past:
        paged_cache.DecodeContext.attend = lambda self, layer, query, *_: query
    model, told = _adapted_model(family, torch.float32).eval(), []
    answers = [Generator(model, torch.float32, (), told.append).write(PROMPTS, 5, GREEDY) for _ in range(2)]
    rows = [list(prompt) for prompt in PROMPTS]
    for row in rows * 5:
        row.append(model(torch.tensor([row], device=model.device)).logits[0, -1].argmax().item())
    return answers[1], [row[-5:] for row in rows], told
