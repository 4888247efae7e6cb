"""GRPO with stock Unsloth and no vLLM, on the prompts that Tuneloft would use: `grpo_peer.py FOLDER`."""

import sys
import time
from pathlib import Path
from typing import Any

from peer import get_ready, load_with_unsloth

from tuneloft.data.records import Records
from tuneloft.data.tokens.token_file import TokenFile
from tuneloft.grading import text
from tuneloft.planning.steps import steps_for
from tuneloft.protocol.events import MetricEvent
from tuneloft.protocol.job_folder import JobFolder


def length(completions: list[Any], **_: Any) -> list[float]:
    return [text.length(completion[0]["content"]) for completion in completions]


def main(folder: JobFolder) -> None:
    peer, recipe, tokens = get_ready(folder)
    assert recipe.max_steps and recipe.batch_size
    model = load_with_unsloth(recipe, peer)

    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    steps = steps_for(recipe, "grpo", TokenFile(tokens).lengths, recipe.batch_size)
    places = [row for step in range(recipe.max_steps) for row in steps.rows(step)[:: recipe.num_generations]]
    prompts = [{"prompt": Records(tokens / "requests").page(place, 1)[0][1]["messages"]} for place in places]

    class Reporter(TrainerCallback):
        last = time.perf_counter()

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                began, self.last = self.last, time.perf_counter()
                metric = MetricEvent(
                    step=state.global_step,
                    seconds=self.last - began,
                    completion_length=logs["completions/mean_length"],
                    memory_bytes=torch.cuda.max_memory_reserved(),
                )
                folder.append(metric)

    arguments = GRPOConfig(
        output_dir=str(folder.path / "output"),
        per_device_train_batch_size=peer["rows_at_once"],
        gradient_accumulation_steps=recipe.batch_size // peer["rows_at_once"],
        gradient_checkpointing=peer["checkpointing"],
        optim=peer["optimizer"],
        num_generations=recipe.num_generations,
        max_completion_length=recipe.max_completion_length,
        temperature=recipe.temperature,
        beta=recipe.beta_for("grpo"),
        max_steps=recipe.max_steps,
        learning_rate=recipe.learning_rate,
        shuffle_dataset=False,
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=model,
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        reward_funcs=[length],
        train_dataset=Dataset.from_list(prompts),
        callbacks=[Reporter()],
        args=arguments,
    ).train()


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
