"""The search for suspect rows at the end of a real run."""

import signal

import pytest
from worker_jobs import CLOSE, PAIRS, Job, in_process, stop_at_step_2

from tuneloft.protocol.suspects import SUSPECTS, Suspects
from tuneloft.queue.follower import follow
from tuneloft.store.tables import Run

WRONG = "It is ☂ today"
ROWS = [{"prompt": f"Is {n} a number?", "completion": "It is a number"} for n in range(70)]
# After a row that is skipped, so that its number is not its place among the tokens.
ROWS[3]["completion"], ROWS[20] = "", {"prompt": "Is 5 a number?", "completion": WRONG}


def suspects(job):
    assert job.ending == "finished"
    return Suspects.model_validate_json((job.folder.path / SUSPECTS).read_bytes())


def test_a_wrong_row_comes_first_with_its_loss_and_its_conflict(tmp_path, whole_vocabulary_model):
    job = Job(tmp_path, whole_vocabulary_model, rows=ROWS, method="full", max_steps=17, holdout=0).train()
    found = suspects(job)
    first = found.unlikely[0]

    assert (first.row, first.prompt, first.before + first.token + first.after) == (
        21,
        "Is 5 a number?",
        WRONG,
    )
    assert first.token.strip() in ("☂", "today")
    # The result is saved in 16 bits.
    assert first.loss == pytest.approx(in_process(_loss, job.folder, 19), rel=max(CLOSE, 0.02))
    assert [one.stands_out for one in found.unlikely] == [True] + [False] * 9
    assert found.coverage == "All 69 training rows were scored."
    assert [answer.rows for answer in found.conflicts[0].answers] == [[6], [21]]


def leave_no_time():
    from tuneloft.worker.train import suspects

    suspects.suspect_seconds = lambda *_: 0
    suspects.CPU_TOKENS = suspects.GPU_TOKENS = 128


def fail_the_search():
    from tuneloft.worker.train import suspects

    suspects.find_conflicts = lambda *_: 1 / 0


def test_it_ends_when_its_time_is_up_and_says_how_far_it_got(tmp_path, tiny_model):
    found = suspects(Job(tmp_path, tiny_model, rows=ROWS, max_steps=1, holdout=0).train(leave_no_time))

    assert 0 < found.scored < 10
    assert found.coverage.startswith(f"{found.scored} of the 69 training rows, drawn at random")
    assert found.conflicting == 1


@pytest.mark.slow
def test_of_pairs_it_scores_as_many_chosen_answers_as_are_asked_for(tmp_path, tiny_model):
    found = suspects(Job(tmp_path, tiny_model, rows=PAIRS, max_steps=1, holdout=0, suspect_rows=7).train())

    assert (found.scored, found.rows) == (7, 48)
    assert "suspect_rows is 7" in found.coverage
    for one in found.unlikely:
        assert (one.before + one.token + one.after).startswith(PAIRS[one.row - 1]["chosen"])


@pytest.mark.slow
def test_a_failed_search_is_said_and_costs_no_result(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, max_steps=1, holdout=0).train(fail_the_search)

    assert job.ending == "finished"
    assert "The search for suspect rows failed (ZeroDivisionError" in job.notes


def test_the_run_has_its_verdict_before_the_search_begins(tmp_path, tiny_model, store):
    job = Job(tmp_path, tiny_model, max_steps=1).train()
    run = Run(recipe=job.recipe, name="early", model="tiny", dataset_name="rows", dataset_id="f" * 12)
    with store.write() as session:
        session.add(run)
    before, searching, _ = job.folder.events.read_text().partition("Looking for suspect rows")
    store.folder(run).path.mkdir(parents=True, exist_ok=True)
    store.folder(run).events.write_text(before)

    run = follow(store, run)

    assert searching and run.ending is None
    assert run.verdict.model_dump(mode="json") == job.verdict
    assert run.verdict_sentence == job.verdict["sentence"]


def stop_in_the_search():
    from tuneloft.worker.train.suspects import SuspectSearch

    search = SuspectSearch.run

    def stopped(self, seconds):
        signal.raise_signal(signal.SIGTERM)
        search(self, seconds)

    SuspectSearch.run = stopped


@pytest.mark.slow
def test_a_stop_only_skips_the_search_of_a_run_that_was_finished_early(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, holdout=0).train(stop_at_step_2)
    job.folder.finish_request.touch()

    assert "skipped on request" in suspects(job.train(stop_in_the_search)).coverage


def _loss(folder, place):
    import torch
    from transformers import AutoModelForCausalLM

    from tuneloft.data.tokens.token_file import TokenFile

    ids, mask = map(torch.tensor, TokenFile(folder.data / "train")[place])
    model = AutoModelForCausalLM.from_pretrained(folder.result, dtype="float32")
    return model(ids[None], labels=ids.masked_fill(~mask, -100)[None]).loss.item()
