"""The pages of runs and results say what is so now."""

import re
from typing import get_args

import httpx
import pytest
from browsing import finish_scripted, start_scripted
from furnishing import hold_scripted
from stand_ins import ROWS
from studio_process import wait_until, workers_of
from visiting import Tab, begin

from tuneloft.protocol.events import MetricEvent
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import Quantisation
from tuneloft.protocol.verdict import Comparison
from tuneloft.server.pages import wording


@pytest.fixture
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture(scope="module")
def run(scripted_studio):
    return finish_scripted(scripted_studio, {"judged": True}, keep_checkpoints=2, name="twin")


@pytest.mark.slow
def test_a_dropped_file_is_scored_with_the_chosen_checkpoint_and_answers(studio, run):
    form = Tab.at(studio.client, f"/runs/{run}/score")
    assert form.all("//form[@class='drop']/@hx-include") == ["#answers, #checkpoint"]

    scoring = form.drop("test.csv", ROWS, answers="0", checkpoint="5")

    scored = wait_until(lambda: (job := studio.client.get(f"/api{scoring.path}").json())["verdict"] and job)
    assert (scored["verdict"]["answered"], scored["checkpoint"]) == (0, 5)


def test_scoring_a_further_run_knows_the_earlier_run_and_the_rows_of_both(studio, run):
    further = finish_scripted(studio, start_from=run, seed=7)

    scoring = Tab.at(studio.client, f"/runs/{further}/score").drop("test.csv", ROWS)

    wait_until(lambda: "Verdict:" in scoring.reload().text())
    spec = JobFolder(studio.home / "jobs" / scoring.step).read_spec()
    assert spec.start == studio.home / "jobs" / further / "start"
    assert [(rows.recipe.start_from, rows.table.name) for rows in spec.trained_on] == [
        (earlier, studio.run(run)["dataset_id"]) for earlier in (run, None)
    ]


def test_a_waiting_scoring_is_followed_without_a_reload(studio, run):
    busy = hold_scripted(studio)
    Tab.at(studio.client, f"/runs/{run}/score").drop("waits.csv", ROWS + "One,1\n")

    for address in (f"/runs/{run}", f"/runs/{run}/score"):
        page = Tab.at(studio.client, address)
        assert "Queued" in page.text("//*[@id='scorings']")
        (again,) = page.all("//*[@id='scorings']//*[@hx-select='#scorings']/@hx-get")
    (busy.path / "go").touch()

    page = wait_until(lambda: not (page := Tab.at(studio.client, again)).all("//*[@hx-select]") and page)
    assert "waits.csv Better" in page.text("//*[@id='scorings']")


def test_the_page_says_where_resume_would_start(studio):
    folder = hold_scripted(studio)
    id = folder.path.name
    studio.client.post(f"/api/runs/{id}/stop")
    studio.wait_for_run(id)
    folder.checkpoint(1).mkdir(parents=True)
    (folder.checkpoint(1) / "weights").write_bytes(bytes(100))
    page = Tab.at(studio.client, f"/runs/{id}")
    assert "from the last checkpoint, at step 1" in page.text()
    assert page.all("//*[@id='chat-with-step']/@href") == [f"/playground?right={id}@1"]

    storage = Tab.at(studio.client, "/storage")
    (free,) = storage.all(f"//form[contains(@action, 'checkpoints') and contains(@action, '{id}')]/@action")
    studio.client.post(free)

    page = Tab.at(studio.client, f"/runs/{id}").text()
    assert "starts from the first step" in page and "last checkpoint" not in page
    assert "Finish here" not in page and "Chat with step" not in page


def test_finish_here_asks_the_worker_for_a_result_and_the_page_counts_shared_tokens(studio):
    folder = hold_scripted(studio)
    id = folder.path.name
    folder.append(MetricEvent(step=2, tokens=4000, computed_tokens=1000))
    studio.client.post(f"/api/runs/{id}/stop")
    studio.wait_for_run(id)
    folder.checkpoint(1).mkdir(parents=True)
    page = Tab.at(studio.client, f"/runs/{id}")
    assert "computed 1,000 of 4,000 tokens: 75% were shared" in page.text()

    page.press("Finish here")

    assert folder.finish_request.exists() and studio.wait_for_run(id)["status"] == "finished"


