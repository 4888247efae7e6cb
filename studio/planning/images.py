"""What a run's images add to its memory, time and disk. Their tokens are in the rows' lengths already."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..hardware.device import Device
from ..models.towers import Tower
from ..recipe import Method, Recipe
from ..units import GIB, duration, size
from .cards import speed_of
from .plan import Note

# A frozen tower takes at most this many patches at a time, or one image.
TOWER_PATCHES = {"cuda": 16_384, "cpu": 0}
# Of a GPU's speed at large products, what a tower's uncompiled layers reach.
_TOWER_EFFICIENCY = 0.4
# To decode and scale a photo, with several threads at work.
_READING_SECONDS = 0.004
_DISK_BYTES_PER_SECOND = 2e9


@dataclass(frozen=True)
class ImageWork:
    tower: Tower
    # Of the distinct images, in training and held out.
    count: int
    tokens: int
    most_tokens: int
    # Of the training rows' tokens, the share that are images'.
    share: float

    @property
    def mean_tokens(self) -> float:
        return self.tokens / self.count


@dataclass(frozen=True)
class ImageCosts:
    images: ImageWork
    recipe: Recipe
    device: Device
    method: Method
    # The language model's width, and the bytes in one number.
    hidden: int
    width: int

    @property
    def _token_bytes(self) -> int:
        return self.images.tower.depth * self.hidden * self.width

    @property
    def disk_bytes(self) -> int:
        if self.recipe.train_vision:
            return 0
        return min(self.images.tokens * self._token_bytes, int(self.recipe.image_cache_gb * GIB))

    @property
    def kept_share(self) -> float:
        return self.disk_bytes / (self.images.tokens * self._token_bytes)

    def memory(self, token_budget: int, recomputes: bool, activations: float) -> int:
        """Beside the language model's `activations`."""
        tower = self.images.tower
        each_patch = self.width * (8 * tower.hidden + (2 + tower.gated) * tower.intermediate)
        if self.recipe.train_vision:
            tokens = max(self.images.share * token_budget, self.images.most_tokens)
            # An adapter keeps its input once more, in 32 bits.
            whole = each_patch * (1 if self.method == "full" else 2)
            kept = whole + tower.layers * self.width * tower.hidden if recomputes else tower.layers * whole
            return int(tokens * tower.patches_per_token * kept)
        at_once = TOWER_PATCHES["cpu" if self.device.kind == "cpu" else "cuda"]
        reading = each_patch * max(at_once, self.images.most_tokens * tower.patches_per_token)
        # A batch's features, and the buffer for those that go to later layers.
        features = (2 * tower.depth - 1) * self.hidden * self.width * token_budget
        # Features that are all kept are made before the engine takes its memory.
        return int(max(features, reading - activations) if self.kept_share == 1 else features + reading)

    def start_seconds(self, epochs: float) -> float:
        """For the features that are kept. A run of less than an epoch does not meet every image."""
        tokens = self.images.tokens * min(self.kept_share, epochs)
        return tokens * self._token_seconds / self.recipe.world_size

    def step_seconds(self, tokens: float, recomputes: bool) -> float:
        """For a step whose rows have so many tokens."""
        if self.recipe.train_vision:
            each = self._token_seconds * ((3 if self.method == "full" else 2) + recomputes)
        else:
            each = (1 - self.kept_share) * self._token_seconds + self._token_bytes / _DISK_BYTES_PER_SECOND
        return tokens * self.images.share * each

    @property
    def _token_seconds(self) -> float:
        """The tower's forward pass."""
        tower, mean = self.images.tower, self.images.mean_tokens
        attended = tower.tile_patches or mean * tower.patches_per_token
        operations = 2 * tower.layer_weights + 4 * tower.layers * tower.hidden * attended
        flops = speed_of(self.device).flops
        if self.device.kind != "cpu":
            flops *= _TOWER_EFFICIENCY / (8 if self.width == 4 else 1)
        return max(tower.patches_per_token * operations / flops, _READING_SECONDS / mean)

    def notes(self, epochs: float) -> Iterator[Note]:
        images, recipe = self.images, self.recipe
        yield Note(
            text=f"With max_image_size at {recipe.max_image_size:,}, an image takes "
            f"{images.mean_tokens:,.0f} tokens on average, and images are {images.share:.0%} of all tokens."
        )
        if recipe.train_vision:
            yield Note(text="The vision tower is trained too, so it reads each image again at every use.")
        elif self.kept_share == 1:
            yield Note(
                text=f"The vision tower is frozen, and reads each image once, in about "
                f"{duration(self.start_seconds(epochs))}. Their features take up to {size(self.disk_bytes)} "
                "of disk while the run lasts."
            )
        else:
            needed = images.tokens * self._token_bytes
            yield Note(
                text=f"The images' features would take {size(needed)} of disk, and image_cache_gb has room "
                f"for {self.kept_share:.0%} of them. The vision tower reads the other images again at every "
                "use, which is slower and gives the same result.",
                level="warning",
                fix={"image_cache_gb": needed // GIB + 1},
            )
