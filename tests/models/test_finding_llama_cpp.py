"""Finding and fetching llama.cpp, and saying before training what it can convert."""

import io
import json
import shutil
import tarfile
import zipfile
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler

import pyarrow
import pytest
from export_tools import llama_cpp_folder, on_loopback

from tuneloft.errors import InputError, TuneloftError
from tuneloft.models import llama_cpp
from tuneloft.service.doctor import check_llama_cpp
from tuneloft.worker.export.support import PINNED_ARCHITECTURES, supported_exports, text_architectures

PROGRAM = b"#!/bin/sh\n"


@pytest.fixture
def bare(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("TUNELOFT_LLAMA_CPP", raising=False)


def install(folder, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or llama_cpp.PROGRAMS.values():
        (folder / name).write_bytes(PROGRAM)
        (folder / name).chmod(0o755)


def test_without_llama_cpp_the_user_is_told_how_to_get_it(bare, tmp_path):
    install(tmp_path / "bin", ["llama-server", "llama-quantize"])

    with pytest.raises(InputError, match=r"convert_hf_to_gguf\.py.*TUNELOFT_LLAMA_CPP"):
        llama_cpp.require_llama_cpp()
    assert check_llama_cpp().status == "warning"


def test_the_setting_comes_before_the_path_and_may_name_a_built_checkout(bare, tmp_path, monkeypatch):
    install(tmp_path / "bin")
    assert check_llama_cpp().message == "Found on the PATH."
    monkeypatch.setenv("TUNELOFT_LLAMA_CPP", str(tmp_path / "checkout"))
    install(tmp_path / "checkout", ["convert_hf_to_gguf.py"])
    with pytest.raises(InputError, match="does not hold all of"):
        llama_cpp.find_llama_cpp()

    install(tmp_path / "checkout/build/bin", ["llama-server", "llama-quantize"])

    assert llama_cpp.find_llama_cpp().server == tmp_path / "checkout/build/bin/llama-server"


def conda_package():
    def packed(files):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(content), 0o755
                tar.addfile(entry, io.BytesIO(content))
        return pyarrow.compress(archive.getvalue(), "zstd", asbytes=True)

    programs = {f"bin/{name}": PROGRAM for name in llama_cpp.PROGRAMS.values()}
    info = {
        "info/index.json": {"name": "llama.cpp", "version": "1", "build": "0", "build_number": 0},
        "info/paths.json": {
            "paths_version": 1,
            "paths": [{"_path": name, "path_type": "hardlink"} for name in programs],
        },
    }
    package = io.BytesIO()
    with zipfile.ZipFile(package, "w") as archive:
        archive.writestr("metadata.json", '{"conda_pkg_format_version": 2}')
        archive.writestr(
            "info-llama.cpp-1-0.tar.zst", packed({name: json.dumps(v).encode() for name, v in info.items()})
        )
        archive.writestr("pkg-llama.cpp-1-0.tar.zst", packed(programs))
    return package.getvalue()


def test_a_fetch_installs_only_the_pinned_bytes(bare, tmp_path, monkeypatch):
    package, served = conda_package(), tmp_path / "channel/linux-64/llama.cpp-1-0.conda"
    pin = llama_cpp.Package("llama.cpp-1-0", len(package), sha256(package).hexdigest())
    monkeypatch.setattr(llama_cpp, "PACKAGES", [pin])
    monkeypatch.setattr(llama_cpp, "can_fetch", lambda: True)
    served.parent.mkdir(parents=True)
    reports = []

    with on_loopback(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as address:
        monkeypatch.setenv("TUNELOFT_CONDA_CHANNEL", f"{address}/channel")
        with pytest.raises(TuneloftError, match="404"):
            llama_cpp.fetch_llama_cpp(print)
        served.write_bytes(package + b"\0")
        with pytest.raises(TuneloftError, match="hash"):
            llama_cpp.fetch_llama_cpp(print)
        assert llama_cpp.find_llama_cpp() is None

        served.write_bytes(package)
        fetched = llama_cpp.fetch_llama_cpp(lambda *report: reports.append(report))

    assert fetched == llama_cpp.find_llama_cpp() == llama_cpp.fetch_llama_cpp(print)
    assert fetched.server.read_bytes() == PROGRAM
    assert reports[-1][1] == len(package)
    assert check_llama_cpp().status == "ok"


@pytest.mark.parametrize(
    ("method", "config", "offered", "reason"),
    [
        ("lora", {}, ["adapter", "merged", "gguf"], ""),
        ("full", {}, ["merged", "gguf"], "no adapter"),
        ("qlora", {"quantization_config": {"bits": 4}}, ["adapter"], "stored quantised"),
        ("qlora", {"quantization_config": {"quant_method": "mxfp4"}}, ["adapter", "merged", "gguf"], ""),
        (
            "lora",
            {"architectures": ["Gemma4ForConditionalGeneration"]},
            ["adapter", "merged"],
            "splits",
        ),
        ("lora", {"architectures": ["NovelForCausalLM"]}, ["adapter", "merged"], "NovelForCausalLM"),
        ("lora", {"architectures": ["Gemma3ForConditionalGeneration"]}, ["adapter", "merged", "gguf"], ""),
    ],
)
def test_what_a_model_supports_is_known_without_llama_cpp(bare, tmp_path, method, config, offered, reason):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"], **config}))

    formats, limits = supported_exports(method, tmp_path, tmp_path)

    assert formats == offered
    assert limits.keys() == {"adapter", "merged", "gguf"} - set(offered)
    assert all(reason in why for why in limits.values())


def test_a_tokenizer_that_the_converter_would_refuse_is_known_before_training(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELOFT_LLAMA_CPP", str(llama_cpp_folder()))
    shutil.copyfile(smol / "tokenizer.json", tmp_path / "tokenizer.json")
    assert supported_exports("lora", smol, tmp_path)[1] == {}

    tokenizer = json.loads((smol / "tokenizer.json").read_bytes())
    (tmp_path / "tokenizer.json").write_text(json.dumps({**tokenizer, "normalizer": {"type": "Lowercase"}}))

    assert "tokenizer" in supported_exports("lora", smol, tmp_path)[1]["gguf"]


def test_every_pinned_architecture_is_one_that_the_converter_registers():
    source = (llama_cpp_folder() / "convert_hf_to_gguf.py").read_text()

    assert set(PINNED_ARCHITECTURES.read_text().split()) == text_architectures(source)


@pytest.mark.parametrize("has_converter", [False, True])
def test_no_gguf_is_offered_where_the_converter_would_take_only_the_vision_tower(
    has_converter, smol, request, tmp_path, monkeypatch
):
    if has_converter:
        monkeypatch.setenv("TUNELOFT_LLAMA_CPP", str(llama_cpp_folder()))
    else:
        request.getfixturevalue("bare")

    def limits(**text_config):
        config = {"architectures": ["Idefics3ForConditionalGeneration"], "text_config": text_config}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return supported_exports("lora", tmp_path, smol)[1]

    assert "does not convert Idefics3" in limits(model_type="llama")["gguf"]
    assert limits(architectures=["VLlama3ForCausalLM"]) == {}
