"""TRL's trainer with our engines inside. Optimizer, schedule, clipping and saved state stay TRL's own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .loading import save_weights  # isort: skip (Unsloth comes before TRL)

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from ..planning.plan import Plan
from ..recipe import Recipe
from .stock import Batch

SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}
OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}


class StepTrainer(SFTTrainer):  # type: ignore[misc]
    """Each of its batches is a whole optimizer step, which `take_step` fetches and splits by its number."""

    def __init__(
        self, model: Any, tokenizer: Any, arguments: Any, take_step: Callable[[int], torch.Tensor]
    ) -> None:
        # TRL asks for a dataset to look at; the rows come from the token file.
        placeholder = Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})
        # TRL narrows a 4-bit model's adapter to bf16, which would also round a resumed one.
        exact = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
        super().__init__(model=model, processing_class=tokenizer, args=arguments, train_dataset=placeholder)
        for weight, data in exact.items():
            weight.data = data
        self.remove_callback(PrinterCallback)
        self.current_gradient_accumulation_steps = 1
        self._take_step = take_step

    def get_train_dataloader(self) -> Any:
        # With its own generator, starting the loader leaves a resumed run's random state alone.
        steps: Any = range(self.args.max_steps)
        return DataLoader(steps, generator=torch.Generator())

    def get_batch_samples(self, *_: Any, **__: Any) -> tuple[list[Batch], None]:
        return [{}], None

    def training_step(self, *_: Any, **__: Any) -> torch.Tensor:
        return self._take_step(self.state.global_step)

    def stock_training_step(self, batch: Batch, trained_tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = super().training_step(self.model_wrapped, batch, trained_tokens)
        return loss

    def loss_scale(self) -> torch.Tensor:
        """One, or what fp16's gradient scaler multiplies the loss by at present."""
        one = torch.ones((), device=self.args.device)
        return self.accelerator.scaler.scale(one) if self.accelerator.scaler else one

    def save_model(self, output_dir: str, *_: Any, **__: Any) -> None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        save_weights(self.model, Path(output_dir))

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """The weights are restored when the model is loaded."""

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Exports get their own."""

    def floating_point_ops(self, *_: Any) -> int:
        """Counting them walks the whole model in every step."""
        return 0


def training_arguments(recipe: Recipe, plan: Plan, output: Path) -> Any:
    """Everything is set, because Unsloth replaces TRL's defaults with its own."""
    learning, precision = plan.learning, plan.execution.precision
    return SFTConfig(
        output_dir=str(output),
        max_steps=learning.total_steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
        ignore_data_skip=True,
        learning_rate=learning.learning_rate,
        lr_scheduler_type=SCHEDULES[recipe.schedule],
        warmup_steps=round(recipe.warmup * learning.total_steps),
        max_grad_norm=recipe.max_grad_norm,
        optim=OPTIMIZERS[recipe.optimizer],
        weight_decay=recipe.weight_decay,
        seed=recipe.seed,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        gradient_checkpointing=False,
        torch_empty_cache_steps=None,
        packing=False,
        padding_free=False,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_steps=1,
        # The filter waits for the GPU in every step, and reports a NaN as an ordinary loss.
        logging_nan_inf_filter=False,
        include_num_input_tokens_seen="no",
        eval_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
