"""The tokens that a model's processor gives an image, worked out from its size alone and without torch.

The largest size goes into the processor's own settings, which are saved beside the tokenizer. So training,
the playground and plain transformers all scale an image alike.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...errors import InputError
from ...models.catalog import SMALLEST_THAT_SEES
from ...models.formats import read_json
from ..examples.messages import BadRow
from .marks import ImageRef, ImageSpan

# Where a saved tokenizer's config holds its `Sight`.
SIGHT = "tuneloft_images"
_THOSE_THAT_SEE = (
    f"Choose one that can, such as {SMALLEST_THAT_SEES.id} without a GPU, or Qwen/Qwen3.5-4B with one."
)
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
Settings = dict[str, Any]


@dataclass(frozen=True)
class Sight(ABC):
    soft_token: str
    # What the chat template prints for an image.
    placeholder: str
    # The tokens that open and close one.
    frame: Sequence[str]
    sizes: dict[str, int]

    # Names it in a saved tokenizer.
    family: ClassVar[str]

    @classmethod
    @abstractmethod
    def fitted(cls, tokenizer: Any, config: Settings, processor: Settings, side: int) -> "Sight":
        """Also writes `side` into the settings of `processor["image_processor"]`."""

    @abstractmethod
    def expansion(self, image: ImageRef) -> str:
        """What the processor puts in place of the placeholder."""

    def count(self, image: ImageRef) -> int:
        return self.expansion(image).count(self.soft_token)

    def expanded(self, rendered: str, images: Sequence[ImageRef]) -> str:
        first, *rest = rendered.split(self.placeholder)
        if len(rest) != len(images):
            raise BadRow("The chat template leaves an image out, or prints one too many.")
        return first + "".join(self.expansion(image) + text for image, text in zip(images, rest, strict=True))

    def spans(self, tokenizer: Any, ids: Sequence[int], images: Sequence[ImageRef]) -> list[ImageSpan]:
        """Of those that `ids` hold whole."""
        places = np.flatnonzero(np.asarray(ids) == tokenizer.convert_tokens_to_ids(self.soft_token))
        spans = []
        for image in images:
            own, places = np.split(places, [count := self.count(image)])
            if len(own) == count:
                spans.append(
                    ImageSpan(**asdict(image), start=int(own[0]), end=int(own[-1]) + 1, tokens=count)
                )
        return spans


class TiledSight(Sight):
    """SmolVLM scales an image to a whole number of tiles, and adds a view of all of it."""

    family = "tiled"

    @classmethod
    def fitted(cls, tokenizer: Any, config: Settings, processor: Settings, side: int) -> Sight:
        settings = processor["image_processor"]
        tile = settings.get("max_image_size", {}).get("longest_edge", 364)
        # It was trained on four tiles a side at most.
        across = min(math.ceil(side / tile), 4)
        settings |= {"size": {"longest_edge": across * tile}, "do_image_splitting": across > 1}
        sizes = {"tile": tile, "across": across, "tokens": processor.get("image_seq_len", 169)}
        frame = ("<fake_token_around_image>", "<global-img>", "<row_1_col_1>")
        return cls("<image>", "<image>", frame, sizes)

    def expansion(self, image: ImageRef) -> str:
        (edge, whole, _), tile = self.frame, self.soft_token * self.sizes["tokens"]
        overview = f"{edge}{whole}{tile}{edge}"
        if (across := self.sizes["across"]) == 1:
            return overview
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        side = self.sizes["tile"]
        height, width = get_resize_output_image_size(_blank(image)[..., 0], across * side)
        ratio, longest = width / height, across * side
        height, width = (int(longest / ratio), longest) if ratio >= 1 else (longest, int(longest * ratio))
        rows, columns = (range(1, math.ceil(length / side) + 1) for length in (height, width))
        lines = ("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows)
        return "\n".join(lines) + "\n\n" + overview


class QwenSight(Sight):
    """The limit is on the area, so a wide image may be wider than the largest size."""

    family = "qwen"

    @classmethod
    def fitted(cls, tokenizer: Any, config: Settings, processor: Settings, side: int) -> Sight:
        settings = processor["image_processor"]
        least = settings.pop("min_pixels", None) or (settings.get("size") or {}).get("shortest_edge", 56 * 56)
        settings.pop("max_pixels", None)
        step = settings.get("patch_size", 14) * settings.get("merge_size", 2)
        sizes = {"step": step, "least": min(least, side**2), "most": side**2}
        settings["size"] = {"shortest_edge": sizes["least"], "longest_edge": sizes["most"]}
        return cls("<|image_pad|>", "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>"), sizes)

    def expansion(self, image: ImageRef) -> str:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        step, least, most = (self.sizes[name] for name in ("step", "least", "most"))
        height, width = smart_resize(image.height, image.width, step, least, most)
        return self.soft_token * int(height * width // step**2)


class Gemma3Sight(Sight):
    """Every image is scaled to one size."""

    family = "gemma3"

    @classmethod
    def fitted(cls, tokenizer: Any, config: Settings, processor: Settings, side: int) -> Sight:
        sizes = {"tokens": processor.get("image_seq_length", 256)}
        return cls(
            tokenizer.image_token, tokenizer.boi_token, (tokenizer.boi_token, tokenizer.eoi_token), sizes
        )

    def expansion(self, image: ImageRef) -> str:
        return f"\n\n{self.frame[0]}{self.soft_token * self.sizes['tokens']}{self.frame[1]}\n\n"


class Gemma4Sight(Sight):
    """Every image is scaled to fill one of a few budgets of tokens."""

    family = "gemma4"
    budgets = (70, 140, 280, 560, 1120)

    @classmethod
    def fitted(cls, tokenizer: Any, config: Settings, processor: Settings, side: int) -> Sight:
        settings = processor["image_processor"]
        patch, pool = settings.get("patch_size", 16), settings.get("pooling_kernel_size", 3)
        enough = (budget for budget in cls.budgets if budget * (patch * pool) ** 2 >= side**2)
        settings["max_soft_tokens"] = budget = next(enough, cls.budgets[-1])
        soft, sizes = tokenizer.image_token, {"patch": patch, "pool": pool, "budget": budget}
        return cls(soft, soft, (tokenizer.boi_token, tokenizer.eoi_token), sizes)

    def expansion(self, image: ImageRef) -> str:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool, budget = (self.sizes[name] for name in ("patch", "pool", "budget"))
        height, width = get_aspect_ratio_preserving_size(
            image.height, image.width, patch, budget * pool**2, pool
        )
        return f"{self.frame[0]}{self.soft_token * int(height * width // (patch * pool) ** 2)}{self.frame[1]}"


class PixtralSight(Sight):
    """Ministral ends each row of patches with a token."""

    family = "pixtral"

    @classmethod
    def fitted(cls, tokenizer: Any, config: Settings, processor: Settings, side: int) -> Sight:
        # The tower has no positions beyond its own size.
        side = min(side, config["vision_config"].get("image_size", side))
        processor["image_processor"]["size"] = {"longest_edge": side}
        step = processor.get("patch_size", 16) * processor.get("spatial_merge_size", 1)
        return cls("[IMG]", "[IMG]", ("[IMG_BREAK]", "[IMG_END]"), {"step": step, "side": side})

    def expansion(self, image: ImageRef) -> str:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        step, side = self.sizes["step"], self.sizes["side"]
        height, width = get_resize_output_image_size(_blank(image), side, step, "channels_last")
        if not height * width:
            raise BadRow("An image is too narrow to scale down. Crop it, or raise `max_image_size`.")
        return self.frame[0].join([self.soft_token * (width // step)] * (height // step)) + self.frame[1]


# By `model_type`.
_SIGHTS: dict[str, type[Sight]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), TiledSight),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenSight),
    "gemma3": Gemma3Sight,
    "gemma4": Gemma4Sight,
    "mistral3": PixtralSight,
}


def can_see(model: Path) -> bool:
    return why_blind(model, "") is None


def why_blind(model: Path, name: str) -> str | None:
    """For the user whose data has images. `model` is a folder with its small files."""
    config = read_json(model / "config.json")
    if not config.get("vision_config"):
        return f"The data has images, and {name} cannot see. {_THOSE_THAT_SEE}"
    if config.get("model_type") not in _SIGHTS:
        return f"The data has images, and the family of {name} cannot learn them here. {_THOSE_THAT_SEE}"
    if not _processor_of(model)["image_processor"]:
        return f"The data has images, and {name} has no {_IMAGE_PROCESSOR} to read them with. Add that file."
    return None


def give_sight(tokenizer: Any, model: Path, max_image_size: int, save_in: Path | None = None) -> Sight:
    """From now on, a `ChatTemplate` of this tokenizer shows images. `save_in` gets the processor to match."""
    if problem := why_blind(model, "this model"):
        raise InputError(problem)
    config, processor = read_json(model / "config.json"), _processor_of(model)
    try:
        sight = _SIGHTS[config["model_type"]].fitted(tokenizer, config, processor, max_image_size)
    except AttributeError:
        sight = None
    if sight is None or sight.soft_token not in tokenizer.get_added_vocab():
        raise InputError(
            "The model's tokenizer lacks its tokens for images. Use the one it was released with."
        )
    tokenizer.init_kwargs[SIGHT] = {"family": sight.family, **asdict(sight)}
    if save_in:
        _save_processor(model, processor, save_in)
    return sight


def sight_of(tokenizer: Any) -> Sight | None:
    if not (saved := dict(tokenizer.init_kwargs.get(SIGHT) or {})):
        return None
    kinds = {kind.family: kind for kind in _SIGHTS.values()}
    return kinds[saved.pop("family")](**saved)


def _processor_of(model: Path) -> Settings:
    """Older checkpoints keep the image processor in a file of its own."""
    return {"image_processor": read_json(model / _IMAGE_PROCESSOR)} | read_json(model / _PROCESSOR)


def _save_processor(model: Path, processor: Settings, folder: Path) -> None:
    """In both places, since libraries differ on which they read."""
    files = {_IMAGE_PROCESSOR: processor["image_processor"]}
    if own := read_json(model / _PROCESSOR):
        files[_PROCESSOR] = processor if "image_processor" in own else own
    if video := read_json(model / f"video_{_IMAGE_PROCESSOR}"):
        files[f"video_{_IMAGE_PROCESSOR}"] = video
    folder.mkdir(parents=True, exist_ok=True)
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _blank(image: ImageRef) -> Any:
    """An array of its shape that takes no memory."""
    return np.broadcast_to(np.uint8(0), (image.height, image.width, 3))
