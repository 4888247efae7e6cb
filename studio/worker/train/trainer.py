"""What every task's trainer shares. Optimizer, schedule, clipping and saved state stay TRL's own."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..model.loading import save_weights  # isort: skip (Unsloth comes before TRL)

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer

from ...data.tokens.token_file import TokenFile
from ...planning.steps import Steps
from ...protocol.job_folder import JobFolder
from ...protocol.results import Prepared
from ...recipe import Recipe
from ...tasks import TASKS
from ...tasks.base import Task
from ..distributed.data_parallel import DataParallelEngine
from ..engine.interface import TokenRow
from ..engine.padded import Batch
from ..vision.source import ImageSource

SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}
OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}


@dataclass(frozen=True)
class TrainingInputs:
    """What a trainer works from."""

    folder: JobFolder
    recipe: Recipe
    prepared: Prepared
    steps: Steps
    train: TokenFile
    held_out: TokenFile
    # None for a run on text alone.
    images: ImageSource | None = None

    @property
    def task(self) -> Task:
        return TASKS[self.prepared.audit.task]

    def train_row(self, place: int) -> TokenRow:
        return TokenRow.read(self.train, place, self.images)

    def held_out_batches(self) -> list[range]:
        size, count = self.steps.most_rows, len(self.held_out)
        return [range(start, min(count, start + size)) for start in range(0, count, size)]


class Reference:
    """A copy of the trainable weights. They are exchanged in place, because graphs hold their addresses."""

    def __init__(self, model: Any) -> None:
        self._others = {weight: weight.data.clone() for weight in model.parameters() if weight.requires_grad}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        for weight, other in self._others.items():
            self._others[weight] = weight.data.clone()
            weight.data.copy_(other)


class EngineTrainer(Trainer):  # type: ignore[misc]
    """Goes before a TRL trainer. Each batch is a whole optimizer step, fetched by its number."""

    # Set once the trainer exists, since engines are built around it.
    engine: DataParallelEngine

    def __init__(
        self, inputs: TrainingInputs, reference: Reference | None, model: Any, **options: Any
    ) -> None:
        # TRL narrows a 4-bit model's adapter to bf16, which would also round a resumed one.
        exact = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
        # A further card in view is vLLM's, and not one to spread batches over.
        options["args"]._n_gpu = min(1, options["args"].n_gpu)
        self.inputs, self.reference = inputs, reference
        super().__init__(model=model, **options)
        for weight, data in exact.items():
            if weight.dtype != data.dtype:
                weight.data = data
        self.remove_callback(PrinterCallback)
        self.current_gradient_accumulation_steps = 1
        # No DDP wrapper: the tuned path bypasses its hooks, so `DataParallelEngine` sums the gradients.
        self.accelerator.prepare_model = partial(self.accelerator.prepare_model, evaluation_mode=True)
        # The task's own measurements of the last step, named as in a metric event.
        self.figures: dict[str, Any] = {}
        self.last_loss: torch.Tensor | None = None

    def take_step(self, step: int) -> torch.Tensor:
        """Set the gradients, and return the loss."""
        raise NotImplementedError

    def accumulate_through(self, loss: torch.Tensor, scores: torch.Tensor, step: int) -> None:
        """For a loss that was made from `scores`, the log-probability of each of the step's answers."""
        (slopes,) = torch.autograd.grad(loss, scores)
        rows = [self.inputs.train_row(place) for place in self.inputs.steps.rows(step)]
        weighted = [
            row._replace(weights=np.full(row.trained, -slope, np.float32))
            for row, slope in zip(rows, slopes.tolist(), strict=True)
        ]
        self.engine.accumulate(weighted, step, 1)

    def held_out_figures(self) -> dict[str, float]:
        """`loss` and perhaps more, where the task has a held-out loss."""
        return {}

    def can_save_after(self, step: int) -> bool:
        return True

    def close(self) -> None:
        """End the processes that the trainer has started."""

    def create_accelerator_and_postprocess(self) -> None:
        # Unsloth turns fp16's loss scaling off for Gemma, and small gradients would round to zero.
        execution = self.inputs.prepared.plan.execution
        if execution.engine == "tuned" and execution.precision == "fp16":
            self.args.fp16, self.args.mixed_precision = True, "fp16"
        super().create_accelerator_and_postprocess()

    def get_train_dataloader(self) -> Any:
        # With its own generator, starting the loader leaves a resumed run's random state alone.
        steps: Any = range(self.args.max_steps)
        return DataLoader(steps, generator=torch.Generator())

    def get_batch_samples(self, *_: Any, **__: Any) -> tuple[list[Batch], None]:
        return [{}], None

    def training_step(self, *_: Any, **__: Any) -> torch.Tensor:
        self.last_loss = self.take_step(self.state.global_step)
        return self.last_loss

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *others: Any, **options: Any) -> None:
        """The trainer's own logging waits for the GPU. Here the monitor gets tensors, and chooses when to."""
        if self.control.should_log:
            logs = {"loss": self.last_loss, "grad_norm": grad_norm, "learning_rate": options["learning_rate"]}
            self.callback_handler.on_log(self.args, self.state, self.control, logs)
            # TRL empties these when it logs.
            self._metrics["train"].clear()
        super()._maybe_log_save_evaluate(loss, grad_norm, *others, **options)

    def stock_training_step(self, batch: Batch, trained_tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = super().training_step(self.model_wrapped, batch, trained_tokens)
        return loss

    def loss_scale(self) -> torch.Tensor:
        """One, or what fp16's gradient scaler multiplies the loss by at present."""
        one = torch.ones((), device=self.args.device)
        return self.accelerator.scaler.scale(one) if self.accelerator.scaler else one

    def save_model(self, output_dir: Any = None, *_: Any, **__: Any) -> None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        save_weights(self.model, Path(output_dir))

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """The weights are restored when the model is loaded."""

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Exports get their own."""

    def floating_point_ops(self, *_: Any, **__: Any) -> int:
        """Counting them walks the whole model in every step."""
        return 0


def as_trl_wrote_it(name: str) -> ModuleType:
    """A private copy of a module of `trl.trainer`.

    Unsloth rewrites DPO's and GRPO's trainers around its own forward pass, leaving no way in for an engine.
    """
    spec = importlib.util.find_spec(f"trl.trainer.{name}")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # The engines run the head themselves, so the model's forward pass is left as it is.
    vars(module)["add_fused_lm_head"] = lambda *_, **__: None
    return module


def common_arguments(inputs: TrainingInputs, output: Path) -> dict[str, Any]:
    """Everything is set, because Unsloth replaces TRL's defaults with its own."""
    recipe, plan = inputs.recipe, inputs.prepared.plan
    learning, precision = plan.learning, plan.execution.precision
    return {
        "output_dir": str(output),
        "max_steps": learning.total_steps,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "ignore_data_skip": True,
        "learning_rate": learning.learning_rate,
        "lr_scheduler_type": SCHEDULES[recipe.schedule],
        "warmup_steps": round(recipe.warmup * learning.total_steps),
        "max_grad_norm": recipe.max_grad_norm,
        "optim": OPTIMIZERS[recipe.optimizer],
        "weight_decay": recipe.weight_decay,
        "seed": recipe.seed,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": plan.device.kind == "cpu",
        "average_tokens_across_devices": False,
        "gradient_checkpointing": False,
        "torch_empty_cache_steps": None,
        "logging_steps": 1,
        # The filter waits for the GPU in every step, and reports a NaN as an ordinary loss.
        "logging_nan_inf_filter": False,
        "include_num_input_tokens_seen": "no",
        "eval_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