def test_a_finished_run_no_longer_warns_of_what_it_recovered_from(studio):
    id = start_scripted(studio, {"vanish_at": 2, "hold_at": 4}, checkpoint_steps=2)
    studio.wait_for_run(id, lambda run: run["step"] == 4)
    assert "cut off" in Tab.at(studio.client, f"/runs/{id}").notices

    (studio.home / "jobs" / id / "go").touch()
    studio.wait_for_run(id)

    page = Tab.at(studio.client, f"/runs/{id}")
    assert "cut off" not in page.notices and "finished after 1 setback" in page.text()


@pytest.mark.slow
def test_a_run_that_makes_no_progress_says_so_in_place_of_its_time_left(studio):
    folder = hold_scripted(studio)
    id = folder.path.name
    (worker,) = (one for one in workers_of(studio.home) if str(folder.path) in one.cmdline())
    worker.suspend()

    page = wait_until(
        lambda: "No progress" in (page := Tab.at(studio.client, f"/runs/{id}")).notices and page
    )

    assert "suspended" in page.notices and not page.all("//*[@id='progress']//progress")
    assert "No progress" in Tab.at(studio.client, "/").text()
    worker.resume()
    (folder.path / "go").touch()
    studio.wait_for_run(id)
    assert "No progress" not in page.reload().text()


def test_runs_of_one_name_are_told_apart(studio, run):
    twin = finish_scripted(studio, name="twin")

    for address in ("/", f"/compare?run={run}&run={twin}", "/playground"):
        text = Tab.at(studio.client, address).text()
        assert f"twin ({run})" in text and f"twin ({twin})" in text


@pytest.mark.slow
def test_datasets_and_sweeps_of_one_name_are_told_apart(studio):
    drafts = [begin(studio, "same.csv", f"{ROWS}Row {n},1\n") for n in range(2)]
    sweeps = [draft.go("review").go("sweep").press("Start", epochs="1") for draft in drafts]
    wait_until(lambda: all("1 of 1" in sweep.reload().text() for sweep in sweeps))

    assert all(f"({sweep.step})" in Tab.at(studio.client, "/").text() for sweep in sweeps)
    for page in (drafts[0].go("source"), drafts[0].go("settings")):
        assert set(re.findall(r"same\.csv(?:, version \d)?", page.text())) == {
            "same.csv",
            "same.csv, version 2",
        }


def test_a_link_with_a_deleted_run_says_so_and_shows_no_other_in_its_place(studio, run):
    gone = finish_scripted(studio)
    studio.client.delete(f"/api/runs/{gone}").raise_for_status()

    compared = Tab.at(studio.client, f"/compare?run={run}&run={gone}")
    assert gone in compared.notices and compared.all("//a[@class='name']/@href") == [f"/runs/{run}"]
    beside = Tab.at(studio.client, f"/playground?left={run}&right={gone}")
    assert gone in beside.notices and {beside.value("left"), beside.value("right")} == {"none", run}
    alone = Tab.at(studio.client, f"/playground?right={gone}")
    assert alone.heading == "That model is not here" and not alone.all("//select")


def test_a_wrong_token_is_said_to_be_wrong(studio):
    with httpx.Client(base_url=studio.url, trust_env=False) as stranger:
        wrong, none = stranger.get("/?token=mistyped"), stranger.get("/")

    assert (wrong.status_code, none.status_code) == (401, 401)
    assert "not this studio's token" in wrong.text and "not this studio's token" not in none.text


def test_what_rounds_to_zero_has_no_minus_sign():
    tiny = Comparison(name="reward", rows=20, base=0, tuned=-1e-5, interval=(-2e-5, -0.0), change="same")

    assert (tiny.show(tiny.tuned), tiny.difference) == ("0.000", "+0.000 (+0.000 to +0.000)")
    assert (wording.figure(-0.0), wording.amount(-0.2), wording.fixed(-1e-5, 2, True)) == ("0", "0", "+0.00")


def test_one_control_offers_each_quantisation_and_sends_the_chosen_one(studio, run):
    page = Tab.at(studio.client, f"/runs/{run}")
    assert page.all("//*[@id='gguf']//input/@value") == list(get_args(Quantisation))
    assert page.all("//*[@id='gguf']//input[@checked]/@value") == ["Q8_0"]

    refused = studio.client.post(page.all("//*[@id='gguf']/form/@hx-post")[0], data={"chosen": "Q9"})

    assert "There is no quantisation Q9" in refused.text
