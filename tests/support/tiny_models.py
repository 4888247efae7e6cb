"""Tiny random models of each family, stored as its real checkpoints are, with a real tokenizer."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from families import FAMILIES, QWEN_VISION, SIZES, VISION, tiny_network, with_vocabulary

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tokens of SmolLM2's that no test's rows hold.
IMAGE_MARKS = {"boi_token": "<repo_name>", "eoi_token": "<file_sep>", "image_token": "<filename>"}
SOUND_MARKS = {"boa_token": "<issue_start>", "eoa_token": "<issue_closed>", "audio_token": "<issue_comment>"}
FP8_BLOCK = 32
# Families that load and export, and that the packed engine's tests do not take.
OTHERS = {
    "qwen3_vl": {
        "text_config": {
            **SIZES,
            "head_dim": 32,
            "rope_parameters": {"rope_theta": 1e4, "mrope_section": [8, 4, 4]},
        },
        "vision_config": {**QWEN_VISION, "deepstack_visual_indexes": [0]},
    },
    "mllama": {
        "text_config": {**SIZES, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": {**VISION, "num_global_layers": 1, "intermediate_layers_indices": [0]},
    },
    "lfm2": {**SIZES, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
}


def make_model(folder, tokenizer_folder, family="llama", stored=None, **changes):
    """`stored` names one of `LAYOUTS`."""
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    if family in OTHERS:
        network = _other_network(family, len(tokenizer), **changes)
    else:
        network = tiny_network(family, torch.bfloat16, vocabulary=len(tokenizer), **changes)
    # transformers would store Qwen3.5's experts one by one, and its publisher stacks them.
    network.save_pretrained(folder, save_original_format=not family.startswith("qwen3_5"))
    tokenizer.save_pretrained(folder)
    if "vision_config" in (FAMILIES | OTHERS)[family]:
        _add_processor(folder, family)
    if stored := stored or ("mxfp4" if family == "gpt_oss" else None):
        LAYOUTS[stored](Path(folder))
    return folder


def shrink_tokenizer(folder, source, size, text):
    """Keeps the commonest tokens, and all pieces of `text`, which is thus split as before."""
    spec = json.loads((source / "tokenizer.json").read_bytes())
    ids, spelt = spec["model"]["vocab"], text.replace(" ", "Ġ")
    kept = sorted(sorted(ids, key=lambda token: (token not in spelt, ids[token]))[:size], key=ids.get)
    ids = spec["model"]["vocab"] = {token: id for id, token in enumerate(kept)}
    pairs = (merge.split() for merge in spec["model"]["merges"])
    spec["model"]["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= ids.keys()]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    return folder


def _other_network(family, vocabulary, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in OTHERS[family] else AutoModelForCausalLM
    config = AutoConfig.for_model(family, **with_vocabulary(OTHERS[family] | changes, vocabulary))
    return kind.from_config(config, dtype=torch.bfloat16)


def _add_processor(folder, family):
    """A checkpoint that sees has one, and Unsloth loads it on a GPU."""
    import transformers as t

    tokenizer = t.AutoTokenizer.from_pretrained(folder, extra_special_tokens=IMAGE_MARKS | SOUND_MARKS)
    text = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "gemma3":
        processor = t.Gemma3Processor(t.Gemma3ImageProcessor(), **text)
    elif family == "gemma4":
        senses = t.Gemma4AudioFeatureExtractor(), t.Gemma4ImageProcessor()
        processor = t.Gemma4Processor(*senses, video_processor=t.Gemma4VideoProcessor(), **text)
    elif family == "mistral3":
        processor = t.PixtralProcessor(t.PixtralImageProcessor(), **text)
    elif family == "mllama":
        processor = t.MllamaProcessor(t.MllamaImageProcessor(), **text)
    else:
        processor = t.Qwen3VLProcessor(
            t.Qwen2VLImageProcessor(), video_processor=t.Qwen3VLVideoProcessor(), **text
        )
    processor.save_pretrained(folder)


@contextmanager
def rewriting(folder, quantisation=None):
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    yield weights
    save_file(weights, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    if quantisation:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def make_loud_gemma(folder, tokenizer_folder):
    """As in the real ones, a few channels of the residual grow past fp16's largest number."""
    make_model(folder, tokenizer_folder, "gemma3_text")
    with rewriting(folder) as weights:
        for name, weight in weights.items():
            if ".post_" in name:
                weight += 2000
                weight[:8] += 12000
    return folder


def _projections(weights):
    return [name for name in weights if name.endswith("_proj.weight") and "vision" not in name]


def _store_the_tied_head(folder):
    with rewriting(folder) as weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()


def _store_experts_in_mxfp4(folder):
    """Blocks of 32 four-bit numbers, each with a power of two."""
    import torch

    whole = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    with rewriting(folder, {"quant_method": "mxfp4", "modules_to_not_convert": whole}) as weights:
        for name in [
            name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = (experts, outputs, inputs // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(121, 123, blocks, dtype=torch.uint8)


def _store_in_fp8(folder, in_blocks=True):
    """With a scale for each block, as Qwen's are, or for each matrix, as Ministral 3's are."""
    import torch

    block = [FP8_BLOCK, FP8_BLOCK] if in_blocks else None
    scheme = "dynamic" if in_blocks else "static"
    config = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme}
    with rewriting(folder, config) as weights:
        for name in _projections(weights):
            weight = weights[name].float()
            tiles = weight.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
            scales = tiles.abs().amax((1, 3) if in_blocks else (0, 1, 2, 3), keepdim=True) / 448
            weights[name] = (tiles / scales).view_as(weight).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].clone() if in_blocks else scales.squeeze()
            if not in_blocks:
                weights[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)


def _store_in_nf4(folder):
    from bitsandbytes.functional import quantize_4bit
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    with rewriting(folder, config.to_dict()) as weights:
        for name in _projections(weights):
            weights[name], state = quantize_4bit(weights[name], quant_type="nf4", compress_statistics=True)
            weights |= {f"{name}.{part}": one.clone() for part, one in state.as_dict(packed=True).items()}


LAYOUTS = {
    "tied head": _store_the_tied_head,
    "mxfp4": _store_experts_in_mxfp4,
    "fp8": _store_in_fp8,
    "fp8 by matrix": lambda folder: _store_in_fp8(folder, in_blocks=False),
    "nf4": _store_in_nf4,
}
