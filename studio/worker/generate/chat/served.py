"""What is known of a result, a checkpoint or an untrained model before its weights are loaded."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import llguidance.hf
from llguidance import LLTokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ....data.examples.messages import BadRow
from ....data.images.sight import can_see, give_sight, sight_of
from ....data.tokens.chat_template import ChatTemplate
from ....data.tokens.loading import load_tokenizer
from ....data.tokens.reply_form import ReplyForm
from ....errors import InputError
from ....models.bases import base_folder, doubt_about
from ....models.catalog import SMALLEST_THAT_SEES
from ....models.snapshots import Found
from ....protocol.manifest import Manifest
from ....protocol.specs import Progress
from ....recipe import Recipe
from ...model.precision import native_precision
from ...model.weights import Weights
from ...vision.families import FAMILIES
from ...vision.source import load_image_processor
from ..scheduler import LONGEST_CONTEXT


@dataclass(eq=False)
class ServedModel:
    recipe: Recipe
    tokenizer: Any
    weights: Weights
    # Of the base, as it is stored.
    weight_bytes: int
    adapter: Path | None = None
    manifest: Manifest | None = None
    is_fully_tuned: bool = False
    # None until it is sent an image.
    image_processor: Any = None

    @classmethod
    def of_run(cls, source: Path, tuned: bool, progress: Progress = lambda *_: None) -> Self:
        manifest = Manifest.load(source)
        recipe, is_whole = manifest.recipe, tuned and manifest.method == "full"
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=recipe.trust_remote_code)
        folder = source if is_whole else base_folder(manifest, progress)
        adapter = None if manifest.method == "full" else source
        weights = Weights.of(manifest, folder, adapter)
        return cls(recipe, tokenizer, weights, manifest.base.weight_bytes, adapter, manifest, is_whole)

    @classmethod
    def untrained(cls, found: Found) -> Self:
        snapshot = found.snapshot
        recipe = Recipe.model_validate({"model": snapshot.name, "dataset": "none"})
        weights = Weights(snapshot.path, native_precision(), frozenset(), trust_remote_code=False)
        return cls(recipe, load_tokenizer(snapshot.path, recipe), weights, snapshot.weight_bytes)

    def on_the_cpu(self) -> Self:
        """Most CPUs compute 16 bits many times more slowly than 32."""
        return replace(self, weights=replace(self.weights, precision="fp32"))

    def confirm_base(self) -> None:
        """Before each load: the folder may hold another model by now."""
        if self.manifest and not self.is_fully_tuned:
            base_folder(self.manifest, lambda *_: None)

    @property
    def doubt(self) -> str | None:
        return doubt_about(self.manifest.base) if self.manifest and not self.is_fully_tuned else None

    @cached_property
    def template(self) -> ChatTemplate | None:
        if not (self.manifest or self.tokenizer).chat_template:
            return None
        try:
            return ChatTemplate(self.tokenizer)
        except BadRow as refusal:
            raise InputError(f"{self.recipe.model} cannot chat. {refusal} Use /v1/completions.") from None

    def accept_images(self) -> None:
        """A run that trained on images scales them as it did then, and others by their recipe's size."""
        if self.image_processor:
            return
        folder = self.weights.folder
        instead = f"Send text, or choose a model such as {SMALLEST_THAT_SEES.id}."
        if not (self.template and ("vision_config" in vars(self._config))):
            raise InputError(f"{self.recipe.model} cannot take images. {instead}")
        if self.weights.outline()[1].config.model_type not in FAMILIES:
            raise InputError(
                f"This model is loaded without a vision tower that the studio can use. {instead}"
            )
        if sight_of(self.tokenizer):
            self.image_processor = load_image_processor(Path(self.tokenizer.name_or_path))
            return
        if not can_see(folder):
            raise InputError(f"{folder} has no image processor. {instead}")
        with tempfile.TemporaryDirectory() as fitted:
            give_sight(self.tokenizer, folder, self.recipe.max_image_size, Path(fitted))
            self.image_processor = load_image_processor(Path(fitted))
        self.template = ChatTemplate(self.tokenizer)

    @cached_property
    def form(self) -> ReplyForm | None:
        return ReplyForm(self.template) if self.template else None

    @cached_property
    def _config(self) -> Any:
        return AutoConfig.from_pretrained(
            self.weights.folder, trust_remote_code=self.weights.trust_remote_code
        )

    @property
    def vocabulary_size(self) -> int:
        return self.manifest.vocabulary_size if self.manifest else self._config.get_text_config().vocab_size

    @property
    def fitting(self) -> tuple[Weights, Path | None, int]:
        """Models for which this is equal answer side by side, as a run's adapter and its base do."""
        return self.weights, self.adapter, self.vocabulary_size

    @property
    def context(self) -> int:
        return getattr(self._config.get_text_config(), "max_position_embeddings", None) or LONGEST_CONTEXT

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The run's, the template's, and the base's own, which may not be the trained ones."""
        try:
            own = GenerationConfig.from_pretrained(self.weights.folder).eos_token_id
        except OSError:
            own = GenerationConfig.from_model_config(self._config).eos_token_id
        ids = [
            *(own if isinstance(own, list) else [own]),
            *(self.manifest.stop_token_ids if self.manifest else ()),
        ]
        if self.template and self.form:
            ends = [self.template.stop, *([self.form.calls.stop] if self.form.calls else [])]
            ids += map(self.tokenizer.get_added_vocab().get, ends)
        return frozenset(id for id in (*ids, self.tokenizer.eos_token_id) if id is not None)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """As llguidance sees it, which also knows each token's bytes."""
        stops = sorted(id for id in self.stop_ids if id < len(self.tokenizer))
        try:
            return llguidance.hf.from_tokenizer(self.tokenizer, eos_token=stops)
        except ValueError as error:
            raise InputError(
                f"llguidance cannot read this model's tokenizer ({str(error)[:200]}). "
                "Ask without `response_format`, `logprobs` and required calls."
            ) from None

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.tokenizer.get_added_vocab().items()
        return {text: id for text, id in added if self.vocabulary.is_special_token(id)}
