"""Models to choose from: the suggested, those on this machine, and what the Hub finds for some words."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ..errors import TuneloftError
from ..hardware.device import Device
from ..recipe import Method
from ..units import GIB
from .catalog import MODELS
from .hub_refusals import hub_trouble
from .snapshots import UNREACHABLE
from .weight_counts import count_weights

HUB_SECONDS = 5
HUB_ASKED, MOST_FOUND, MOST_FOLDERS_READ = 60, 10, 2000
# For each weight, with a tenth more for what training adds. The plan counts exactly.
BYTES_ON_A_GPU: dict[Method, float] = {"lora": 2.2, "qlora": 0.65, "full": 13}
BYTES_ON_A_CPU: dict[Method, float] = {"lora": 4.4, "qlora": 1, "full": 17}
WORKING_BYTES = 1.5 * GIB
QUICK_ON_A_CPU = 6e8
_WRITES_TEXT = re.compile(r"ForCausalLM|ForConditionalGeneration|LMHeadModel")


@dataclass(frozen=True)
class ModelChoice:
    # As a recipe names it: a Hub id or a folder.
    id: str
    name: str
    about: str = ""
    parameters: float | None = None
    download_bytes: int | None = None
    on_this_machine: bool = False
    gated: bool = False
    takes_tools: bool = False
    takes_images: bool = False


def roughly_fits(parameters: float, method: Method, device: Device) -> bool:
    """From the number of weights alone, for a list of models that have not been planned."""
    each = (BYTES_ON_A_CPU if device.kind == "cpu" else BYTES_ON_A_GPU)[method]
    return parameters * each + WORKING_BYTES <= device.total_bytes


def is_path(words: str) -> bool:
    return words.startswith(("/", "./", "../", "~"))


def known_models(folders: Iterable[str] = ()) -> list[ModelChoice]:
    """The suggested, then the others in the Hub's cache, then those of the folders that hold a model."""
    here = {model.id: model for model in _downloaded()}
    suggested = [
        ModelChoice(
            **{name: getattr(one, name) for name in ModelChoice.__annotations__ if name != "on_this_machine"},
            on_this_machine=here.pop(one.id, None) is not None,
        )
        for one in MODELS
    ]
    return [*suggested, *here.values(), *filter(None, (_in_folder(Path(name)) for name in folders))]


def matching(models: Iterable[ModelChoice], words: str) -> list[ModelChoice]:
    wanted = words.casefold().split()
    return [one for one in models if all(word in f"{one.id} {one.name}".casefold() for word in wanted)]


def in_folders(typed: str) -> list[ModelChoice]:
    """The model at a path, or those in the folders that its last part begins."""
    above, start = os.path.split(os.path.expanduser(typed))  # noqa: PTH111 (pathlib drops a last slash)
    with suppress(OSError, ValueError):
        whole = Path(above, start).absolute()
        if model := _in_folder(whole):
            return [model]
        parent, start = (whole, "") if whole.is_dir() else (whole.parent, start)
        inside = sorted(
            one for one in islice(parent.iterdir(), MOST_FOLDERS_READ) if one.name.startswith(start)
        )
        return list(islice(filter(None, map(_in_folder, inside)), MOST_FOUND))
    return []


def on_the_hub(words: str, token: str | None) -> list[ModelChoice]:
    """The most downloaded that the studio can train."""
    fields = ["config", "gated", "pipeline_tag", "safetensors"]
    query: dict[str, Any] = {"search": words, "sort": "downloads", "limit": HUB_ASKED, "expand": fields}
    try:
        # The client's own `list_models` would wait for ever.
        response = get_session().get(
            f"{constants.ENDPOINT}/api/models",
            params=query | {"filter": "safetensors"},
            headers=build_hf_headers(token=token),
            timeout=HUB_SECONDS,
        )
        hf_raise_for_status(response)
        return list(islice(filter(None, map(_from_the_hub, response.json())), MOST_FOUND))
    except (*UNREACHABLE, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TuneloftError(
            f"The Hub could not be searched ({hub_trouble(error)}). "
            "Models on this machine can still be chosen, and so can an exact id."
        ) from error


def _from_the_hub(entry: dict[str, Any]) -> ModelChoice | None:
    config = entry.get("config") or {}
    if not _writes_text(config):
        return None
    template = config.get("chat_template_jinja") or config.get("tokenizer_config", {}).get("chat_template")
    return ModelChoice(
        entry["id"],
        entry["id"].rpartition("/")[2],
        parameters=(entry.get("safetensors") or {}).get("total"),
        gated=bool(entry.get("gated")),
        takes_tools=_takes_tools(template),
        takes_images=entry.get("pipeline_tag") in ("image-text-to-text", "any-to-any"),
    )


def _downloaded() -> Iterator[ModelChoice]:
    for repository in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        with suppress(OSError):
            commit = (repository / "refs" / "main").read_text().strip()
            if model := _in_folder(repository / "snapshots" / commit):
                id = repository.name.removeprefix("models--").replace("--", "/")
                yield replace(model, id=id, name=id.rpartition("/")[2])


def _in_folder(folder: Path) -> ModelChoice | None:
    """None unless it holds a whole model that writes text."""
    try:
        config, index = _json_in(folder, "config.json"), _json_in(folder, "model.safetensors.index.json")
        if not _writes_text(config) or not all(
            (folder / file).exists() for file in {*index.get("weight_map", {}).values()}
        ):
            return None
        own = folder / "chat_template.jinja"
        template = (
            own.read_bytes()
            if own.exists()
            else _json_in(folder, "tokenizer_config.json").get("chat_template")
        )
        # A name that is not UTF-8 can go neither into a page nor into a recipe.
        str(folder).encode()
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    if not (weights := count_weights(folder)):
        return None
    return ModelChoice(
        str(folder),
        folder.name,
        parameters=weights,
        on_this_machine=True,
        takes_tools=_takes_tools(template),
        takes_images="vision_config" in config,
    )


def _json_in(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}


def _writes_text(config: dict[str, Any]) -> bool:
    return bool(_WRITES_TEXT.search(str(config.get("architectures")))) and not config.get(
        "is_encoder_decoder"
    )


def _takes_tools(template: object) -> bool:
    return bool(re.search(r"\btools\b", str(template)))
