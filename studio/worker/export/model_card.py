"""The README of an export: how it was made, whether it worked, and how to run it."""

import re
import shlex
from pathlib import Path

import yaml

from ...models.catalog import HUB_ID
from ...planning.planner import METHOD_NAMES
from ...protocol.manifest import Manifest
from ...protocol.specs import ExportFormat, Quantisation
from ...recipe import Recipe

PROJECTOR_FILE = "mmproj-f16.gguf"
LIBRARIES = {"adapter": "peft", "merged": "transformers", "gguf": "gguf"}
TITLES = {"adapter": "Adapter", "merged": "Model", "gguf": "GGUF model"}
# The values that vLLM's --max-lora-rank takes.
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def model_card(
    manifest: Manifest, format: ExportFormat, quantisation: Quantisation | None = None, sees: bool = False
) -> str:
    """`sees` is for an export that loads in transformers' class for images and text."""
    kind = "image-text-to-text" if manifest.image_probes else "text-generation"
    header = {"library_name": LIBRARIES[format], "pipeline_tag": kind, "tags": ["tuneloft"]}
    if manifest.base.commit:
        header["base_model"] = manifest.base.name
    facts = {
        "base model": _base_name(manifest),
        "base commit": manifest.base.commit,
        "quantisation": quantisation,
        "data checksum": manifest.data_checksum,
        "versions": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
    }
    usage = _gguf_usage(manifest, quantisation) if quantisation else _usage(manifest, format, sees)
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {TITLES[format]} trained with Tuneloft\n",
            f"{METHOD_NAMES[manifest.method]}, step {manifest.step:,}. The base model's licence applies.\n",
            _block(yaml.safe_dump({name: fact for name, fact in facts.items() if fact}, sort_keys=False)),
            *_teachers(manifest),
            "## Verdict\n",
            *_verdict(manifest),
            "## Use\n\nRun these in the folder that holds this file.\n",
            *usage,
            "## Recipe\n",
            _block(_published_recipe(manifest).to_yaml()),
        ]
    )


def gguf_name(quantisation: Quantisation) -> str:
    return f"model-{quantisation}.gguf"


def short_name(manifest: Manifest) -> str:
    """The run's name, in a form that shells, vLLM and Ollama all take."""
    return "-".join(re.findall(r"[a-z0-9]+", (manifest.recipe.name or "").lower()[:60])) or "tuned"


def without_path(name: str) -> str:
    """A path can give away a user's name, or a client's."""
    return Path(name).name


def _base_name(manifest: Manifest) -> str:
    return manifest.base.name if manifest.base.commit else without_path(manifest.recipe.model)


def _published_recipe(manifest: Manifest) -> Recipe:
    recipe, names = manifest.recipe, {"model": _base_name(manifest)}
    for field in ("dataset", "eval_dataset"):
        # The studio has made every path absolute by now, so none looks like a Hub id.
        if (name := getattr(recipe, field)) and not HUB_ID.fullmatch(name):
            names[field] = without_path(name)
    return recipe.model_copy(update=names)


def _block(text: str) -> str:
    # Indented and not fenced, so that no text of the user's can end the block.
    return "".join(f"    {line}\n" for line in text.splitlines())


def _teachers(manifest: Manifest) -> list[str]:
    if not manifest.teachers:
        return []
    return [
        "## Data\n\nIt was trained on model-written rows. The terms of their teacher may apply:\n",
        _block("\n".join(manifest.teachers)),
    ]


def _verdict(manifest: Manifest) -> list[str]:
    verdict = manifest.verdict
    if verdict is None:
        return ["These weights were not judged: they are a checkpoint, or no rows were held out.\n"]
    tables = []
    for before, comparisons in verdict.tables.items():
        table = [
            f"| Measure | Rows | {before} | Tuned | Difference (95% interval) |",
            "|---|--:|--:|--:|---|",
        ]
        for row in comparisons:
            cells = (row.title, f"{row.rows:,}", row.show(row.base), row.show(row.tuned), row.difference)
            table.append(f"| {' | '.join(cells)} |")
        tables.append("\n".join(table) + "\n")
    return [
        " ".join([verdict.sentence, *verdict.warnings]) + "\n",
        *tables,
        "Measured on held-out rows, before any merging or quantising.\n",
    ]


def _gguf_usage(manifest: Manifest, quantisation: Quantisation) -> list[str]:
    name, sees = short_name(manifest), bool(manifest.image_probes)
    return [
        "### Ollama\n" + "\nThe Modelfile is for text alone. For images, use llama.cpp.\n" * sees,
        _block(f"ollama create {name} -f Modelfile\nollama run {name}"),
        "### llama.cpp\n",
        _block(
            f"llama-server --model {gguf_name(quantisation)} --jinja" + f" --mmproj {PROJECTOR_FILE}" * sees
        ),
        "### transformers and vLLM\n\nExport the run as merged. That export's card has the lines.\n",
    ]


