"""A model's outputs on a few rows, recorded in training so that an export can be compared with them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from ...protocol.manifest import Probe
from ..engine.interface import TokenRow
from .adapters import expert_stacks
from .precision import inference

ROWS = 4
# Answers come last, so the last positions are where training shows.
POSITIONS = 32
LONGEST_ROW = 1024
CANDIDATES = 8


def make_probes(model: Any, dtype: torch.dtype, rows: Sequence[TokenRow]) -> list[Probe]:
    """On the base model."""
    probes = []
    for row in rows:
        ids = [int(token) for token in row.ids[:LONGEST_ROW]]
        probes.append(probe_from(ids, log_probabilities(model, dtype, ids)))
    return probes


def probe_from(ids: list[int], scores: torch.Tensor) -> Probe:
    """The candidates are the base's favourite tokens and the token that really comes next."""
    actual = torch.tensor(ids[-len(scores) :])[:, None]
    candidates = torch.cat([scores.topk(CANDIDATES - 1).indices, actual], dim=1)
    base = scores.gather(1, candidates).tolist()
    return Probe(ids=ids, candidates=candidates.tolist(), base=base, trained=base)


def measure(model: Any, dtype: torch.dtype, probe: Probe) -> list[list[float]]:
    return log_probabilities(model, dtype, probe.ids).gather(1, torch.tensor(probe.candidates)).tolist()


def routing_gap(model: Any, dtype: torch.dtype, probes: Sequence[Probe]) -> float:
    """The mean change in the base's probes when each layer's input is rounded another way."""
    if not probes or not expert_stacks(model):
        return 0.0
    chance = torch.Generator(model.device).manual_seed(0)

    def round_otherwise(_: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        hidden = inputs[0]
        nudge = torch.rand(hidden.shape, generator=chance, device=hidden.device) - 0.5
        return ((hidden * (1 + 2 * torch.finfo(dtype).eps * nudge)).to(hidden.dtype), *inputs[1:])

    with ExitStack() as hooks:
        for layer in model.get_decoder().modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(round_otherwise))
        gaps = [torch.tensor(measure(model, dtype, one)) - torch.tensor(one.base) for one in probes]
    return torch.cat(gaps).abs().mean().item()


def log_probabilities(model: Any, dtype: torch.dtype, ids: list[int], **images: Any) -> torch.Tensor:
    with inference(model, dtype):
        inputs = torch.tensor([ids[:-1]], device=model.device)
        logits: torch.Tensor = model(
            input_ids=inputs, use_cache=False, logits_to_keep=POSITIONS, **images
        ).logits
    # The floor keeps tokens that both models rule out from dominating a comparison.
    return logits[0, -POSITIONS:].float().log_softmax(-1).nan_to_num(-30).clamp(min=-30).cpu()
