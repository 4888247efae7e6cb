"""The README of an export: how it was made, and how to load it."""

import yaml

from ..job_folder import ExportFormat
from ..planning.planner import METHOD_NAMES
from .manifest import Manifest


def model_card(manifest: Manifest, format: ExportFormat) -> str:
    base = manifest.base
    header = {"library_name": "peft" if format == "adapter" else "transformers", "tags": ["tuneloft"]}
    if base.commit:
        header["base_model"] = base.name
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    facts = {
        "base model": base.name,
        "base commit": base.commit,
        "data checksum": manifest.data_checksum,
        "versions": versions,
    }
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {'Adapter' if format == 'adapter' else 'Model'} trained with Tuneloft\n",
            f"{METHOD_NAMES[manifest.method]}, {manifest.step:,} steps. The base model's licence applies.\n",
            _block(yaml.safe_dump({name: fact for name, fact in facts.items() if fact}, sort_keys=False)),
            "## Use\n\nFrom this folder:\n",
            _block(_usage(manifest, format)),
            "## Recipe\n",
            _block(manifest.recipe.to_yaml()),
        ]
    )


def _block(text: str) -> str:
    # Indented and not fenced, so that no text of the user's can end the block.
    return "".join(f"    {line}\n" for line in text.splitlines())


def _usage(manifest: Manifest, format: ExportFormat) -> str:
    lines = ["import transformers", "", 'tokenizer = transformers.AutoTokenizer.from_pretrained(".")']
    load = "model = transformers.AutoModelForCausalLM.from_pretrained"
    trust = ", trust_remote_code=True" if manifest.recipe.trust_remote_code else ""
    if format == "merged":
        lines.append(f'{load}(".", device_map="auto"{trust})')
    else:
        lines.insert(0, "import peft")
        options = f", revision={manifest.base.commit!r}" if manifest.base.commit else ""
        if manifest.quantised:
            lines.append(
                "four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4', "
                "bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype='bfloat16')"
            )
            options += ", quantization_config=four_bits"
        lines.append(f'{load}({manifest.base.name!r}{options}, device_map="auto"{trust})')
        if manifest.token_ids:
            lines.append(f"model.resize_token_embeddings({manifest.vocabulary_size})")
        lines.append('model = peft.PeftModel.from_pretrained(model, ".")')
    if manifest.chat_template:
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
