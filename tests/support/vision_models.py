"""A tiny random model of each family that sees, with its own processor and its own marks for images."""

import base64
import io
from copy import deepcopy

from families import (
    DELTA_RULE,
    FAMILIES,
    GEMMA_4,
    GEMMA_4_VISION,
    QWEN_VISION,
    SIZES,
    VISION,
    vary_constants,
    with_vocabulary,
)

ROOM_FOR_MARKS = 64
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ 'MARK' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
GEMMA_3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
GEMMA_4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA_4_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
# What the template writes for an image, and the tokens to add.
MARKS = {
    "idefics3": ("<image>", ["<image>", "<fake_token_around_image>", "<global-img>", *GRID_TOKENS]),
    "qwen3_vl": ("".join(QWEN_TOKENS[:3]), QWEN_TOKENS),
    "qwen3_vl_moe": ("".join(QWEN_TOKENS[:3]), QWEN_TOKENS),
    "qwen3_5": ("".join(QWEN_TOKENS[:3]), QWEN_TOKENS),
    "gemma3": ("<start_of_image>", GEMMA_3_TOKENS),
    "gemma4": ("<|image|>", GEMMA_4_TOKENS),
    "mistral3": ("[IMG]", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]),
}
SEEING_FAMILIES = list(MARKS)
QWEN_3_TEXT = {
    **SIZES,
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": {"rope_theta": 1e2, "mrope_section": [6, 5, 5]},
}
CONFIGS = {
    "idefics3": {
        "text_config": {**SIZES, "model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        "vision_config": {**VISION, "image_size": 64, "patch_size": 8},
        "scale_factor": 2,
        "pad_token_id": 2,
    },
    "qwen3_vl": {
        "text_config": QWEN_3_TEXT,
        "vision_config": {**QWEN_VISION, "depth": 2, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_vl_moe": {
        "text_config": {
            **QWEN_3_TEXT,
            "num_experts": 4,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 32,
        },
        "vision_config": {**QWEN_VISION, "depth": 2, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": {"text_config": DELTA_RULE, "vision_config": QWEN_VISION},
    "gemma3": {
        **FAMILIES["gemma3"],
        "vision_config": {**VISION, "image_size": 56},
        "mm_tokens_per_image": 16,
    },
    "gemma4": {
        "text_config": GEMMA_4,
        "vision_config": {**GEMMA_4_VISION, "patch_size": 4, "position_embedding_size": 640},
        "audio_config": None,
    },
    "mistral3": {
        **FAMILIES["mistral3"],
        "vision_config": {**VISION, "model_type": "pixtral", "image_size": 280, "head_dim": 32},
    },
}


def write_vision_model(family, folder, tokenizer_folder, **text_changes):
    processor = tiny_processor(family, tokenizer_folder)
    network = seeing_network(family, processor.tokenizer, **text_changes)
    network.save_pretrained(folder, save_original_format=family != "qwen3_5")
    processor.save_pretrained(folder)
    return folder


def seeing_network(family, tokenizer, dtype="bfloat16", **text_changes):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = with_vocabulary(CONFIGS[family], tokenizer.vocab_size + ROOM_FOR_MARKS)
    settings["text_config"] |= text_changes
    settings["vision_config"]["initializer_range"] = 0.1
    settings |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in _named_tokens(family).items()}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings), dtype=dtype)
    vary_constants(model, family)
    for name, weight in model.named_parameters():
        # Gemma 3's projector starts at zero, which would make all images alike.
        if name.endswith("mm_input_projection_weight"):
            weight.data.normal_(std=0.1)
    return model


def _named_tokens(family):
    if family.startswith("qwen"):
        keys = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
        return dict(zip(keys, QWEN_TOKENS, strict=True))
    if family == "gemma3":
        return {f"{name}_index": token for name, token in GEMMA_3_TOKENS.items()}
    if family == "gemma4":
        return {f"{name}_id": token for name, token in GEMMA_4_TOKENS.items()} | {
            "video_token_id": "<|video|>"
        }
    return {"image_token_index" if family == "mistral3" else "image_token_id": MARKS[family][0]}


def tiny_processor(family, tokenizer_folder):
    import transformers as t

    mark, tokens = MARKS[family]
    tokenizer = t.AutoTokenizer.from_pretrained(tokenizer_folder, extra_special_tokens=deepcopy(tokens))
    tokenizer.chat_template = TEMPLATE.replace("MARK", mark)
    text = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
        return t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), image_seq_len=16, **text)
    if family == "gemma3":
        images = t.Gemma3ImageProcessor(size={"height": 56, "width": 56})
        return t.Gemma3Processor(images, image_seq_length=16, **text)
    if family == "gemma4":
        senses = t.Gemma4AudioFeatureExtractor(), t.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
        return t.Gemma4Processor(
            *senses, video_processor=t.Gemma4VideoProcessor(), image_seq_length=70, **text
        )
    if family == "mistral3":
        images = t.PixtralImageProcessor(size={"longest_edge": 280}, patch_size=14)
        return t.PixtralProcessor(images, patch_size=14, spatial_merge_size=2, **text)
    pixels = {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}
    images = t.Qwen2VLImageProcessor(size=pixels, patch_size=16)
    return t.Qwen3VLProcessor(images, video_processor=t.Qwen3VLVideoProcessor(), **text)


def noise(seed, width, height):
    """Coloured blocks."""
    import numpy as np
    from PIL import Image

    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def swatch(number):
    """Red or blue by turns, and no two alike."""
    from PIL import Image

    colour = (250 - number, 20, 10) if number % 2 else (10, 20, 250 - number)
    return Image.new("RGB", (64 + 32 * (number % 3), 64), colour)


def swatch_rows(count=40):
    """Only the image tells the answers apart. One row has two images, and one has none."""
    asked = [([data_url(swatch(n))], "Which colour?", "red" if n % 2 else "blue") for n in range(count)]
    asked += [
        ([data_url(swatch(n)) for n in (100, 101)], "How many?", "two"),
        ([], "Who is there?", "nobody"),
    ]
    return [{"images": images, "prompt": prompt, "completion": answer} for images, prompt, answer in asked]
