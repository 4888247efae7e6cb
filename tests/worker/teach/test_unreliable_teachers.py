"""Pace, caps and faults: no row is lost or doubled, and nothing that was answered is asked again."""

import threading
import time
from collections import Counter

import pytest
from loopback_model import LoopbackModel, Raw, completion
from teaching import MANUAL, Writing, echo, echoed, exchanges, pairs, prompts, times_asked

from tuneloft.errors import InputError, TuneloftError
from tuneloft.protocol.generation import REPLIES_FILE
from tuneloft.worker.teach import remote


@pytest.fixture
def hang():
    over = threading.Event()
    yield lambda: over.wait(60) and Raw(None)
    over.set()


def test_a_teacher_that_throttles_fails_hangs_and_talks_rubbish_loses_and_doubles_no_row(tmp_path, hang):
    faults = [
        lambda: Raw(429, headers={"Retry-After": "0.02"}),
        lambda: Raw(500, {"error": "oops"}),
        lambda: Raw(None),
        lambda: Raw(body="<html>Bad gateway</html>"),
        lambda: Raw(body={"choices": [{}]}),
        lambda: Raw(body='{"choices": [{"mess'),
    ]
    tries, answered = Counter(), Counter()

    def answer(asked):
        number, earlier = int(asked.prompt[1:]), tries[asked.prompt]
        tries[asked.prompt] += 1
        if number % 50 == 7 and not earlier:
            return hang()
        if earlier < number % 4:
            return faults[(number + earlier) % len(faults)]()
        answered[asked.prompt] += 1
        return echo(asked)

    with LoopbackModel(answer) as server:
        job = Writing(tmp_path, prompts(100)).run(server, timeout=3)

    assert exchanges(job.rows) == echoed(100)
    assert (job.dropped, set(answered.values()), len(job.notes)) == ({}, {1}, 1)
    assert (job.report.prompt_tokens, job.report.completion_tokens) == (1000, 500)


def test_a_request_that_hangs_is_repeated_long_before_its_timeout(tmp_path, hang, monkeypatch):
    monkeypatch.setattr(remote, "OVERDUE_SECONDS", 0.5)
    monkeypatch.setattr(remote, "OVERDUE_FACTOR", 1)

    def answer(asked):
        return hang() if asked.prompt == "Q0" and times_asked(server)["Q0"] == 1 else echo(asked)

    with LoopbackModel(answer) as server:
        job = Writing(tmp_path, prompts(10)).run(server)

    assert (exchanges(job.rows), times_asked(server)["Q0"], job.notes) == (echoed(10), 2, [])


def test_as_many_requests_as_are_allowed_are_out_at_once(tmp_path):
    together, out, most = threading.Barrier(4, timeout=20), set(), []

    def answer(asked):
        out.add(asked.prompt)
        most.append(len(out))
        together.wait()
        out.remove(asked.prompt)
        return echo(asked)

    with LoopbackModel(answer) as server:
        job = Writing(tmp_path, prompts(12)).run(server, concurrency=4)

    assert (len(job.rows), max(most)) == (12, 4)


def test_after_an_outage_and_a_torn_line_it_asks_only_for_what_it_lacks(tmp_path):
    job = Writing(tmp_path, prompts(30))
    with LoopbackModel(lambda asked: echo(asked) if len(server.asked) <= 12 else Raw(503)) as server:
        with pytest.raises(TuneloftError, match=r"failed \(503\).* is kept"):
            job.run(server, concurrency=1)
        with (job.folder.path / REPLIES_FILE).open("a") as file:
            file.write('{"row": 13, "sam')
        server.answer, server.asked = echo, []
        job.run(server)

    assert (exchanges(job.rows), job.report.reused) == (echoed(30), 12)
    assert times_asked(server) == {f"Q{n}": 1 for n in range(12, 30)}


def test_a_row_that_alone_makes_the_server_fail_is_counted_and_asked_for_on_going_on(tmp_path):
    with LoopbackModel(lambda asked: Raw(500) if asked.prompt == "Q2" else echo(asked)) as server:
        job = Writing(tmp_path, prompts(4)).run(server)
        assert (len(job.rows), job.dropped) == (3, {"failed": 1})
        server.answer, server.asked = echo, []
        job.run(server)

    assert (exchanges(job.rows), job.dropped, times_asked(server)) == (echoed(4), {}, {"Q2": 1})


@pytest.mark.parametrize(("status", "words"), [(401, "wants a key"), (400, "It has answered none")])
def test_wrong_settings_end_the_job_after_a_few_requests(tmp_path, status, words):
    with LoopbackModel(lambda asked: Raw(status)) as server, pytest.raises(InputError, match=words):
        Writing(tmp_path, prompts(200)).run(server)

    assert len(server.asked) < 20


def test_the_cap_on_rows_counts_kept_rows_and_can_be_raised(tmp_path):
    with LoopbackModel(lambda asked: "" if asked.prompt == "Q1" else echo(asked)) as server:
        job = Writing(tmp_path, prompts(40)).run(server, max_rows=10)
        assert (len(job.rows), len(server.asked), job.report.capped_by) == (10, 11, "max_rows")
        job.run(server)

    assert (len(job.rows), len(server.asked), job.report.capped_by) == (39, 40, None)


def test_the_cap_on_rows_cuts_a_passages_questions(tmp_path):
    with LoopbackModel(lambda asked: pairs("A?", "B?", "C?")) as server:
        job = Writing(tmp_path, MANUAL).run(server, max_rows=2)

    assert (len(job.rows), len(server.asked), job.report.capped_by) == (2, 1, "max_rows")


def test_the_cap_on_tokens_is_passed_by_one_reply_at_most(tmp_path):
    with LoopbackModel(echo) as server:
        job = Writing(tmp_path, prompts(40)).run(server, max_total_tokens=100, max_tokens=20)

    assert (exchanges(job.rows), len(server.asked)) == (echoed(7), 7)
    assert "105 tokens. It stopped at max_total_tokens, after 7 of 40." in job.report.sentence


def test_tokens_are_reckoned_where_the_server_counts_none(tmp_path):
    with LoopbackModel(lambda asked: completion("word" * 10, usage=None)) as server:
        report = Writing(tmp_path, prompts(2)).run(server).report

    assert (report.completion_tokens, report.tokens_are_guessed) == (20, True)


@pytest.mark.parametrize(("cap", "rows"), [({}, 1000), ({"max_rows": 100}, 100)])
def test_a_trial_asks_five_from_all_over_and_estimates_the_whole(tmp_path, cap, rows):
    with LoopbackModel(lambda asked: time.sleep(0.2) or echo(asked)) as server:
        job = Writing(tmp_path, [{"prompt": f"{n:03}"} for n in range(1000)])
        report = job.run(server, trial=True, concurrency=10, **cap).report

    assert [prompt for prompt, _ in exchanges(report.first_rows)] == ["000", "200", "400", "600", "800"]
    whole = report.estimate
    assert (whole.rows, whole.prompt_tokens, whole.completion_tokens) == (rows, rows * 10, rows * 5)
    assert rows * 0.2 / 10 <= whole.seconds < whole.seconds_at_most
    assert (len(server.asked), report.file_id) == (5, None)
