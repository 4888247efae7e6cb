"""Real jobs notice another model in their base's folder before they use it."""

import shutil

import pytest
from worker_jobs import Job, evaluate, in_process, stop_at_step_2

from tuneloft.errors import InputError
from tuneloft.protocol.chat import Question


def chat(source):
    from tuneloft.worker.generate.chat import ChatSession

    question = Question(source=source, tuned=True, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    return list(ChatSession().answer(question))


@pytest.mark.slow
def test_resuming_chatting_scoring_and_training_further_refuse_other_weights(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights, changed = model / "model.safetensors", "its weights have changed"

    def swap():
        content = (tiny_model / weights.name).read_bytes()
        weights.write_bytes(content[:-64] + bytes(64))

    job = Job(tmp_path / "first", model, max_steps=3, holdout=0).train(stop_at_step_2)
    swap()
    assert changed in job.train().ending
    model.rename(tmp_path / "moved")
    assert "base model is no longer in" in job.train().ending
    shutil.copytree(tiny_model, model)
    assert job.train().ending == "finished"

    swap()
    with pytest.raises(InputError, match=changed):
        in_process(chat, job.folder.result, shared="plain")
    scored = evaluate(job.folder.result, tmp_path / "first/rows.jsonl", tmp_path / "scoring")
    assert changed in scored["failed"][0]["message"]
    assert changed in Job(tmp_path / "further", model, start=job).train().ending
