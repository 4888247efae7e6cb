"""SFT and plain text: the mean loss of a step's trained tokens."""

from typing import Any

from .stepwise import Course, Stepwise  # isort: skip (Unsloth comes before TRL)

from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from ..engine import Row
from ..reference import Reference


class TaskTrainer(Stepwise, SFTTrainer):  # type: ignore[misc]
    def __init__(
        self, course: Course, reference: Reference | None, model: Any, tokenizer: Any, common: dict[str, Any]
    ) -> None:
        arguments = SFTConfig(
            **common,
            packing=False,
            padding_free=False,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        # TRL asks for a dataset to look at; the rows come from the token file.
        placeholder = Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})
        super().__init__(
            course, reference, model, processing_class=tokenizer, args=arguments, train_dataset=placeholder
        )
        # TRL gathers figures of its own after each batch, which hangs if a rank has more batches.
        self.accelerator.gather = self.accelerator.gather_for_metrics = lambda figure: figure

    def take_step(self, step: int) -> Tensor:
        rows = [Row(*self.course.train[row]) for row in self.course.steps.rows(step)]
        # Every batch on every rank is weighted by the whole step's count, so no split changes the gradient.
        return self.engine.accumulate(rows, step, sum(row.trained for row in rows))

    def held_out_figures(self) -> dict[str, float]:
        tokens = self.course.held_out
        sums = [
            self.engine.summed_loss([Row(*tokens[row]) for row in rows])
            for rows in self.course.held_out_batches()
        ]
        return {"loss": sum(sums) / int(tokens.trained.sum())} if sums else {}
