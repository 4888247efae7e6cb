"""Loads a model for training, through Unsloth, and makes the right weights trainable."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

# Unsloth patches transformers, PEFT and TRL, so it comes before them.
from unsloth import FastModel  # isort: skip

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM, set_seed

from ...errors import InputError, TuneloftError
from ...protocol.results import Prepared
from ...recipe import Recipe
from ..distributed import ranks
from ..vision.families import tower_modules
from .adapters import ADAPTER_FILE, expert_stacks, projections, target_modules, tower_projections
from .four_bits import adding_adapters
from .memory import current_device
from .outline import classes_for, layers_in, read_config
from .precision import DTYPES
from .stored import fp8_block, stored_in_four_bits
from .weights import Weights, finish_widening, grow_vocabulary, load_as_trained

# A full run's checkpoint: 32-bit weights under the loaded model's own names.
TRAINABLE_FILE = "trainable.safetensors"


def load_base(recipe: Recipe, prepared: Prepared) -> Any:
    """Whatever this reads of the recipe and the plan belongs in `protocol.waiting.BaseLoading`."""
    execution, (weights, four_bits) = prepared.plan.execution, _weights_of(recipe, prepared)
    if sharded := execution.parallelism == "fsdp":
        from ..distributed import fsdp
    on_gpu = prepared.plan.device.kind != "cpu"
    if _suits_unsloth(weights, four_bits, on_gpu, bool(prepared.audit.images)):
        with fsdp.loading(prepared.plan) if sharded else nullcontext():
            model = _load_with_unsloth(recipe, prepared, four_bits)
        if weights.stored_as == "mxfp4" and not on_gpu:
            finish_widening(model, DTYPES[execution.precision])
    else:
        model = _load_without_unsloth(weights, four_bits, current_device() if on_gpu else "cpu")
    if four_bits and not quantised_modules(model):
        raise TuneloftError(
            "This model could not be loaded in 4 bits here; the log says why. Use method: lora."
        )
    return model


def load_model(recipe: Recipe, prepared: Prepared, token_ids: list[int], base: Any = None) -> Any:
    """`token_ids` are rows of the embedding and the head that an adapter must train as well."""
    execution, model = prepared.plan.execution, load_base(recipe, prepared) if base is None else base
    if sharded := execution.parallelism == "fsdp":
        from ..distributed import fsdp
    set_seed(recipe.seed)
    grow_vocabulary(model, max(prepared.audit.vocabulary_size, model.config.get_text_config().vocab_size))
    if execution.method == "full":
        parts = [model.get_decoder(), model.get_output_embeddings()]
        parts += tower_modules(model) if recipe.train_vision else []
        trained = {weight for part in parts for weight in part.parameters()}
        for weight in model.parameters():
            weight.requires_grad_(weight in trained)
    else:
        on_gpu, sees = prepared.plan.device.kind != "cpu", bool(prepared.audit.images)
        by_unsloth = _suits_unsloth(*_weights_of(recipe, prepared), on_gpu, sees)
        model = _add_adapter(model, recipe, token_ids, by_unsloth)
    widen_trainable_weights(model)
    return fsdp.shard(model, prepared.plan) if sharded else model


def _weights_of(recipe: Recipe, prepared: Prepared) -> tuple[Weights, bool]:
    """And whether to load them in 4 bits."""
    execution = prepared.plan.execution
    weights = Weights(prepared.model.path, execution.precision, frozenset(), recipe.trust_remote_code)
    # MXFP4 has 4 bits already. FP8 is widened, and for QLoRA rounded to 4 bits as any other model is.
    return weights, execution.method == "qlora" and weights.stored_as in (None, "bitsandbytes", "fp8")


def _suits_unsloth(weights: Weights, four_bits: bool, on_gpu: bool, sees: bool) -> bool:
    if weights.stored_as == "fp8":
        # It rounds FP8 to 4 bits only where each block has a scale.
        return on_gpu and (not four_bits or bool(fp8_block(weights.folder)))
    if on_gpu:
        return True
    # On a CPU it reads no 4-bit experts, and knows one class, which Mistral 3 and Qwen-VL lack.
    # In that class, others lose their tower.
    if sees or (weights.stored_as == "bitsandbytes" and expert_stacks(weights.outline()[1])):
        return False
    return AutoModelForCausalLM in classes_for(read_config(weights.folder, weights.trust_remote_code))


def _load_with_unsloth(recipe: Recipe, prepared: Prepared, four_bits: bool) -> Any:
    execution, on_cpu = prepared.plan.execution, prepared.plan.device.kind == "cpu"
    placement = (
        {} if on_cpu else {"offload_embedding": False, "device_map": {"": torch.cuda.current_device()}}
    )
    model, _ = FastModel.from_pretrained(
        str(prepared.model.path),
        max_seq_length=min(recipe.max_length, 2**17),
        dtype=DTYPES[execution.precision],
        load_in_4bit=four_bits,
        load_in_16bit=execution.method != "full" and not four_bits,
        full_finetuning=execution.method == "full",
        trust_remote_code=recipe.trust_remote_code,
        use_gradient_checkpointing=False,
        use_exact_model_name=True,
        fix_tokenizer=False,
        **placement,
    )
    return model


def _load_without_unsloth(weights: Weights, four_bits: bool, device: str) -> Any:
    _, outline = weights.outline()
    if weights.stored_as == "bitsandbytes":
        weights = replace(weights, quantised=frozenset(stored_in_four_bits(weights.folder, outline)))
    elif four_bits:
        names = [*(f"{name}.weight" for name in projections(outline)), *expert_stacks(outline)]
        weights = replace(weights, quantised=frozenset(names))
    return load_as_trained(weights, device).train()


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
        from ..distributed import fsdp
    with fsdp.gathered(model, trainable_only) if sharded else nullcontext():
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
        found = set_peft_model_state_dict(model, _named_for(model, load_file(folder / ADAPTER_FILE)))
        lacking = [name for name in found.missing_keys if ".lora_" in name]
        if found.unexpected_keys or lacking:
            what = f"lacks {lacking[0]}" if lacking else f"has {found.unexpected_keys[0]}"
            raise InputError(
                f"The adapter does not fit this model: it {what}. "
                "Use its own base, target_modules and train_experts."
            )
        return
    with safe_open(folder / (ADAPTER_FILE if has_adapter else TRAINABLE_FILE), "pt") as saved:
        keys = _named_for(model, {key: key for key in saved.keys()})  # noqa: SIM118
        for name, weight in _trainable(model).items():
            whole = saved.get_tensor(keys[name.replace(".default", "")])
            if isinstance(weight, DTensor):
                whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.copy_(whole)


def _named_for(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """A GPU and a CPU load some models in different classes, and a run may move from one to the other."""
    theirs, ours = (f"{layers_in(names)}".rpartition(".")[0] + "." for names in (saved, _trainable(model)))
    start = "base_model.model." if hasattr(model, "peft_config") else ""
    return {
        start + ours + name.removeprefix(start + theirs) if name.startswith(start + theirs) else name: value
        for name, value in saved.items()
    }


def _trainable(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}


def _add_adapter(model: Any, recipe: Recipe, token_ids: list[int], by_unsloth: bool) -> Any:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT carries an embedding's rows over to a head that is tied to it.
    with_tokens = [embedding] if head.weight is embedding.weight else [embedding, head]
    targets = target_modules(model, recipe.target_modules)
    targets += tower_projections(model) if recipe.train_vision else []
    settings: dict[str, Any] = {
        "r": recipe.lora_rank,
        "lora_alpha": recipe.lora_alpha or recipe.lora_rank,
        "lora_dropout": recipe.lora_dropout,
        "target_modules": list(targets),
        # Given None, Unsloth would choose for itself.
        "target_parameters": _experts_to_train(model) if recipe.train_experts else [],
        "trainable_token_indices": {names[one]: token_ids for one in with_tokens} if token_ids else None,
    }
    if by_unsloth:
        model = FastModel.get_peft_model(
            model, use_gradient_checkpointing=False, random_state=recipe.seed, **settings
        )
    else:
        with adding_adapters(model):
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
    # PEFT has cut these to their endings, which on loading also match the experts, or another class's layers.
    model.peft_config["default"].target_modules = set(targets)
    if not hasattr(model.get_output_embeddings(), "bias"):
        # TRL's loss reads this from the head, and PEFT's wrapper does not pass it on.
        vars(model.get_output_embeddings())["bias"] = head.bias
    # On a GPU, Unsloth freezes all that is not LoRA.
    for name, weight in model.named_parameters():
        if ".trainable_tokens_delta." in name:
            weight.requires_grad_()
    return model


def _experts_to_train(model: Any) -> list[str]:
    if not (stacks := expert_stacks(model)):
        raise InputError("This model has no experts that can take an adapter. Turn train_experts off.")
    if model.config.model_type == "gpt_oss":
        # PEFT lays the adapter out by this mark, which Unsloth's copy of the class may lack.
        for name in stacks:
            model.get_submodule(name.rpartition(".")[0]).is_transposed = True
    return stacks
