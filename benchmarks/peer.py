"""Trains as other tools do, on the rows that Tuneloft would: `peer.py FOLDER`, which holds peer.json."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from contenders import tokenise

from tuneloft.data.tokens.token_file import TokenFile
from tuneloft.planning.steps import Steps
from tuneloft.protocol.events import MetricEvent, NoteEvent, ProgressEvent
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.recipe import Recipe
from tuneloft.units import GIB


def get_ready(folder: JobFolder) -> tuple[dict[str, Any], Recipe, Path]:
    """All that needs no room on the GPU. Gives the peer's settings, the recipe and the tokens."""
    peer = json.loads((folder.path / "peer.json").read_bytes())
    recipe = Recipe(**peer["recipe"])
    if peer["library"] == "unsloth":
        import unsloth  # noqa: F401 (it patches transformers, so it comes first)
    import torch

    tokens = tokenise(recipe, Path(recipe.model), folder.path)
    torch.backends.cuda.enable_cudnn_sdp(peer["cudnn_attention"])
    if recipe.memory_limit_gb and torch.cuda.is_available():
        share = (recipe.memory_limit_gb - 1) * GIB / torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, share))
    folder.append(ProgressEvent(stage="Loading", done=0, total=0))
    return peer, recipe, tokens


def load_with_unsloth(recipe: Recipe, peer: dict[str, Any]) -> Any:
    import torch
    from unsloth import FastLanguageModel, FastModel

    config = json.loads(Path(recipe.model, "config.json").read_bytes())
    # The first has kernels of its own for these families.
    fast = FastLanguageModel if config["model_type"] in ("llama", "qwen2", "qwen3", "mistral") else FastModel
    four_bits = recipe.method == "qlora" and "quantization_config" not in config
    checkpointing = "unsloth" if peer["checkpointing"] else False
    on_gpu = {"offload_embedding": False, "device_map": {"": 0}} if torch.cuda.is_available() else {}
    model, _ = fast.from_pretrained(
        recipe.model,
        max_seq_length=recipe.max_length,
        load_in_4bit=four_bits,
        load_in_16bit=not four_bits,
        use_gradient_checkpointing=checkpointing,
        **(on_gpu if fast is FastModel else {}),
    )
    if "fla" in sys.modules and torch.cuda.is_available():
        from tuneloft.worker.engine.packed.delta_rule import settle_searches

        # The kernels are the same as Tuneloft's, and searching for their settings takes minutes.
        settle_searches()
    # As Tuneloft does by default: every projection of the text layers, but no router and no expert.
    decoder = model.get_decoder()
    names = {
        name.rpartition(".")[2]
        for name, module in decoder.layers.named_modules()
        if isinstance(module, torch.nn.Linear) and not re.search(r"router|\.gate$|\.experts\.", name)
    }
    targets: dict[str, Any] = {"target_modules": sorted(names)}
    if fast is FastModel:
        [prefix] = (name for name, module in model.named_modules() if module is decoder)
        pattern = rf"{re.escape(prefix)}\.layers\.\d+\.(?:.*\.)?(?:{'|'.join(sorted(names))})"
        targets = {"target_modules": pattern, "target_parameters": []}
    return fast.get_peft_model(
        model,
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_rank,
        lora_dropout=0,
        use_gradient_checkpointing=checkpointing,
        random_state=recipe.seed,
        **targets,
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


def rows_in_order(recipe: Recipe, tokens: TokenFile, count: int, sort: bool) -> list[dict[str, list[int]]]:
    steps = Steps(tokens.lengths, recipe.batch_size or 0, recipe.seed)
    key = (lambda row: -int(tokens.lengths[row])) if sort else (lambda _: 0)
    rows = (tokens[row] for step in range(count) for row in sorted(steps.rows(step), key=key))
    return [{"input_ids": ids.tolist(), "labels": (ids * mask - 100 * ~mask).tolist()} for ids, mask in rows]


def main(folder: JobFolder) -> None:
    peer, recipe, tokens = get_ready(folder)
    assert recipe.max_steps and recipe.batch_size
    model = (load_with_unsloth if peer["library"] == "unsloth" else load_with_peft)(recipe, peer)

    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    packing = peer["packed_rows"] is not None
    # Packing makes its own steps, so it gets spare rows to fill them.
    rows = rows_in_order(
        recipe, TokenFile(tokens), recipe.max_steps * (2 if packing else 1), peer["sorts_rows"]
    )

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
        bf16=torch.cuda.is_available(),
        # Tuneloft leaves the routers as they are, so it has no loss for their balance.
        router_aux_loss_coef=0.0 if hasattr(model.config.get_text_config(), "output_router_logits") else None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = CountingTrainer(
        model=model,
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        train_dataset=Dataset.from_list(rows),
        callbacks=[reporter],
        args=arguments,
    )
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    padding = "without padding" if trainer.padding_free else "padded"
    folder.append(NoteEvent(text=f"{trained:,} weights trained, {padding}"))
    trainer.train()


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
