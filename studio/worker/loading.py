"""Loads the model through Unsloth and makes the right weights trainable."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

# Unsloth patches transformers, PEFT and TRL, so it comes before them.
from unsloth import FastModel  # isort: skip

import torch
from peft import set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import set_seed

from ..errors import InputError, TuneloftError
from ..prepared import Prepared
from ..recipe import Recipe
from . import ranks
from .engine import DTYPES

ADAPTER_FILE = "adapter_model.safetensors"
# A full run's checkpoint: 32-bit weights under the loaded model's own names.
TRAINABLE_FILE = "trainable.safetensors"


def load_model(recipe: Recipe, prepared: Prepared, token_ids: list[int]) -> Any:
    """`token_ids` are rows of the embedding and the head that an adapter must train as well."""
    execution = prepared.plan.execution
    method, on_cpu = execution.method, prepared.plan.device.kind == "cpu"
    # A model that is stored in another packed format, as gpt-oss is in MXFP4, is loaded as it is.
    stored = json.loads((prepared.model.path / "config.json").read_bytes()).get("quantization_config") or {}
    four_bits = method == "qlora" and stored.get("quant_method", "bitsandbytes") == "bitsandbytes"
    if sharded := execution.parallelism == "fsdp":
        from . import sharding
    placement = (
        {} if on_cpu else {"offload_embedding": False, "device_map": {"": torch.cuda.current_device()}}
    )
    with sharding.loading(prepared.plan) if sharded else nullcontext():
        model, _ = FastModel.from_pretrained(
            str(prepared.model.path),
            max_seq_length=min(recipe.max_length, 2**17),
            dtype=DTYPES[execution.precision],
            load_in_4bit=four_bits,
            load_in_16bit=method != "full" and not four_bits,
            full_finetuning=method == "full",
            trust_remote_code=recipe.trust_remote_code,
            use_gradient_checkpointing=False,
            use_exact_model_name=True,
            fix_tokenizer=False,
            **placement,
        )
    if four_bits and not quantised_modules(model):
        raise TuneloftError(
            "This model could not be loaded in 4 bits here; the log says why. Use method: lora."
        )

    set_seed(recipe.seed)
    if prepared.audit.vocabulary_size > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(prepared.audit.vocabulary_size)
    if method == "full":
        # A vision tower never meets text, so it has no gradient to follow.
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        for weight in model.parameters():
            weight.requires_grad_(weight in text)
    else:
        model = _add_adapter(model, recipe, token_ids)
    widen_trainable_weights(model)
    return sharding.shard(model, prepared.plan) if sharded else model


def widen_trainable_weights(model: Any) -> None:
    """Updates are too small for 16 bits to hold."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def overflows_fp16(model: Any) -> bool:
    """Unsloth knows these architectures, and keeps parts of them in 32 bits when it is asked for fp16."""
    return bool(getattr(model, "_unsloth_forced_float32", False))


def quantised_modules(model: Any) -> list[str]:
    names = (name for name, weight in model.named_parameters() if getattr(weight, "quant_state", None))
    return [name.removeprefix("base_model.model.").replace(".base_layer", "") for name in names]


@contextmanager
def gathered(model: Any, trainable_only: bool) -> Iterator[bool]:
    """Every rank enters. True on the one that should write, which then has the weights whole."""
    if sharded := ranks.is_sharded(model):
        from . import sharding
    with sharding.gathered(model, trainable_only) if sharded else nullcontext():
        yield ranks.is_first()


def save_weights(model: Any, folder: Path) -> None:
    with gathered(model, trainable_only=True) as writes:
        if writes and hasattr(model, "peft_config"):
            # Trained token rows are in the adapter; the rest of the embedding is the base's.
            model.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        elif writes:
            save_file(_trainable(model), folder / TRAINABLE_FILE)


def restore_weights(model: Any, folder: Path) -> None:
    has_adapter = hasattr(model, "peft_config")
    if has_adapter and not ranks.is_sharded(model):
        if unexpected := set_peft_model_state_dict(model, load_file(folder / ADAPTER_FILE)).unexpected_keys:
            raise InputError(
                f"The adapter does not fit this model: it has {unexpected[0]}. Use its own base."
            )
        return
    with safe_open(folder / (ADAPTER_FILE if has_adapter else TRAINABLE_FILE), "pt") as saved:
        for name, weight in _trainable(model).items():
            whole = saved.get_tensor(name.replace(".default.", "."))
            if isinstance(weight, DTensor):
                whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.copy_(whole)


def _trainable(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}


def _add_adapter(model: Any, recipe: Recipe, token_ids: list[int]) -> Any:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT carries an embedding's rows over to a head that is tied to it.
    with_tokens = [embedding] if head.weight is embedding.weight else [embedding, head]
    model = FastModel.get_peft_model(
        model,
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha or recipe.lora_rank,
        lora_dropout=recipe.lora_dropout,
        target_modules=_target_pattern(model, names, recipe.target_modules),
        use_gradient_checkpointing=False,
        random_state=recipe.seed,
        trainable_token_indices={names[module]: token_ids for module in with_tokens} if token_ids else None,
    )
    # On a GPU, Unsloth freezes all that is not LoRA.
    for name, weight in model.named_parameters():
        if ".trainable_tokens_delta." in name:
            weight.requires_grad_()
    return model


def _target_pattern(model: Any, names: dict[Any, str], wanted: list[str]) -> str:
    """A pattern for projections in the text layers: a vision tower has modules of the same names."""
    decoder = model.get_decoder()
    present = {
        name.rpartition(".")[2]
        for name, module in decoder.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and re.search(r"\.\d+\.", name)
        # Routers of a mixture of experts stay as they are.
        and not re.search(r"router|\.gate$", name)
    }
    if unknown := sorted(set(wanted) - present):
        raise InputError(
            f"This model has no {unknown[0]}. Choose target modules from: {', '.join(sorted(present))}."
        )
    return rf"{re.escape(names[decoder])}\.\w+\.\d+\.(?:.*\.)?(?:{'|'.join(sorted(wanted or present))})"
