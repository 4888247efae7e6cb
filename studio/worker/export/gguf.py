"""From a merged model to a GGUF and its Modelfile, through llama.cpp's own converter and quantiser."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ...errors import TuneloftError
from ...files import editing
from ...models.llama_cpp import LlamaCpp
from ...protocol.manifest import Manifest
from ...protocol.results import Check
from ...protocol.specs import Progress, Quantisation
from . import gguf_checks, gguf_images, ollama
from .converter import old_layer_names
from .llama_server import ServerError, complaint, serving, thread_options
from .model_card import PROJECTOR_FILE, gguf_name, short_name


@dataclass
class GgufExport:
    tools: LlamaCpp
    source: Path
    quantisation: Quantisation
    # For files on the way, and the logs of llama.cpp's programs.
    work: Path
    out: Path
    progress: Progress

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.load(self.source)

    @cached_property
    def tokenizer(self) -> Any:
        trust = self.manifest.recipe.trust_remote_code
        return AutoTokenizer.from_pretrained(self.source, trust_remote_code=trust)

    @property
    def file(self) -> Path:
        return self.out / gguf_name(self.quantisation)

    @property
    def projector(self) -> Path | None:
        """The vision tower, for a run that trained on images."""
        return self.out / PROJECTOR_FILE if self.manifest.image_probes else None

    def convert(self, merged: Path, base: Path | None) -> None:
        """Uses `merged` up, so that the disk never holds more than two copies of the model."""
        self._fit_for_the_converter(merged, base or self.manifest.base.path)
        floats: Quantisation = "bf16" if self.quantisation == "bf16" else "f16"
        unquantised = self.file if self.quantisation == floats else self.work / gguf_name(floats)
        options = [
            f"--outtype={floats}",
            f"--outfile={unquantised}",
            f"--model-name={short_name(self.manifest)}",
        ]
        converter = (sys.executable, "-m", "tuneloft.worker.export.converter", self.tools.converter)
        self._run("Converting to GGUF", *converter, merged, *options)
        if self.projector:
            gguf_images.fit_the_processor(merged)
            options = ["--mmproj", "--outtype=f16", f"--outfile={self.projector}", options[-1]]
            self._run("Converting the vision tower", *converter, merged, *options)
        shutil.rmtree(merged)
        if unquantised != self.file:
            arguments = [str(unquantised), str(self.file), self.quantisation, *thread_options()]
            self._run(f"Quantising to {self.quantisation}", self.tools.quantiser, *arguments)
            unquantised.unlink()

    def finish(self) -> list[Check]:
        """Run the GGUF: to learn how it starts a prompt, which the Modelfile depends on, and to check it."""
        manifest, tokenizer, checks = self.manifest, self.tokenizer, []
        self.progress("Loading the GGUF to check it", 0, 0)
        log = self.work / "server.log"
        # In case the server does not get to say.
        self._write_modelfile(tokenizer.bos_token if self._starts_with_bos else "")
        try:
            with serving(self.tools.server, self.file, log, self.projector) as server:
                checks.append(Check(name="Loads", passed=True, detail="Loaded by llama-server."))
                frame = self._write_modelfile(tokenizer.decode(server.tokens("", as_prompt=True)))
                checks += gguf_checks.check_prompts(server, manifest, tokenizer, frame)
                checks += gguf_checks.compare_outputs(server, manifest, self.quantisation, self.progress)
                checks.append(gguf_checks.check_stops(server, manifest, tokenizer))
                checks += gguf_checks.check_tools(server, manifest, tokenizer)
                checks += gguf_images.check_images(server, manifest, tokenizer, self.source)
        except ServerError as error:
            _copy_to_the_job_log(log)
            checks.append(Check(name="Runs" if checks else "Loads", passed=False, detail=str(error)))
        return checks

    @property
    def _starts_with_bos(self) -> bool:
        return bool(self.manifest.probes[0].ids[0] == self.tokenizer.bos_token_id)

    def _write_modelfile(self, automatic_start: str) -> ollama.Frame | None:
        frame = ollama.find_frame(self.tokenizer, automatic_start) if self.manifest.chat_template else None
        text = ollama.modelfile(self.file.name, frame, self.manifest, self.tokenizer)
        (self.out / "Modelfile").write_text(text, encoding="utf-8")
        return frame

    def _fit_for_the_converter(self, merged: Path, base: Path) -> None:
        manifest = self.manifest
        # transformers no longer saves this file, and the converter needs it for Gemma, Phi-3 and Mistral.
        if (pieces := base / "tokenizer.model").is_file():
            shutil.copyfile(pieces, merged / pieces.name)
        if not manifest.recipe.trust_remote_code:
            # For some architectures the converter runs a model's code without asking.
            for code in merged.glob("*.py"):
                code.unlink()

        with editing(merged / "config.json") as model:
            model |= old_layer_names(model)

        if manifest.chat_template:
            template = as_in_training(manifest.chat_template, manifest.thinking)
            (merged / "chat_template.jinja").write_text(template, encoding="utf-8")
        with editing(merged / "tokenizer.json") as vocabulary:
            added = vocabulary["added_tokens"]
            for token in added:
                # llama.cpp leaves special tokens out of an answer, and the user's markers belong in it.
                if token["content"] in manifest.recipe.special_tokens:
                    token["special"] = token["id"] in manifest.stop_token_ids
        with editing(merged / "tokenizer_config.json") as config:
            config["added_tokens_decoder"] = {
                token["id"]: {name: value for name, value in token.items() if name != "id"} for token in added
            }
            if model.get("model_type") == "phi3" and not pieces.is_file():
                # The converter knows Phi-4's tokenizer by this name, which transformers replaces.
                config["tokenizer_class"] = "GPT2Tokenizer"
            config["add_eos_token"] = False
            if not self._starts_with_bos:
                config["add_bos_token"] = False

    def _run(self, stage: str, *command: str | Path) -> None:
        self.progress(stage, 0, 0)
        log = self.work / "program.log"
        with log.open("wb") as output:
            process = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, check=False
            )
        if process.returncode:
            _copy_to_the_job_log(log)
            raise TuneloftError(
                f"{stage} failed with status {process.returncode}: {complaint(log)}\n"
                f"This is the llama.cpp {self.tools.origin}. Try another release, or export the merged model."
            )


def as_in_training(template: str, thinking: bool | None) -> str:
    """llama-server hands a template today's date and its own choice of thinking. Training did neither."""
    if "date_string" in template:
        template = "{%- set date_string = left_undefined -%}\n" + template
    if thinking is not None:
        template = f"{{%- set enable_thinking = {json.dumps(thinking)} -%}}\n" + template
    return template


def _copy_to_the_job_log(log: Path) -> None:
    print(log.read_text(encoding="utf-8", errors="replace"), flush=True)
