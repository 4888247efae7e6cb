"""A local teacher's reply is read in the form of its own chat template."""

import shutil
from functools import partial

import pytest
from export_tools import run_job
from teaching import Writing
from transformers import AutoTokenizer
from worker_jobs import in_process

from tuneloft.data.tokens.chat_template import ChatTemplate
from tuneloft.recipe.chat_templates import template_text

QUESTION = {"role": "user", "content": "Weather?"}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"city": "Oslo"}}}


class Script:
    """A constraint that leaves the model one token each time."""

    def __init__(self, ids):
        self.ids = list(ids)

    def compute_logit_bias(self):
        return bytes(self.ids[0]) + b"\1"

    def consume_token(self, token):
        self.ids.pop(0)


def dictate(ids):
    from tuneloft.worker.generate.scheduler import BatchScheduler

    submit = BatchScheduler.submit

    def submit_with_the_script(self, request):
        vars(request)["constraint"] = Script(ids)
        submit(self, request)

    BatchScheduler.submit = submit_with_the_script


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("gptoss", {"content": "Rain.", "reasoning_content": "It is autumn."}),
        ("qwen2.5", {"content": "", "tool_calls": [CALL]}),
    ],
    ids=["reasoning", "call"],
)
def test_no_marker_of_the_teachers_gets_into_a_row(tmp_path, tiny_model, template, answer):
    teacher, answer = shutil.copytree(tiny_model, tmp_path / "teacher"), {"role": "assistant", **answer}
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.chat_template = template_text(template)
    tokenizer.save_pretrained(teacher)
    [turn] = ChatTemplate(tokenizer).turns([QUESTION, answer], TOOLS)
    ids = tokenizer.encode(turn.reply.removesuffix(turn.stop) + tokenizer.eos_token, add_special_tokens=False)
    job = Writing(tmp_path, [{"messages": [QUESTION], "tools": TOOLS}])

    ending = in_process(
        run_job, job.folder.path, job.spec(str(teacher), max_tokens=80), {}, partial(dictate, ids)
    )

    assert "result" in ending, ending
    assert job.rows[0]["messages"] == [QUESTION, answer]
