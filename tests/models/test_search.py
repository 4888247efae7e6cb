"""Finding models to choose from, in folders, in the Hub's cache, and on a Hub on loopback."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from export_tools import on_loopback
from huggingface_hub import constants
from safetensors.numpy import save_file

from tuneloft.errors import TuneloftError
from tuneloft.hardware.device import Device
from tuneloft.models import search
from tuneloft.models.catalog import MODELS, SMALLEST
from tuneloft.server.pages.model_search import fit_of

WRITES = {"architectures": ["LlamaForCausalLM"]}


def write_model(folder, config=WRITES, **files):
    folder.mkdir(parents=True)
    save_file({"weight": np.zeros((4, 8), "f4")}, folder / "model.safetensors")
    for name, content in {"config.json": config, **files}.items():
        (folder / name).write_text(json.dumps(content))


def test_the_cache_marks_suggested_models_and_adds_others_that_are_whole_and_write_text(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached = {
        SMALLEST.id: {},
        "our/seer": {"config": WRITES | {"vision_config": {}}, "chat_template.jinja": "{% if tools %}"},
        "our/encoder": {"config": {"architectures": ["BertModel"]}},
        "our/half": {"model.safetensors.index.json": {"weight_map": {"weight": "model-2.safetensors"}}},
    }
    for id, files in cached.items():
        repository = tmp_path / f"models--{id.replace('/', '--')}"
        write_model(repository / "snapshots" / "abc", **files)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("abc")

    known = search.known_models()

    assert [one.id for one in known if one.on_this_machine] == [SMALLEST.id, "our/seer"]
    (seer,) = known[len(MODELS) :]
    assert (seer.parameters, seer.takes_tools, seer.takes_images) == (32, True, True)
    assert search.matching(known, "SEER our") == [seer]


def test_a_path_finds_its_model_or_those_that_it_begins(tmp_path):
    for name in ("alpha", "alps", "beta"):
        write_model(tmp_path / name)
    write_model(tmp_path / "also-broken", config=["no", "mapping"])

    def found(typed):
        return [one.name for one in search.in_folders(f"{tmp_path}/{typed}")]

    assert (found(""), found("al"), found("beta/")) == (
        ["alpha", "alps", "beta"],
        ["alpha", "alps"],
        ["beta"],
    )
    assert found("nowhere/at/all") == found("\0") == found("x" * 5000) == []


def test_the_hub_is_searched_and_its_silence_is_said(monkeypatch):
    tools = {"tokenizer_config": {"chat_template": "{{ tools }}"}}
    entries = [
        {"id": "big/chat", "gated": "manual", "config": WRITES | tools, "safetensors": {"total": 8e9}},
        {"id": "big/encoder", "config": {"architectures": ["BertModel"]}},
        {"id": "big/eyes", "gated": False, "config": WRITES, "pipeline_tag": "image-text-to-text"},
    ]
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            # The client asks for other things too, and would keep a wrong answer in the user's cache.
            if urlsplit(self.path).path != "/api/models":
                return self.send_error(404)
            asked.append((parse_qs(urlsplit(self.path).query)["search"], self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(json.dumps(entries).encode())

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with on_loopback(Hub) as address:
        monkeypatch.setattr(constants, "ENDPOINT", address)
        found = search.on_the_hub("a & b", "hf_ours")

    assert asked == [(["a & b"], "Bearer hf_ours")]
    assert [(one.id, one.parameters, one.gated, one.takes_tools, one.takes_images) for one in found] == [
        ("big/chat", 8e9, True, True, False),
        ("big/eyes", None, False, False, True),
    ]
    with pytest.raises(TuneloftError, match=r"could not be searched \(no answer\)"):
        search.on_the_hub("a", None)


@pytest.mark.parametrize(
    ("kind", "gib", "parameters", "said"),
    [
        ("cuda", 24, 8e9, "Fits"),
        ("cuda", 16, 20.9e9, "Fits in 4 bits"),
        ("cuda", 16, 25.8e9, "Too large"),
        ("cpu", 16, 135e6, "Fits"),
        ("cpu", 16, 2e9, "Slow on a CPU"),
    ],
)
def test_a_model_is_said_to_fit_by_its_size(kind, gib, parameters, said):
    device = Device(kind=kind, name="", total_bytes=gib * 2**30, free_bytes=0)
    assert fit_of(search.ModelChoice("a/b", "b", parameters=parameters), device)[0] == said
