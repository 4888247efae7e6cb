"""Which exports a model supports, from its small files alone, so that the user knows before training."""

import ast
import json
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, get_args

from tokenizers import Tokenizer

from ...errors import InputError
from ...models.formats import stored_format
from ...models.llama_cpp import RELEASE, find_llama_cpp
from ...protocol.specs import ExportFormat
from ...recipe import Method

# The TEXT models that the pinned converter lists under --print-supported-models.
PINNED_ARCHITECTURES = Path(__file__).with_name("gguf_architectures.txt")
# The converter says this until the release that mends Gemma 4's tokenizer (llama.cpp PR 21343).
GEMMA_4_UNFIXED = "known (rare) issues with the tokenizer"


def supported_exports(
    method: Method, model: Path, tokenizer: Path
) -> tuple[list[ExportFormat], dict[ExportFormat, str]]:
    """The formats that a run can be exported to, and why not the others."""
    config = json.loads((model / "config.json").read_bytes())
    limits: dict[ExportFormat, str] = {}
    if method == "full":
        limits["adapter"] = "Full tuning changes every weight, so there is no adapter."
    if stored_format(config) not in (None, "bitsandbytes", "fp8", "mxfp4"):
        limits["merged"] = limits["gguf"] = (
            "The base model is stored quantised, in a format that an adapter cannot be merged into. "
            "Train on its 16-bit version for a merged model or a GGUF."
        )
    elif reason := _why_no_gguf(config, tokenizer):
        limits["gguf"] = f"{reason} A newer llama.cpp may; the merged model does not need it."
    return [format for format in get_args(ExportFormat) if format not in limits], limits


def _why_no_gguf(config: dict[str, Any], tokenizer: Path) -> str | None:
    names = (config.get("text_config") or {}).get("architectures") or config.get("architectures")
    architecture = names[0] if names else "a model whose config.json names no architecture"
    source = _converter_source()
    if architecture.startswith("Gemma4") and (source is None or GEMMA_4_UNFIXED in source):
        release = f"llama.cpp {RELEASE}" if source is None else "The llama.cpp on this machine"
        return f"{release} splits Gemma 4's text into other tokens than training does."
    if source is None:
        known = architecture in PINNED_ARCHITECTURES.read_text().split()
        return None if known else f"llama.cpp {RELEASE} does not convert {architecture}."
    if architecture not in text_architectures(source):
        return f"The llama.cpp on this machine does not convert {architecture}."
    if not _knows_tokenizer(source, Tokenizer.from_file(str(tokenizer / "tokenizer.json"))):
        return "The llama.cpp on this machine does not know how this model's tokenizer splits text."
    return None


def text_architectures(source: str) -> set[str]:
    """Those that a converter's source registers, without those of which it takes only the vision tower."""
    parents = dict(re.findall(r"^class (\w+)\((\w+)", source, re.MULTILINE))

    def is_projector(kind: str) -> bool:
        return kind == "MmprojModel" or (kind in parents and is_projector(parents[kind]))

    registered = re.findall(
        r"^@\w+\.register\(([^)]*)\)(?=.*?^class (\w+))", source, re.MULTILINE | re.DOTALL
    )
    return {
        name
        for names, kind in registered
        if not is_projector(kind)
        for name in re.findall(r'"([\w.]+)"', names)
    }


def _converter_source() -> str | None:
    """Read and not run, since running it loads torch. Newer releases keep the models in a package."""
    with suppress(InputError):  # The export itself and `doctor` report a wrong setting.
        if found := find_llama_cpp():
            script = found.converter.resolve()
            files = [script, *script.parent.glob("conversion/*.py")]
            return "\n".join(file.read_text(encoding="utf-8") for file in files)
    return None


def _knows_tokenizer(source: str, tokenizer: Tokenizer) -> bool:
    """The converter recognises a byte-level tokenizer by a hash of the ids that it gives one test text."""
    test_text = re.search(r"^\s+chktxt = ('.*')$", source, re.MULTILINE)
    if test_text is None or type(tokenizer.decoder).__name__ != "ByteLevel":
        return True
    ids = tokenizer.encode(ast.literal_eval(test_text[1])).ids
    return sha256(str(ids).encode()).hexdigest() in source
