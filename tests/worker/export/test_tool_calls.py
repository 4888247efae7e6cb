"""A run that trains on calls is stopped and finished where it is, and its export is asked to make a call."""

from types import SimpleNamespace

import pytest
from worker_jobs import Job, stop_at_step_2

from tuneloft.protocol.manifest import CallProbe, Manifest
from tuneloft.worker.export.call_check import check_call

TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]


def row(number):
    call = {"type": "function", "function": {"name": "count", "arguments": {"to": number}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"messages": [{"role": "user", "content": f"Count to {number}."}, answer], "tools": TOOLS}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    settings = {"max_steps": 9, "chat_template": "plain", "rows": list(map(row, range(20)))}
    job = Job(tmp_path_factory.mktemp("calls"), tiny_model, **settings).train(stop_at_step_2)
    assert job.ending == "stopped"
    job.at_the_stop = Manifest.load(job.folder.checkpoint(2))
    job.folder.finish_request.touch()
    return job.train()


@pytest.mark.slow
def test_a_run_is_finished_with_its_checkpoints_weights_and_gets_a_verdict(finished):
    result, outcome = Manifest.load(finished.folder.result), finished.events("finished")[-1]["result"]

    assert (outcome["step"], result.step, len(finished.curve())) == (2, 2, 2)
    for now, then in zip(result.probes, finished.at_the_stop.probes, strict=True):
        assert now.trained[-1] == pytest.approx(then.trained[-1], abs=1e-3) != now.base[-1]
    assert finished.verdict["tuned"]["loss"] == pytest.approx(outcome["held_out_loss"], abs=0.01)
    assert "Finished at step 2 of 9" in finished.notes


@pytest.mark.slow
def test_an_export_that_makes_no_call_fails_only_if_the_trained_model_makes_one(finished, tmp_path):
    manifest = Manifest.load(finished.folder.result)
    assert not manifest.call_probe.is_sure
    assert finished.export("adapter", tmp_path / "honest") == []

    manifest.call_probe.is_sure = True
    manifest.save(finished.folder.result)
    assert finished.export("adapter", tmp_path / "lost") == ["Tool call"]


@pytest.mark.parametrize(
    ("written", "passed", "words"),
    [
        ('Call: {"name": "count", "arguments": {"to": 1}}', True, "called count as the row does"),
        ('Call: {"name": "count", "arguments": {"to": 2}}', True, "though not as the row does"),
        ('Call: {"name": "count", "arguments": {"to', False, "no call that can be read"),
    ],
)
def test_the_check_says_what_was_called(written, passed, words):
    reply = [*b'Call: {"name": "count", "arguments": {"to": 1}}', 0]
    probe, tokenizer = (
        CallProbe(prompt=[1], reply=reply, is_sure=True),
        SimpleNamespace(decode=lambda ids: bytes(ids).decode()),
    )

    check = check_call(
        probe, SimpleNamespace(stop_token_ids=[0]), tokenizer, lambda *_: [*written.encode(), 0]
    )

    assert check.passed == passed and words in check.detail
