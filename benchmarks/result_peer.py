"""What a finished run did, with Unsloth by hand: `result_peer.py RUN_FOLDER ANSWERS OUT`.

It gets the run's tokens ready made, and its fastest settings. It trains, takes the held-out loss and that
many answers from the base and the tuned model, and saves a merged model, which it does not check.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import unsloth  # noqa: F401  # isort: skip (it patches transformers, so it comes first)

import torch
from datasets import Dataset
from peer import load_with_unsloth, rows_in_order
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from tuneloft.data.tokens.token_file import TokenFile
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.results import Prepared
from tuneloft.protocol.specs import TrainSpec
from tuneloft.worker.verdict.held_out import HeldOut

ANSWERS_AT_ONCE = 64


def reached(stage: str) -> None:
    print(f"\nReached: {stage}", flush=True)


class FirstStep(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            reached("Step 1 is done")


@torch.no_grad()
def measure(model: Any, held_out: HeldOut, answers: int) -> None:
    tokenizer = held_out.tokenizer
    for place in range(len(held_out.tokens)):
        ids, mask = (
            torch.tensor(part.tolist(), device=model.device)[None] for part in held_out.tokens[place]
        )
        model(input_ids=ids, labels=ids.masked_fill(~mask.bool(), -100)).loss.item()
    prompts = [question.prompt for question in held_out.questions[:answers]]
    for start in range(0, len(prompts), ANSWERS_AT_ONCE):
        rows = {"input_ids": prompts[start : start + ANSWERS_AT_ONCE]}
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        stops = {"eos_token_id": held_out.audit.stop_token_id, "pad_token_id": tokenizer.pad_token_id}
        model.generate(**batch, max_new_tokens=held_out.answer_limit, do_sample=False, **stops)


def main(run: JobFolder, answers: int, out: Path) -> None:
    reached("Imported")
    spec, plan = run.read_spec(), Prepared.model_validate_json(run.prepared.read_bytes()).plan
    assert isinstance(spec, TrainSpec)
    learning = plan.learning
    recipe = spec.recipe.model_copy(
        update={"batch_size": learning.batch_size, "method": plan.execution.method}
    )
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = load_with_unsloth(recipe, {"checkpointing": False})
    tokenizer = AutoTokenizer.from_pretrained(run.data / "tokenizer")
    reached("Loaded")

    arguments = SFTConfig(
        output_dir=str(out / "training"),
        per_device_train_batch_size=learning.batch_size,
        gradient_accumulation_steps=1,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        max_length=recipe.max_length,
        max_steps=learning.total_steps,
        learning_rate=learning.learning_rate,
        train_sampling_strategy="sequential",
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list(
        rows_in_order(recipe, TokenFile(run.data / "train"), learning.total_steps, False)
    )
    SFTTrainer(
        model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[FirstStep()]
    ).train()
    model.save_pretrained(out / "adapter")
    reached("Trained and saved")

    held_out = HeldOut(run.data, tokenizer, recipe)
    model.for_inference()
    for which in (model.disable_adapter, nullcontext):
        with which():
            measure(model, held_out, answers)
    reached("Both models are measured")
    model.save_pretrained_merged(str(out / "merged"), tokenizer, save_method="merged_16bit")
    reached("Merged, unchecked")


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])), int(sys.argv[2]), Path(sys.argv[3]))
