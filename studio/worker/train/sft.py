"""SFT and plain text: the mean loss of a step's trained tokens."""

from typing import Any

from .trainer import EngineTrainer, Reference, TrainingInputs  # isort: skip (Unsloth comes before TRL)

from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from ..engine.interface import TokenRow, summed_losses


class SftTrainer(EngineTrainer, SFTTrainer):  # type: ignore[misc]
    def __init__(
        self,
        inputs: TrainingInputs,
        reference: Reference | None,
        model: Any,
        tokenizer: Any,
        common: dict[str, Any],
    ) -> None:
        # TRL would add a loss that balances the experts to every mixture, even with its routers frozen.
        balances = getattr(model.config.get_text_config(), "output_router_logits", False)
        arguments = SFTConfig(
            **common,
            router_aux_loss_coef=None if balances else 0.0,
            packing=False,
            padding_free=False,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        # TRL asks for a dataset to look at; the rows come from the token file.
        placeholder = Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})
        super().__init__(
            inputs, reference, model, processing_class=tokenizer, args=arguments, train_dataset=placeholder
        )
        # TRL gathers figures of its own after each batch, which hangs if a rank has more batches.
        self.accelerator.gather = self.accelerator.gather_for_metrics = lambda figure: figure

    def take_step(self, step: int) -> Tensor:
        rows = [self.inputs.train_row(row) for row in self.inputs.steps.rows(step)]
        # Every batch on every rank is weighted by the whole step's count, so no split changes the gradient.
        return self.engine.accumulate(rows, step, sum(row.trained for row in rows))

    def held_out_figures(self) -> dict[str, float]:
        tokens, images = self.inputs.held_out, self.inputs.images
        sums = [
            sum(summed_losses(self.engine, [TokenRow.read(tokens, row, images) for row in rows]))
            for rows in self.inputs.held_out_batches()
        ]
        return {"loss": sum(sums) / int(tokens.trained.sum())} if sums else {}
