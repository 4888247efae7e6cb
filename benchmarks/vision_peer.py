"""Trains on vision.py's photos with Unsloth's vision model and collator: `vision_peer.py FOLDER`."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from unsloth import FastVisionModel  # isort: skip (it patches transformers, so it comes first)

import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer
from unsloth_zoo.vision_utils import UnslothVisionDataCollator

from tuneloft.protocol.events import MetricEvent, ProgressEvent
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.recipe import Recipe

ON_GPU = torch.cuda.is_available()
PROJECTIONS = r".*language_model\.layers\.\d+\.\w+\.(q|k|v|o|gate|up|down)_proj"


def load(recipe: Recipe, checkpointing: bool) -> Any:
    settings = {"r": recipe.lora_rank, "lora_alpha": recipe.lora_rank, "target_modules": PROJECTIONS}
    if not ON_GPU:
        # On a CPU, Unsloth has no class for this family.
        from peft import LoraConfig, get_peft_model

        model = AutoModelForImageTextToText.from_pretrained(recipe.model, dtype=torch.float32)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
    recompute = {"use_gradient_checkpointing": "unsloth" if checkpointing else False}
    model, _ = FastVisionModel.from_pretrained(recipe.model, load_in_4bit=False, **recompute)
    return FastVisionModel.get_peft_model(model, random_state=recipe.seed, **settings, **recompute)


def conversations(photos: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (photos / "rows.jsonl").read_text().splitlines())
    return [
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "image", "image": str(photos / row["image"])},
                        {"type": "text", "text": row["prompt"]},
                    ],
                },
                {"role": "assistant", "content": [{"type": "text", "text": row["completion"]}]},
            ]
        }
        for row in rows
    ]


def main(folder: JobFolder) -> None:
    peer = json.loads((folder.path / "peer.json").read_bytes())
    recipe = Recipe(**peer["recipe"])
    assert recipe.batch_size and recipe.dataset
    torch.backends.cuda.enable_cudnn_sdp(peer["cudnn_attention"])
    folder.append(ProgressEvent(stage="Loading", done=0, total=0))
    model, processor = load(recipe, peer["checkpointing"]), AutoProcessor.from_pretrained(recipe.model)
    # The same limit as Tuneloft's, so that both have the same tokens.
    area = recipe.max_image_size**2
    least = min(area, processor.image_processor.size["shortest_edge"])
    processor.image_processor.size = {"shortest_edge": least, "longest_edge": area}
    folder.append(ProgressEvent(stage="Reading", done=0, total=0))

    class Reporter(TrainerCallback):
        last, tokens = time.perf_counter(), 0

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                now = time.perf_counter()
                figures = {"seconds": now - self.last, "memory_bytes": torch.cuda.max_memory_reserved()}
                folder.append(
                    MetricEvent(step=state.global_step, loss=logs["loss"], tokens=self.tokens, **figures)
                )
                self.last, self.tokens = now, 0

    class CountingTrainer(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
            reporter.tokens += int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *more)

    reporter, workers = Reporter(), min(8, os.cpu_count() or 1) if ON_GPU else 0
    arguments = SFTConfig(
        output_dir=str(folder.path / "output"),
        per_device_train_batch_size=peer["rows_at_once"],
        gradient_accumulation_steps=recipe.batch_size // peer["rows_at_once"],
        gradient_checkpointing=peer["checkpointing"],
        optim=peer["optimizer"],
        # Photos are decoded and scaled beside the GPU's work.
        dataloader_num_workers=workers,
        dataloader_persistent_workers=bool(workers),
        max_length=recipe.max_length,
        max_steps=recipe.max_steps,
        learning_rate=recipe.learning_rate,
        warmup_steps=round(recipe.warmup * (recipe.max_steps or 0)),
        weight_decay=0.0,
        bf16=ON_GPU,
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    turns = {"instruction_part": "<|im_start|>user\n", "response_part": "<|im_start|>assistant\n"}
    collator = UnslothVisionDataCollator(
        model, processor, resize="max", train_on_responses_only=True, **turns
    )
    CountingTrainer(
        model=model,
        processing_class=processor,
        data_collator=collator,
        train_dataset=Dataset.from_list(conversations(Path(recipe.dataset))),
        callbacks=[reporter],
        args=arguments,
    ).train()


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
