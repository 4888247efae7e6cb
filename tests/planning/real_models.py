"""The sizes of published models, and the weights that their checkpoints hold.

Run on a folder, it leaves each one's shape there. That needs torch, which pytest's process must not import.
"""

import pickle
import sys
from pathlib import Path

TIED = {"tie_word_embeddings": True}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}


def text(hidden, inner, layers, heads, keys, head, vocabulary, **more):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    sizes = dict(zip(names.split(), (hidden, inner, layers, heads, keys, head), strict=True))
    return {**sizes, "vocab_size": vocabulary, **more}


def qwen(family, tower, sizes):
    depth, width, inner = tower
    vision = {"depth": depth, "hidden_size": width, "intermediate_size": inner}
    vision |= {"out_hidden_size": sizes["hidden_size"], "deepstack_visual_indexes": [5, 11, 17]}
    tied = sizes["hidden_size"] <= 2560 and "num_experts" not in sizes
    return {"model_type": family, "text_config": sizes, "vision_config": vision, "tie_word_embeddings": tied}


def qwen3_5(tower, *sizes, values, family="qwen3_5", **more):
    return qwen(family, tower, text(*sizes, 256, 248320, linear_num_value_heads=values, **more))


def gemma4(*sizes, period, **more):
    kinds = ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(sizes[2])]
    if "num_kv_shared_layers" in more:
        towers = {"vision_config": {}, "audio_config": {}}
    else:
        towers = {"vision_config": {**SIGLIP, "num_key_value_heads": 16, "head_dim": 72}}
        more |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
    return {
        "model_type": "gemma4",
        "text_config": text(*sizes, 256, 262144, layer_types=kinds, **more),
        **towers,
    }


def experts(count, picks, inner):
    return {"num_experts": count, "num_experts_per_tok": picks, "moe_intermediate_size": inner}


