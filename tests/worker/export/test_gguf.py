"""A GGUF is the trained model under the real llama.cpp and Ollama, and a damaged one fails its checks."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest
from export_tools import folder_of, llama_cpp_folder, run_job
from worker_jobs import Job, in_process

from tuneloft.protocol.manifest import Manifest
from tuneloft.protocol.specs import ExportSpec

pytestmark = pytest.mark.slow
# Every character that means something to a Modelfile or to a Go template.
SYSTEM = 'Count """aloud""" \\ {"as": "JSON"}} -}}\nPARAMETER stop "1"'


@pytest.fixture(scope="module")
def trained(tmp_path_factory, whole_vocabulary_model):
    llama_cpp_folder()
    settings = {"special_tokens": ["<n>"], "system": SYSTEM, "prompt": "{prompt}", "answer": "{completion}"}
    quick = {"verdict_answers": 0, "sample_answers": 0, "checkpoint_steps": 6, "keep_checkpoints": 2}
    job = Job(
        tmp_path_factory.mktemp("gguf"), whole_vocabulary_model, max_steps=8, **settings, **quick
    ).train()
    assert job.ending == "finished"
    return job


def export(path, source, change=None, **options):
    spec = ExportSpec(source=source, **{"format": "gguf", **options})
    return in_process(run_job, path, spec, {"TUNELOFT_LLAMA_CPP": str(llama_cpp_folder())}, change)


def failures(ending):
    print(*ending["result"]["checks"], sep="\n")
    return [check["name"] for check in ending["result"]["checks"] if not check["passed"]]


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "job"
    return path / "result", export(path, trained.folder.checkpoints / "step-6", quantisation="Q8_0")


def test_a_checkpoint_becomes_a_gguf_that_passes_every_check(exported):
    out, ending = exported

    assert failures(ending) == []
    report = ending["result"]
    assert (report["verified"], report["step"], report["quantisation"]) == (True, 6, "Q8_0")
    assert "of the way from the base" in json.dumps(report)
    assert sorted(path.name for path in out.iterdir()) == ["Modelfile", "README.md", "model-Q8_0.gguf"]
    assert not (out.parent / "work").exists()


def damage_before_converting():
    """Three damages in one, since a conversion is slow. Each has checks of its own."""
    from safetensors.torch import load_file, save_file

    from tuneloft.worker.export.gguf import GgufExport

    fit = GgufExport._fit_for_the_converter

    def fit_and_damage(self, merged, base):
        fit(self, merged, base)
        weights = {name: tensor.clone() for name, tensor in load_file(merged / "model.safetensors").items()}
        unmerged = {
            name: tensor for name, tensor in load_file(base / "model.safetensors").items() if "proj" in name
        }
        save_file(weights | unmerged, merged / "model.safetensors")
        (merged / "chat_template.jinja").unlink()
        for path in base.glob("tokenizer*"):
            shutil.copyfile(path, merged / path.name)

    GgufExport._fit_for_the_converter = fit_and_damage


def test_an_unmerged_adapter_a_lost_template_and_dropped_tokens_each_fail_a_check(trained, tmp_path):
    ending = export(tmp_path / "job", trained.folder.result, damage_before_converting, quantisation="f16")

    assert failures(ending) == [
        "Tokenizer",
        "Chat template",
        "Matches the trained model",
        "Differs from the base model",
    ]
    assert not ending["result"]["verified"]


def check_again(source, model, work):
    from tuneloft.models.llama_cpp import require_llama_cpp
    from tuneloft.worker.export.gguf import GgufExport

    os.environ["TUNELOFT_LLAMA_CPP"] = str(llama_cpp_folder())
    checks = GgufExport(require_llama_cpp(), source, "Q8_0", work, model.parent, lambda *_: None).finish()
    return [check.name for check in checks if not check.passed]


def test_a_gguf_that_is_cut_short_does_not_load(trained, exported, tmp_path):
    model = tmp_path / "model-Q8_0.gguf"
    model.write_bytes((exported[0] / model.name).read_bytes()[:-5000])

    assert in_process(check_again, trained.folder.result, model, tmp_path) == ["Loads"]


def with_server(model, work, action):
    from transformers import AutoTokenizer

    from tuneloft.worker.export.llama_server import serving

    with serving(llama_cpp_folder() / "llama-server", model, work / "log") as server:
        return action(server, AutoTokenizer.from_pretrained(work / "source"))


def stop_at_an_ordinary_token(manifest, server, tokenizer):
    from tuneloft.worker.export.gguf_checks import check_stops

    return check_stops(server, manifest.model_copy(update={"stop_token_ids": [1000]}), tokenizer)


def be_sure_of_every_row(manifest, server, tokenizer):
    from tuneloft.worker.export.gguf_checks import check_stops

    for probe in manifest.probes:
        probe.trained = [[0.0] * len(tokens) for tokens in probe.candidates]
    return check_stops(server, manifest, tokenizer)


@pytest.mark.parametrize(
    ("training", "detail"),
    [(stop_at_an_ordinary_token, "runs on past"), (be_sure_of_every_row, "ended 0 of")],
)
def test_a_gguf_that_does_not_stop_where_training_did_fails(trained, exported, tmp_path, training, detail):
    (tmp_path / "source").symlink_to(trained.folder.result)
    action = partial(training, Manifest.load(trained.folder.result))

    check = in_process(with_server, exported[0] / "model-Q8_0.gguf", tmp_path, action)

    assert not check.passed
    assert detail in check.detail


def compare_halves_of_characters(server, tokenizer):
    ids = tokenizer.encode("Count 𠜎")
    assert tokenizer.decode(ids[-1]) == "\ufffd"
    return server.logits(ids[:-1], ids[-2:], tokenizer.eos_token_id)


def test_tokens_that_are_half_a_character_can_be_compared(trained, exported, tmp_path):
    (tmp_path / "source").symlink_to(trained.folder.result)

    first, second = in_process(
        with_server, exported[0] / "model-Q8_0.gguf", tmp_path, compare_halves_of_characters
    )

    assert 0 < abs(first - second) < 20


def fill_the_disk():
    usage = shutil.disk_usage("/")._replace(free=2**20)
    shutil.disk_usage = lambda _: usage


@pytest.mark.parametrize("format", ["adapter", "merged", "gguf"])
def test_a_full_disk_is_refused_before_anything_is_written(trained, tmp_path, format):
    ending = export(tmp_path / "job", trained.folder.result, fill_the_disk, format=format)

    assert "has 1.0 MiB free" in ending["message"]
    assert sorted(path.name for path in (tmp_path / "job").iterdir()) == ["events.jsonl", "job.json"]


def test_a_checkpoints_adapter_leaves_the_optimizer_and_the_rows_behind(trained, tmp_path):
    from tuneloft.worker.export.writing import write_export

    write_export(trained.folder.checkpoints / "step-6", None, "adapter", tmp_path, lambda *_: None)

    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        "chat_template.jinja",
        "tokenizer.json",
        "tokenizer_config.json",
    ]


def test_the_card_has_the_verdict_and_no_local_path(trained):
    from tuneloft.worker.export.model_card import model_card

    manifest = Manifest.load(trained.folder.result)
    paths = {"dataset": "/home/ada/clients/rows.csv", "eval_dataset": "org/set"}
    manifest.recipe = manifest.recipe.model_copy(update=paths)

    for card in (
        model_card(manifest, "adapter"),
        model_card(manifest, "merged"),
        model_card(manifest, "gguf", "f16"),
    ):
        assert manifest.verdict.sentence in card
        assert manifest.data_checksum in card
        assert "dataset: rows.csv" in card
        assert "eval_dataset: org/set" in card
        assert "ollama create tuned -f Modelfile" in card
        assert "/home/ada" not in card
        assert str(trained.model.parent) not in card


@pytest.fixture
def ollama(tmp_path, exported):
    program = folder_of("ollama") / "ollama"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen([program, "serve"], env=environment)
    try:
        with httpx.Client(base_url=f"http://{address}", timeout=120, trust_env=False) as client:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.05)
            create = [program, "create", "tuned", "-f", "Modelfile"]
            subprocess.run(create, cwd=exported[0], env=environment, check=True)
            yield client
    finally:
        server.terminate()
        server.wait()


def training_prompts(source, conversations):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)
    return [(text, len(tokenizer.encode(text, add_special_tokens=False))) for text in texts]


def test_ollama_prompts_the_model_as_training_did(trained, ollama):
    question, answer = (
        {"role": "user", "content": "Count {{ .System }}"},
        {"role": "assistant", "content": "<n> 1"},
    )
    own, other = ({"role": "system", "content": text} for text in (SYSTEM, "Be brief."))
    sent = [[question], [other, question], [question, answer, question]]
    trained_on = [[own, question], [other, question], [own, question, answer, question]]

    for messages, (text, length) in zip(
        sent, in_process(training_prompts, trained.folder.result, trained_on), strict=True
    ):
        request = {
            "model": "tuned",
            "messages": messages,
            "stream": False,
            "options": {"num_predict": 1, "num_thread": 1},
        }
        rendered = ollama.post("/api/chat", json={**request, "_debug_render_only": True}).json()
        assert rendered["_debug_info"]["rendered_template"] == text
        assert ollama.post("/api/chat", json=request).json()["prompt_eval_count"] == length


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'As in "Zürich" <old>.'},
        "unit": {"type": "string", "enum": ["C", "F"]},
    },
    "required": ["city", "unit"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Asks.", "parameters": PARAMETERS}}
    for name in ("weather", "climate")
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Bern", "days": 3}}}
WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "2 C"},
    {"role": "tool", "content": "3 C"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Sure?"},
]


def templates_with_tools(source):
    """Where Ollama can carry tools: the Go template, and conversations with training's prompts."""
    from transformers import AutoTokenizer

    from tuneloft.recipe.chat_templates import template_text
    from tuneloft.worker.export.ollama import find_frame

    found, tokenizer = {}, AutoTokenizer.from_pretrained(source)
    for name in ("qwen2.5", "qwen3", "plain", "llama3.1", "qwen3.5_think", "gemma3"):
        tokenizer.chat_template = template_text(name)
        frame, options = find_frame(tokenizer, ""), {"add_generation_prompt": True, "tokenize": False}
        if not frame.tools:
            continue
        # Llama makes one call at a time.
        whole = WITH_TOOLS
        if name == "llama3.1":
            whole = [*whole[:2], whole[2] | {"tool_calls": [CALL]}, *whole[4:]]
        conversations = [whole[:2], whole[:-2], whole]
        prompts = tokenizer.apply_chat_template(conversations, TOOLS, **options)
        found[name] = frame.go_template(), list(zip(conversations, prompts, strict=True))
    return found


