"""What a model's config says of its vision tower. The planner and the worker both ask here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

# The layers in which an image's tokens all see each other, and not only those before them.
TwoWayLayers = Literal["all", "sliding"] | None


def two_way_layers(config: Mapping[str, Any]) -> TwoWayLayers:
    """`config` is the whole of config.json, here and below."""
    if config["model_type"] == "gemma3":
        return "all"
    return "sliding" if config["text_config"].get("use_bidirectional_attention") == "vision" else None


def feature_depth(config: Mapping[str, Any]) -> int:
    """Vectors for each image token: its embedding, and what Qwen3-VL adds after its first layers."""
    if not config["model_type"].startswith("qwen3_vl"):
        return 1
    return 1 + len(config["vision_config"].get("deepstack_visual_indexes", (8, 16, 24)))


@dataclass(frozen=True)
class Tower:
    layers: int
    hidden: int
    intermediate: int
    gated: bool
    # The patches that become one token of the language model.
    patches_per_token: int
    # Patches that attend to each other, where an image is cut into tiles of one size.
    tile_patches: int | None
    depth: int
    two_way_layers: TwoWayLayers

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Tower":
        family, vision = config["model_type"], config["vision_config"]
        hidden, tile = vision.get("hidden_size", 1152), None
        if family in ("idefics3", "smolvlm", "gemma3"):
            tile = (vision.get("image_size", 224) // vision.get("patch_size", 16)) ** 2
        if family == "gemma3" and tile:
            patches = tile // config.get("mm_tokens_per_image", 256)
        elif family == "gemma4":
            patches = vision.get("pooling_kernel_size", 3) ** 2
        else:
            patches = (config.get("scale_factor") or (config | vision).get("spatial_merge_size", 2)) ** 2
        return cls(
            layers=vision.get("depth") or vision.get("num_hidden_layers", 12),
            hidden=hidden,
            intermediate=vision.get("intermediate_size", 4 * hidden),
            gated=family in ("gemma4", "mistral3"),
            patches_per_token=patches,
            tile_patches=tile,
            depth=feature_depth(config),
            two_way_layers=two_way_layers(config),
        )

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + (2 + self.gated) * self.intermediate)

    def adapter_weights(self, rank: int) -> int:
        return rank * self.layers * (8 * self.hidden + (2 + self.gated) * (self.hidden + self.intermediate))