def _usage(manifest: Manifest, format: ExportFormat, sees: bool) -> list[str]:
    return [
        "### transformers\n",
        _block(_transformers_script(manifest, format, sees)),
        "### vLLM\n",
        _vllm_usage(manifest, format),
        "### Ollama\n\nExport the run as GGUF, which comes with a Modelfile. Then, in that folder:\n",
        _block(f"ollama create {short_name(manifest)} -f Modelfile"),
    ]


def _vllm_usage(manifest: Manifest, format: ExportFormat) -> str:
    name = short_name(manifest)
    if format == "merged":
        words = [".", "--served-model-name", name]
    else:
        rank = next((rank for rank in VLLM_RANKS if rank >= manifest.recipe.lora_rank), None)
        if manifest.recipe.train_experts:
            return (
                "This adapter is on the experts too, in PEFT's layout. For vLLM, export the run as merged.\n"
            )
        if manifest.recipe.train_vision:
            return "This adapter is on the vision tower too. For vLLM, export the run as merged.\n"
        if manifest.token_ids or rank is None:
            why = "trained token embeddings" if manifest.token_ids else f"a rank over {VLLM_RANKS[-1]}"
            return f"vLLM does not load an adapter with {why}. Export the run as merged.\n"
        base = manifest.base
        words = [base.name, "--revision", base.commit] if base.commit else [f"path/to/{_base_name(manifest)}"]
        words += ["--enable-lora", "--lora-modules", f"{name}=.", "--max-lora-rank", str(rank)]
        words += ["--chat-template", "chat_template.jinja"] if manifest.chat_template else []
    words += ["--trust-remote-code"] if manifest.recipe.trust_remote_code else []
    return _block(shlex.join(["vllm", "serve", *words]))


def _four_bit_lines(manifest: Manifest) -> list[str]:
    """Training left routers and vision towers whole. transformers rounds only linear layers."""
    linear = (name.removesuffix(".weight") for name in manifest.quantised if name.endswith(".weight"))
    patterns = sorted({re.sub(r"\.\d+\.", r".\\d+.", name) for name in linear})
    return [
        f'all_others = r"(?!({"|".join(patterns)})$)"',
        "four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4', "
        "bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype='bfloat16', "
        "llm_int8_skip_modules=[all_others])",
    ]


def _transformers_script(manifest: Manifest, format: ExportFormat, sees: bool) -> str:
    lines = ["import transformers", "", 'tokenizer = transformers.AutoTokenizer.from_pretrained(".")']
    load = f"model = transformers.AutoModelFor{'ImageTextToText' if sees else 'CausalLM'}.from_pretrained"
    trust = ", trust_remote_code=True" if manifest.recipe.trust_remote_code else ""
    if format == "merged":
        lines.append(f'{load}(".", device_map="auto"{trust})')
    else:
        lines.insert(0, "import peft")
        if manifest.base.commit:
            base = f"{manifest.base.name!r}, revision={manifest.base.commit!r}"
        else:
            lines.append("# The base model is a folder. On another machine, put its path here.")
            lines.append('base = peft.PeftConfig.from_pretrained(".").base_model_name_or_path')
            base = "base"
        if manifest.base_stored_as == "fp8":
            base += ", quantization_config=transformers.FineGrainedFP8Config(dequantize=True)"
        elif manifest.quantised and not manifest.base_stored_as:
            lines += _four_bit_lines(manifest)
            base += ", quantization_config=four_bits"
        lines.append(f'{load}({base}, device_map="auto"{trust})')
        if manifest.token_ids:
            lines.append(f"model.resize_token_embeddings({manifest.vocabulary_size})")
        lines.append('model = peft.PeftModel.from_pretrained(model, ".")')
    if manifest.image_probes:
        lines += [
            'processor = transformers.AutoProcessor.from_pretrained(".")',
            'parts = [{"type": "image", "path": "photo.jpg"}, {"type": "text", "text": "What is this?"}]',
            'inputs = processor.apply_chat_template([{"role": "user", "content": parts}], '
            'add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")',
        ]
    elif manifest.chat_template:
        lines += [
            'chat = [{"role": "user", "content": "Hello"}]',
            'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
        ]
    else:
        lines.append('inputs = tokenizer("Once upon a time", return_tensors="pt")')
    lines += [
        "output = model.generate(**inputs.to(model.device), max_new_tokens=64, "
        "eos_token_id=tokenizer.eos_token_id)",
        "print(tokenizer.decode(output[0]))",
    ]
    return "\n".join(lines)
