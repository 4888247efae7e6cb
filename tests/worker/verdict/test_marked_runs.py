"""Right and wrong in real jobs: labels, graders, and every turn of a talk with tools."""

import json

import pytest
import worker_jobs
from loopback_model import LoopbackModel
from worker_jobs import Job

from tuneloft.protocol.verdict import Verdict, answered_rows

pytestmark = pytest.mark.slow
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def talk(n):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": n}}}
    turns = [
        {"role": "user", "content": f"Hello, I am {n}."},
        {"role": "assistant", "content": "Hi."},
        {"role": "user", "content": f"Add {n}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "Done."},
    ]
    return {"messages": turns, "tools": TOOLS}


def test_labels_and_graders_in_a_run_and_on_another_dataset(tmp_path, tiny_model):
    names = ["cat", "dog", "bird"]
    rows = [{"prompt": f"Pet {n}", "completion": names[n % 3], "age": n} for n in range(48)]
    graders = [
        {"name": "years", "code": "def years(age, completion_ids): return map(int, age)"},
        {"name": "broken", "code": "def broken(colour): return colour"},
    ]
    with LoopbackModel(lambda asked: "Score: 6\nBetter: tie") as server:
        graders.append({"name": "kind", "rubric": "Kind.", "url": server.url, "model": "big"})
        settings = {"holdout": 0.25, "verdict_answers": 12, "train_on": "everything", "graders": graders}
        job = Job(tmp_path, tiny_model, rows=rows, **settings).train()
        (tmp_path / "other").mkdir()
        (tmp_path / "other.jsonl").write_text(json.dumps({"prompt": "Pet", "completion": "cat", "age": 7}))
        events = worker_jobs.evaluate(job.folder.result, tmp_path / "other.jsonl", tmp_path / "other")

    verdict, answered = Verdict(**job.verdict), answered_rows(job.folder.path)
    assert verdict.labels == sorted(names) == events["finished"][0]["result"]["labels"]
    assert verdict.right + verdict.wrong == sum(cell.rows for cell in verdict.tuned.labels.confusion) == 12
    assert verdict.sentence.startswith(f"{verdict.tuned.accuracy:.0%} of answers are right")
    for row in answered:
        assert row.tuned.graders == {"years": int(row.messages[-1]["content"][4:]), "kind": 0.6}
        assert (row.label, row.preferred) == (row.reference, {"kind": "tie"})
    assert any("`colour`, which is not given" in warning for warning in verdict.warnings)
    assert "In a try on row" in job.notes and f"127.0.0.1:{server.server_port}" in job.notes
    assert events["finished"][0]["result"]["tuned"]["graders"] == {"years": 7, "kind": 0.6}


def test_every_turn_of_a_talk_with_tools_is_answered(tmp_path, tiny_model):
    settings = {"holdout": 0.25, "verdict_answers": 2, "chat_template": "qwen2.5", "max_steps": 1}
    job = Job(tmp_path, tiny_model, rows=list(map(talk, range(12))), **settings).train()

    verdict, rows = Verdict(**job.verdict), answered_rows(job.folder.path)
    assert (verdict.measure, verdict.answered, verdict.tuned.call_match) == ("call_match", 6, 0)
    assert "6 of the 9 assistant turns" in verdict.coverage and "due in 2 of them" in verdict.coverage
    assert sorted((row.turn, len(row.messages), len(row.calls)) for row in rows[2:]) == [
        *[(1, 1, 0)] * 2,
        *[(3, 5, 0)] * 2,
    ]
    for row in rows[:2]:
        assert (row.turn, row.tuned.right, row.tools[0]["function"]["name"]) == (2, False, "add")
        assert row.messages[-1]["content"] == f"Add {row.calls[0].arguments['a']}."
        assert row.reference.startswith("<tool_call>")


def test_plain_text_is_continued_for_its_graders(tmp_path, tiny_model):
    rows = [{"text": f"Story {n} begins here and then it ends."} for n in range(12)]
    settings = {"holdout": 0.25, "verdict_answers": 3, "graders": ["length"], "max_steps": 1}
    job = Job(tmp_path, tiny_model, rows=rows, **settings).train()

    answered = answered_rows(job.folder.path)
    assert {f"{row.messages[0]['content']} {row.reference}" for row in answered} <= {r["text"] for r in rows}
    mean = sum(200 / (200 + len(row.tuned.text)) for row in answered) / 3
    assert job.verdict["tuned"]["graders"] == {"length": pytest.approx(mean)}


def test_a_judge_rewards_grpo_and_a_grader_only_measures(tmp_path, tiny_model):
    settings = {"num_generations": 2, "max_completion_length": 4, "max_steps": 1, "verdict_answers": 2}
    with LoopbackModel(lambda asked: "Score: 8") as server:
        rewards = [{"name": "kind", "rubric": "Kind.", "url": server.url, "model": "big", "weight": 2}]
        job = Job(tmp_path, tiny_model, rewards=rewards, graders=["valid_json"], **settings).train()

    assert job.curve("reward") == [pytest.approx(1.6)]
    assert (job.verdict["measure"], job.verdict["tuned"]["reward"]) == ("reward", 1.6)
    assert job.verdict["tuned"]["graders"] == {"valid_json": 0}