def test_ollama_lists_tools_and_repeats_calls_as_training_did(trained, ollama):
    found = in_process(templates_with_tools, trained.folder.result)

    assert list(found) == ["qwen2.5", "qwen3", "plain", "llama3.1"]
    for template, prompts in found.values():
        made = {"model": "calls", "from": "tuned", "template": template, "stream": False}
        ollama.post("/api/create", json=made).raise_for_status()
        for messages, prompt in prompts:
            request = {"model": "calls", "messages": messages, "tools": TOOLS, "_debug_render_only": True}
            rendered = ollama.post("/api/chat", json=request).json()["_debug_info"]["rendered_template"]
            assert rendered == prompt


def check_with_template(name, thinking, model, source, work):
    from transformers import AutoTokenizer

    from tuneloft.worker.export import gguf_checks, llama_server, ollama
    from tuneloft.worker.export.gguf import as_in_training

    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    (work / "template.jinja").write_text(as_in_training(template, thinking))
    llama_server.thread_options = lambda _: [
        "--threads",
        "1",
        "--chat-template-file",
        work / "template.jinja",
    ]
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = "{%- set enable_thinking = false %}" * (thinking is False) + template
    with llama_server.serving(llama_cpp_folder() / "llama-server", model, work / "log") as server:
        return gguf_checks.check_prompts(
            server, Manifest.load(source), tokenizer, ollama.find_frame(tokenizer, "")
        )


@pytest.mark.parametrize(("name", "thinking"), [("qwen3", False), ("llama3_1", None)])
def test_llama_server_cannot_change_the_thinking_mode_or_the_date(
    trained, exported, tmp_path, name, thinking
):
    model = exported[0] / "model-Q8_0.gguf"

    checks = in_process(check_with_template, name, thinking, model, trained.folder.result, tmp_path)

    assert [check.detail for check in checks if not check.passed or "except" in check.detail] == []
