"""A run with `chat_template`: chat, scoring, exports and a further run all use the template that trained."""

import pytest
from export_tools import llama_cpp_folder, run_job
from worker_jobs import Job, evaluate, in_process

from tuneloft.protocol.chat import Question
from tuneloft.protocol.manifest import Manifest
from tuneloft.protocol.specs import ExportSpec

pytestmark = pytest.mark.slow

ASKED = [{"role": "user", "content": "Count."}]
# The model has no token for these markers, so they are added and trained.
PROMPT = "<start_of_turn>user\nCount.<end_of_turn>\n<start_of_turn>model\n"
SETTINGS = {"chat_template": "gemma3", "max_steps": 2}


@pytest.fixture(scope="module")
def job(whole_vocabulary_model, tmp_path_factory):
    return Job(tmp_path_factory.mktemp("run"), whole_vocabulary_model, **SETTINGS).train()


def prompt_and_stop(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    return text.removeprefix(tokenizer.bos_token), tokenizer.eos_token


def chat_prompt(result):
    from tuneloft.worker.generate.chat.prompts import prompts_for
    from tuneloft.worker.generate.chat.served import ServedModel

    model = ServedModel.of_run(result, tuned=True)
    [prompt] = prompts_for(Question(source=result, tuned=True, messages=ASKED), model)
    return model.tokenizer.decode(prompt.ids)


@pytest.mark.parametrize("format", ["adapter", "merged"])
def test_exports_carry_it(job, format, tmp_path):
    assert job.export(format, tmp_path / "out") == []
    assert in_process(prompt_and_stop, tmp_path / "out", shared="plain") == (PROMPT, "<end_of_turn>")


def test_a_gguf_and_its_modelfile_carry_it(job, tmp_path):
    spec = ExportSpec(source=job.folder.result, format="gguf", quantisation="f16")
    ending = in_process(
        run_job, tmp_path / "job", spec, {"TUNELOFT_LLAMA_CPP": str(llama_cpp_folder())}, None
    )
    checks = {check["name"]: check["passed"] for check in ending["result"]["checks"]}
    assert checks["Chat template"] and checks["Tokenizer"] and ending["result"]["verified"], ending
    modelfile = (tmp_path / "job" / "result" / "Modelfile").read_text()
    assert "<start_of_turn>model" in modelfile and "<|im_start|>assistant" not in modelfile


def test_chat_and_scoring_use_it(job, tmp_path):
    assert in_process(chat_prompt, job.folder.result, shared="plain").endswith(PROMPT)
    events = evaluate(job.folder.result, job.folder.path.parent / "rows.jsonl", tmp_path, answers=0)
    assert "finished" in events
    [template] = tmp_path.glob("home/cache/*/tokenizer/chat_template.jinja")
    assert template.read_text() == Manifest.load(job.folder.result).chat_template


def test_a_further_run_keeps_it(job, whole_vocabulary_model, tmp_path):
    further = Job(tmp_path, whole_vocabulary_model, start=job, **SETTINGS).train()
    assert further.ending == "finished"
    first, second = (Manifest.load(one.folder.result) for one in (job, further))
    assert (second.chat_template, second.token_ids) == (first.chat_template, first.token_ids)
    assert first.token_ids
