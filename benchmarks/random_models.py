"""Writes a shape with random weights, in its checkpoint's layout: `random_models.py NAME TOKENIZER FOLDER`.

One module at a time is filled on the GPU, so a model need not fit there, and several can be written at once.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from shapes import CHECKPOINTS, TINY, config_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

Weights = Iterator[tuple[str, torch.Tensor]]
SHARD_BYTES = 4 * 10**9
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
TEMPLATE_WITH_IMAGES = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% if turn.content is string %}{{ turn.content }}"
    "{% else %}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def skeleton(name: str) -> Any:
    """The model on the meta device."""
    config = AutoConfig.for_model(**config_of(name))
    loader = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device("meta"):
        return loader.from_config(config, dtype=torch.bfloat16)


def stored_bytes(name: str) -> int:
    model = skeleton(name)
    return sum(weight.nbytes for _, weight in _as_stored(model, model.named_parameters()))


def multiplied_weights(name: str) -> tuple[float, int]:
    """The weights that one token is multiplied by: in the layers, and in the head."""
    model = skeleton(name)
    text = model.config.get_text_config()
    picks = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    layers = sum(
        weight.numel() * (picks / len(weight) if part.endswith(EXPERTS) else 1)
        for part, weight in model.get_decoder().named_parameters()
        if weight.ndim > 1 and "embed_tokens" not in part and not part.endswith("bias")
    )
    return layers, model.get_output_embeddings().weight.numel()


def write_model(name: str, tokenizer: str, folder: Path) -> None:
    torch.manual_seed(0)
    model = skeleton(name)
    weights = _initialised(model, model, "")
    if name.removesuffix(TINY) in CHECKPOINTS:
        weights = _conditioned(model, weights)
    folder.mkdir(parents=True, exist_ok=True)
    _write_shards(_as_stored(model, weights), folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    _write_processor(model.config.model_type, tokenizer, folder)


def _initialised(module: torch.nn.Module, owner: Any, prefix: str) -> Weights:
    """As transformers would set them."""
    if isinstance(module, transformers.PreTrainedModel):
        owner = module
    module.to_empty(device="cuda" if torch.cuda.is_available() else "cpu", recurse=False)
    with torch.no_grad():
        for weight in module.parameters(recurse=False):
            weight.fill_(torch.nan)
        owner._init_weights(module)
    for name, weight in module.state_dict().items():
        if "." not in name:
            assert not weight.flatten()[0].isnan(), f"transformers does not set {prefix}{name}"
            yield prefix + name, weight
    module.to_empty(device="meta", recurse=False)
    for name, child in module.named_children():
        yield from _initialised(child, owner, f"{prefix}{name}.")


def _conditioned(model: Any, weights: Weights) -> Weights:
    """Scales as in a trained model. Left as they start, rounding grows from layer to layer."""
    text = model.config.get_text_config()
    gemma, branch = text.model_type == "gemma4_text", (2 * text.num_hidden_layers) ** -0.5
    # What each layer adds to the residual passes through these last.
    last = r"post_\w+norm\.weight" if gemma else r"(o|out|down)_proj(\.weight)?"
    for name, weight in weights:
        if re.search(rf"\.{last}$", name):
            weight *= branch
        elif gemma and name.endswith("k_norm.weight"):
            # Gemma 4 does not scale its attention: the keys' norm has learnt to.
            weight *= len(weight) ** -0.5
        elif gemma and name.endswith("language_model.norm.weight"):
            # Otherwise the tied head would predict each token itself, far into the soft cap.
            weight[::2] *= -1
        elif name.endswith("embed_tokens.weight") and not text.tie_word_embeddings:
            # Tokens then differ enough for the routers to spread them over the experts.
            weight /= text.initializer_range
        yield name, weight


def _as_stored(model: Any, weights: Weights) -> Weights:
    config = model.config
    for name, weight in weights:
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name.endswith(EXPERTS) and hasattr(config, "quantization_config"):
            yield from _random_mxfp4(name, weight)
        elif name.endswith(EXPERTS) and config.model_type == "qwen3_moe":
            yield from _one_by_one(name, weight)
        else:
            yield name, weight
        if config.model_type == "qwen3_5":
            yield from _for_drafting(name, weight, config.text_config.num_hidden_layers - 1)


def _random_mxfp4(name: str, like: torch.Tensor) -> Weights:
    """Blocks of 32 four-bit numbers, each block with a power of two. Their spread is about 0.02, or 0.005."""
    experts, inputs, outputs = like.shape
    blocks, where = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "device": like.device}
    least = 117 if name.endswith("down_proj") else 119
    yield f"{name}_blocks", torch.randint(256, (*blocks, 16), **where)
    yield f"{name}_scales", torch.randint(least, least + 2, blocks, **where)


def _one_by_one(name: str, stacked: torch.Tensor) -> Weights:
    experts, _, matrix = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
    for number, expert in enumerate(stacked):
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{experts}.{number}.{part}.weight", weight


def _for_drafting(name: str, weight: torch.Tensor, last_layer: int) -> Weights:
    """Qwen3.5 stores one more layer, for speculative decoding, which transformers does not load."""
    layer = f"model.language_model.layers.{last_layer}."
    if name.startswith(layer):
        yield name.replace(layer, "mtp.layers.0."), weight
    elif name == "model.language_model.norm.weight":
        yield "mtp.fc.weight", weight.new_zeros(len(weight), 2 * len(weight))
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            yield f"mtp.{norm}.weight", weight


def _write_shards(weights: Weights, folder: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    total = written = 0

    def flush() -> None:
        file = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, weight in weights:
        if total - written > SHARD_BYTES:
            flush()
            written = total
        shard[name] = weight.to("cpu", copy=True)
        total += weight.nbytes
    flush()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_processor(family: str, source: str, folder: Path) -> None:
    """A multimodal checkpoint comes with one, and Unsloth loads it. The others have a tokenizer alone."""
    # Tokens of SmolLM2's that no dataset here holds.
    images = {"boi_token": "<repo_name>", "eoi_token": "<file_sep>", "image_token": "<filename>"}
    audio = {"boa_token": "<issue_start>", "eoa_token": "<issue_closed>", "audio_token": "<issue_comment>"}
    marks: dict[str, Any] = {
        "qwen3_vl": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
        "gemma3": images,
        "gemma4": images | audio,
        "qwen3_5": {
            "vision_start_token": "<repo_name>",
            "vision_end_token": "<file_sep>",
            "image_token": "<filename>",
            "video_token": "<gh_stars>",
        },
    }
    # Unsloth wants a pad token other than the stop token.
    tokenizer = AutoTokenizer.from_pretrained(
        source, pad_token="<|endoftext|>", extra_special_tokens=marks.get(family, {})
    )
    if family == "qwen3_vl":
        tokenizer.chat_template = TEMPLATE_WITH_IMAGES
    text = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "gemma3":
        tokenizer = transformers.Gemma3Processor(transformers.Gemma3ImageProcessor(), **text)
    elif family == "gemma4":
        tokenizer = transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(),
            video_processor=transformers.Gemma4VideoProcessor(),
            **text,
        )
    elif family in ("qwen3_5", "qwen3_vl"):
        tokenizer = transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(patch_size=16),
            video_processor=transformers.Qwen3VLVideoProcessor(),
            **text,
        )
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
