"""Trains as other tools do, on the rows that Tuneloft would: `peer.py FOLDER`, which holds peer.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from tuneloft.data.token_file import TokenFile
from tuneloft.job_folder import JobFolder
from tuneloft.planning.steps import Steps
from tuneloft.recipe import Recipe

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load_with_unsloth(recipe: Recipe, peer: dict[str, Any]) -> Any:
    from unsloth import FastLanguageModel

    four_bits = recipe.method == "qlora"
    checkpointing = "unsloth" if peer["checkpointing"] else False
    model, _ = FastLanguageModel.from_pretrained(
        recipe.model,
        max_seq_length=recipe.max_length,
        load_in_4bit=four_bits,
        load_in_16bit=not four_bits,
        use_gradient_checkpointing=checkpointing,
    )
    multimodal = {"finetune_vision_layers": False} if hasattr(model.config, "vision_config") else {}
    return FastLanguageModel.get_peft_model(
        model,
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_rank,
        lora_dropout=0,
        target_modules=PROJECTIONS,
        use_gradient_checkpointing=checkpointing,
        random_state=recipe.seed,
        **multimodal,
    )


def load_with_peft(recipe: Recipe, peer: dict[str, Any]) -> Any:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed

    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(
        recipe.model,
        dtype=torch.bfloat16,
        quantization_config=four_bits if recipe.method == "qlora" else None,
        device_map={"": 0},
    )
    set_seed(recipe.seed)
    rank = recipe.lora_rank
    return get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def rows_in_order(recipe: Recipe, tokens: TokenFile, count: int) -> list[dict[str, list[int]]]:
    steps = Steps(tokens.lengths, recipe.batch_size or 0, recipe.seed)
    rows = (tokens[row] for step in range(count) for row in steps.rows(step))
    return [{"input_ids": ids.tolist(), "labels": (ids * mask - 100 * ~mask).tolist()} for ids, mask in rows]


def main(folder: JobFolder) -> None:
    peer = json.loads((folder.path / "peer.json").read_bytes())
    recipe = Recipe(**peer["recipe"])
    assert recipe.max_steps and recipe.batch_size
    model = (load_with_unsloth if peer["library"] == "unsloth" else load_with_peft)(recipe, peer)

    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    if not peer["cudnn_attention"]:
        torch.backends.cuda.enable_cudnn_sdp(False)
    packing = peer["packed_rows"] is not None
    # Packing makes its own steps, so it gets spare rows to fill them.
    rows = rows_in_order(recipe, TokenFile(Path(peer["tokens"])), recipe.max_steps * (2 if packing else 1))

    class Reporter(TrainerCallback):
        last, tokens = time.perf_counter(), 0

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                now = time.perf_counter()
                figures = {"seconds": now - self.last, "memory_bytes": torch.cuda.max_memory_reserved()}
                folder.emit(
                    "metric", step=state.global_step, loss=logs["loss"], tokens=self.tokens, **figures
                )
                self.last, self.tokens = now, 0

    class CountingTrainer(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
            mask = inputs.get("attention_mask")
            reporter.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            return super().training_step(model, inputs, *more)

    reporter = Reporter()
    arguments = SFTConfig(
        output_dir=str(folder.path / "output"),
        per_device_train_batch_size=peer["rows_at_once"],
        gradient_accumulation_steps=(peer["packed_rows"] or recipe.batch_size) // peer["rows_at_once"],
        gradient_checkpointing=peer["checkpointing"],
        optim=peer["optimizer"],
        packing=packing,
        pad_to_multiple_of=peer["pad_to"],
        max_length=recipe.max_length,
        max_steps=recipe.max_steps,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="linear",
        warmup_steps=round(recipe.warmup * recipe.max_steps),
        weight_decay=0.0,
        max_grad_norm=recipe.max_grad_norm,
        train_sampling_strategy="random" if packing else "sequential",
        bf16=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    CountingTrainer(
        model=model,
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        train_dataset=Dataset.from_list(rows),
        callbacks=[reporter],
        args=arguments,
    ).train()


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