SMALL_TOWER, TOWER, LARGE_TOWER = (12, 768, 3072), (24, 1024, 4096), (27, 1152, 4304)
CONFIGS = {
    "gemma-3-4b": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34},
        "vision_config": {**SIGLIP, "image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "gemma-4-E2B": gemma4(1536, 6144, 35, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "gemma-4-E4B": gemma4(2560, 10240, 42, 8, 2, period=6, num_kv_shared_layers=18),
    "gemma-4-26B-A4B": gemma4(
        *(2816, 2112, 30, 16, 8),
        period=6,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-31B": gemma4(5376, 21504, 60, 32, 16, period=6, num_global_key_value_heads=4),
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        **text(2880, 2880, 24, 64, 8, 64, 201088, num_local_experts=32, num_experts_per_tok=4),
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "granite-4.0-350m": {
        "model_type": "granitemoehybrid",
        **text(1024, 2048, 28, 16, 4, 64, 100352, shared_intermediate_size=2048, num_local_experts=0, **TIED),
        "layer_types": 28 * ["attention"],
        "position_embedding_type": "rope",
    },
    "LFM2.5-1.2B": {
        "model_type": "lfm2",
        **text(2048, 12288, 16, 32, 8, 64, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    },
    "Llama-3.2-11B-Vision": {"model_type": "mllama", "vision_config": {"image_size": 560}},
    "Ministral-3-3B": {
        "model_type": "mistral3",
        "text_config": text(3072, 9216, 26, 32, 8, 128, 131072, model_type="ministral3", **TIED),
    },
    "Mixtral-8x7B": {"model_type": "mixtral"},
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        **text(2048, 6144, 48, 32, 4, 128, 151936, **experts(128, 8, 768)),
    },
    "Qwen3-VL-2B": qwen("qwen3_vl", TOWER, text(2048, 6144, 28, 16, 8, 128, 151936)),
    "Qwen3-VL-4B": qwen("qwen3_vl", TOWER, text(2560, 9728, 36, 32, 8, 128, 151936)),
    "Qwen3.5-0.8B": qwen3_5(SMALL_TOWER, 1024, 3584, 24, 8, 2, values=16),
    "Qwen3.5-2B": qwen3_5(TOWER, 2048, 6144, 24, 8, 2, values=16),
    "Qwen3.5-4B": qwen3_5(TOWER, 2560, 9216, 32, 16, 4, values=32),
    "Qwen3.5-9B": qwen3_5(LARGE_TOWER, 4096, 12288, 32, 16, 4, values=32),
    "Qwen3.5-35B-A3B": qwen3_5(
        LARGE_TOWER, 2048, 512, 40, 16, 2, values=32, family="qwen3_5_moe", **experts(256, 8, 512)
    ),
    "Qwen3.6-27B": qwen3_5(LARGE_TOWER, 5120, 17408, 64, 24, 4, values=48),
    "SmolVLM-256M": {
        "model_type": "idefics3",
        "scale_factor": 4,
        "text_config": text(576, 1536, 30, 9, 3, 64, 49280, model_type="llama", pad_token_id=2),
        "vision_config": {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "image_size": 512,
            "patch_size": 16,
        },
    },
    "Granite-3.3-8B": {"model_type": "granite", **text(4096, 12800, 40, 32, 8, 128, 49159, **TIED)},
    # Fused families, whose weights are counted from the config.
    "Qwen3-4B": {"model_type": "qwen3", **text(2560, 9728, 36, 32, 8, 128, 151936, **TIED)},
    "Phi-3-mini": {"model_type": "phi3"},
    "Gemma-3-1B": {"model_type": "gemma3_text", **text(1152, 6912, 26, 4, 1, 256, 262144)},
}
# As the benchmarks cut them.
CONFIGS |= {
    f"six layers of {name}": {**CONFIGS[name], "num_hidden_layers": 6}
    for name in ("gpt-oss-20b", "Qwen3-30B-A3B")
}
# All the weights, those in experts, and those in towers.
WEIGHTS = {
    "gemma-3-4b": (4_300_079_472, 0, 419_816_304),
    "gemma-4-E2B": (5_104_297_504, 0, 475_728_160),
    "gemma-4-E4B": (7_941_100_832, 0, 478_087_456),
    "gemma-4-26B-A4B": (25_805_933_872, 22_837_985_280, 572_792_112),
    "gemma-4-31B": (31_273_086_512, 0, 575_741_232),
    "gpt-oss-20b": (20_914_757_184, 19_116_933_120, 0),
    "granite-4.0-350m": (352_379_904, 0, 0),
    "LFM2.5-1.2B": (1_170_340_608, 0, 0),
    "Llama-3.2-11B-Vision": (10_670_220_835, 0, 895_028_755),
    "Ministral-3-3B": (3_849_090_048, 0, 420_083_712),
    "Mixtral-8x7B": (46_702_792_704, 45_097_156_608, 0),
    "Qwen3-30B-A3B": (30_532_122_624, 28_991_029_248, 0),
    "Qwen3-VL-2B": (2_127_532_032, 0, 406_957_056),
    "Qwen3-VL-4B": (4_437_815_808, 0, 415_347_712),
    "Qwen3.5-0.8B": (852_985_920, 0, 100_592_896),
    "Qwen3.5-4B": (4_539_265_536, 0, 333_514_240),
    "Qwen3.5-9B": (9_409_813_744, 0, 456_010_480),
    "Qwen3.5-35B-A3B": (35_107_181_936, 32_212_254_720, 446_571_248),
    "Qwen3.6-27B": (27_356_728_560, 0, 460_730_096),
    "SmolVLM-256M": (256_484_928, 0, 93_510_912),
}


def write_shapes(out):
    from transformers import AutoConfig

    from tuneloft.protocol.results import Snapshot
    from tuneloft.worker.model.outline import find_class
    from tuneloft.worker.sizing.shapes import read_shape
    from tuneloft.worker.sizing.survey import take_census

    shapes = {}
    for name, config in CONFIGS.items():
        AutoConfig.for_model(**config).save_pretrained(out / name)
        shape = read_shape(Snapshot(name=name, commit=None, path=out / name, weight_bytes=0), False)
        shapes[name] = shape.with_census(take_census(find_class(out / name, False, None)[1])).as_stored(
            config, 0
        )
    (out / "shapes.pickle").write_bytes(pickle.dumps(shapes))


if __name__ == "__main__":
    write_shapes(Path(sys.argv[1]))
