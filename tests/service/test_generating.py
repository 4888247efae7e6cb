"""Generations through the queue, the command and the API, with the real worker and a teacher on loopback."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import stand_ins
import yaml
from loopback_model import LoopbackModel
from studio_process import environment_for
from teaching import MANUAL, echo, echoed, exchanges, pairs, prompts, read_rows, times_asked, write_rows

from tuneloft.errors import ConflictError
from tuneloft.recipe import RecipeError
from tuneloft.recipe.generation import GenerationSettings, parse_generation, read_generation
from tuneloft.service import generating, records, runs, storage
from tuneloft.store.tables import Dataset

PAGE = Path(__file__).parents[2] / "docs" / "generating.md"


def values_for(source, server, **more):
    return {"source": str(source), "make": "answers", "teacher": {"url": server.url, "model": "big"}, **more}


def write_spec(folder, values):
    (folder / "spec.yaml").write_text(yaml.safe_dump(values))
    return folder / "spec.yaml"


def test_after_a_kill_and_a_stop_it_goes_on_and_makes_a_dataset(queue, tmp_path):
    store, holds = queue.store, {"Q10": threading.Event(), "Q20": threading.Event()}

    def answer(asked):
        if asked.prompt in holds and times_asked(server)[asked.prompt] == 1:
            holds[asked.prompt].wait(60)
        return echo(asked)

    with LoopbackModel(answer) as server:
        source = write_rows(tmp_path / "tickets.jsonl", prompts(30))
        settings = parse_generation(values_for(source, server, concurrency=1))
        job = generating.start_generation(store, settings)
        assert generating.start_generation(store, settings).id == job.id
        job = queue.until(
            job, lambda job: "Q10" in times_asked(server) and (job.progress or {}).get("done") == 10
        )
        assert job.progress == {"stage": "Asking big", "done": 10, "total": 30}
        os.kill(job.pid, signal.SIGKILL)

        queue.until(job, lambda _: "Q20" in times_asked(server))
        generating.stop_generation(store, job.id)
        job = queue.until(job)
        assert (job.status, generating.report_of(store, job).rows) == ("stopped", 20)
        job = queue.until(generating.resume_generation(store, job.id))
        for hold in holds.values():
            hold.set()

    assert exchanges(read_rows(generating.rows_of(store, job))) == echoed(30)
    assert {prompt for prompt, times in times_asked(server).items() if times > 1} == set(holds)
    storage.free(store, f"generation:{job.id}")
    assert not store.folder(job).path.exists()
    made = records.get(store, Dataset, job.result_id)
    assert (made.name, made.table.rows, made.table.teachers) == ("tickets-answers.jsonl", 30, ["big"])
    queue.dataset = made
    assert queue.finished().dataset_name == made.name


def test_the_command_tries_five_and_then_writes_a_folders_questions(tuneloft, tmp_path):
    (tmp_path / "manuals").mkdir()
    (tmp_path / "manuals" / "kitchen.md").write_text(MANUAL)
    (tmp_path / "manuals" / "more.md").write_text("".join(f"# Part {n}\n\nText {n}\n\n" for n in range(6)))
    with LoopbackModel(lambda asked: pairs(f"What of {asked.prompt[-8:]}?")) as server:
        spec = write_spec(tmp_path, values_for("manuals/", server, make="questions"))
        tried = tuneloft("data", "generate", spec, "--try")
        status, out, err = tuneloft("data", "generate", spec, "--out", tmp_path / "rows.jsonl")

    assert (tried[0], status) == (0, 0), err
    assert tried[1].count("user: What of") == 5 and "The whole will give about 8 rows" in tried[1]
    assert f"goes to 127.0.0.1:{server.server_port}." in err
    assert "big wrote 8 rows, for 120 tokens." in out
    assert len(server.asked) == 8
    files = [row["source_file"] for row in read_rows(tmp_path / "rows.jsonl")]
    assert files == ["kitchen.md"] * 2 + ["more.md"] * 6


def test_the_api_writes_rows_and_keys_reach_their_host_and_no_file(stand_in_studio, tmp_path):
    client, home = stand_in_studio.client, stand_in_studio.home
    source = write_rows(tmp_path / "asked.jsonl", prompts(3))
    with LoopbackModel(echo) as saved, LoopbackModel(echo) as other:
        client.put("/api/endpoint-key", json={"url": saved.url, "key": "saved-secret"}).raise_for_status()
        has = [client.get("/api/endpoint-key", params={"url": one.url}).json() for one in (saved, other)]
        job = client.post("/api/generations?wait=true", json=values_for(source, saved)).json()
        # The server launches this worker too, and has no such variable.
        command = [*stand_ins.COMMAND, "data", "generate", write_spec(tmp_path, values_for(source, other))]
        subprocess.run(command, env=environment_for(home, TEACHER_API_KEY="typed-secret"), check=True)

    assert has == [{"saved": True}, {"saved": False}]
    assert {asked.headers["authorization"] for asked in saved.asked} == {"Bearer saved-secret"}
    assert {asked.headers["authorization"] for asked in other.asked} == {"Bearer typed-secret"}
    assert (job["host"], job["report"]["rows"]) == (f"127.0.0.1:{saved.server_port}", 3)
    rows = client.get(f"/api/generations/{job['id']}/download").text.splitlines()
    assert exchanges(map(json.loads, rows)) == echoed(3)
    assert "Model-written: it has rows by big." in client.get(f"/datasets/{job['result_id']}").text
    assert "Replies of big" in client.get("/storage").text
    holders = [path for path in home.rglob("*") if path.is_file() and b"-secret" in path.read_bytes()]
    assert [path.read_text() for path in holders] == ["saved-secret"]
    assert client.delete(f"/api/generations/{job['id']}").status_code == 204
    assert client.get(f"/api/generations/{job['id']}").status_code == 404


def test_a_lent_key_is_forgotten_when_the_source_cannot_be_read(queue, tmp_path):
    (tmp_path / "broken.parquet").write_bytes(b"PAR1 and no more")
    with LoopbackModel(echo) as server:
        settings = parse_generation(values_for(tmp_path / "broken.parquet", server))
        job = generating.start_generation(queue.store, settings, key="typed-secret")
        assert len(list(queue.store.home.root.glob("endpoint-key-*"))) == 1

        assert queue.until(job).status == "failed"

    assert list(queue.store.home.root.glob("endpoint-key-*")) == []


def test_deleting_the_source_of_a_stopped_generation_says_what_it_costs(queue):
    settings = parse_generation({"source": queue.dataset.id, "make": "answers", "teacher": "some/model"})
    generating.stop_generation(queue.store, generating.start_generation(queue.store, settings).id)

    removal = storage.removal_of(queue.store, f"dataset:{queue.dataset.id}")

    assert "source of 1 unfinished generation, which cannot go on without it." in removal.consequence


def test_a_run_teaches_once_it_has_finished_and_is_kept_meanwhile(queue):
    settings = parse_generation(
        {"source": queue.dataset.id, "make": "answers", "teacher": {"model": "first"}}
    )
    run = queue.start(name="first")
    with pytest.raises(ConflictError, match="Only a finished run"):
        generating.start_generation(queue.store, settings)
    queue.until(run)

    job = generating.start_generation(queue.store, settings)

    assert (job.teacher_run_id, job.settings.teacher.model) == (run.id, run.id)
    with pytest.raises(ConflictError, match="first is being used as a teacher"):
        runs.delete_run(queue.store, run.id)


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"make": None}, "make", "This is required"),
        ({"max_row": 3}, "max_row", "Did you mean max_rows?"),
        ({"teacher": {"url": "localhost:1", "model": "big"}}, "teacher", "url: Give an address"),
        ({"teacher": {"model": "big", "api_key": "secret"}}, "teacher", "A key does not go here"),
        ({"teacher": "llama3"}, "teacher", "no run, folder or Hub id"),
        ({"keep": "pairs"}, "keep", "This needs graders"),
        (
            {"graders": ["valid_json"], "temperature": 0},
            "temperature",
            "every answer to a prompt is the same",
        ),
        ({"graders": ["nonsense"]}, "graders", "nonsense"),
        ({"make": "questions", "json_schema": {"type": "object"}}, "json_schema", "only for `make: answers`"),
        ({"make": "questions", "questions_prompt": "Ask."}, "questions_prompt", "Put {passage}"),
        ({"json_schema": "{oops"}, "json_schema", "This is not JSON"),
        ({"json_schema": {"type": "thing"}}, "json_schema", "no usable JSON schema"),
    ],
)
def test_a_mistake_is_named_by_its_field_and_nothing_is_queued(queue, change, field, words):
    values = {"source": queue.dataset.id, "make": "answers", "teacher": "some/model"} | change

    with pytest.raises(RecipeError) as refusal:
        generating.start_generation(queue.store, parse_generation(values))

    assert words in refusal.value.problems[field] and "secret" not in str(refusal.value)
    assert generating.list_generations(queue.store) == []


def test_a_schema_reads_no_other_file(queue, tmp_path):
    (tmp_path / "other.json").write_text('{"type": "object"}')
    values = {"source": queue.dataset.id, "make": "answers", "teacher": "some/model"}
    values["json_schema"] = {"$ref": (tmp_path / "other.json").as_uri()}

    with pytest.raises(RecipeError, match="no usable JSON schema"):
        generating.start_generation(queue.store, parse_generation(values))


def test_a_schema_in_yaml_keeps_its_words_and_has_a_limit(tmp_path):
    spec, start = tmp_path / "spec.yaml", "source: a\nmake: answers\nteacher: some/model\njson_schema:\n"
    spec.write_text(start + "  enum: [yes, no, true, 3, 2024-01-01]")
    assert read_generation(spec).json_schema == {"enum": ["yes", "no", True, 3, "2024-01-01"]}

    spec.write_text(
        start + "  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    )
    with pytest.raises(RecipeError, match="over the limit"):
        read_generation(spec)


def test_the_command_does_not_write_over_its_source(tuneloft, tmp_path):
    source = write_rows(tmp_path / "asked.jsonl", prompts(1))
    spec = write_spec(tmp_path, {"source": source.name, "make": "answers", "teacher": "some/model"})

    status, _, err = tuneloft("data", "generate", spec, "--out", source)

    assert (status, "would be lost" in err, read_rows(source)) == (2, True, prompts(1))


def test_the_manuals_specs_are_valid_and_it_names_every_setting(tmp_path):
    page, read = PAGE.read_text(encoding="utf-8"), []
    for block in page.split("```yml\n")[1:]:
        (tmp_path / "spec.yaml").write_text(block.partition("```")[0])
        read.append(read_generation(tmp_path / "spec.yaml"))

    assert [one.make for one in read] == ["questions", "answers"]
    assert read[1].json_schema["additionalProperties"] is False
    assert [name for name in GenerationSettings.model_fields if f"`{name}`" not in page] == []
