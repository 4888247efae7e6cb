"""The pages for making a dataset, with a teacher on this machine's loopback."""

import json
import re
import threading

import pytest
from axe_playwright_python.sync_playwright import Axe
from browsing import HOSTILE, fits_a_phone, follow, is_all_text, press, review_of
from documents import SCAN, folder_of, manuals, pdf
from loopback_model import LoopbackModel
from playwright.sync_api import expect
from studio_process import wait_until
from visiting import Tab, begin

KEY = "sk-only-for-this-host"


def questions_about(asked):
    subject = " ".join(asked.prompt.rpartition("Passage:\n")[2].split())
    pairs = [
        {"question": f"{start} {subject}?", "answer": subject} for start in ("Is it so that", "Who says")
    ]
    return json.dumps({"pairs": pairs})


def form_for(studio, name, count=8):
    """Each test has prompts of its own, so that none takes over another's replies."""
    data = begin(studio, f"{name}.txt", "".join(f"What is {name} {number}?\n" for number in range(count)))
    return data.go("make")


def addressed(form, teacher, **typed):
    form.type(url=teacher.url, served_model="big", **typed)
    return form.reload()


def when(tab, xpath, text):
    return wait_until(lambda: text in (now := look(tab)).text(xpath) and now)


def look(tab):
    """Without waiting for the page to settle."""
    return Tab(tab.client, tab.client.get(tab.path))


def faults_of(page):
    found = Axe().run(page).response["violations"]
    return [(fault["id"], node["html"]) for fault in found for node in fault["nodes"]]


@pytest.mark.slow
def test_from_a_folder_of_documents_to_a_trained_run(page, studio, tiny_model, tmp_path):
    files = manuals() | {"scan.pdf": pdf(SCAN), "odd.md": f"# {HOSTILE}\n\n{HOSTILE}", ".git/a.md": "No."}
    folder = folder_of(tmp_path / "manuals", files)
    follow(page, "New run")
    page.wait_for_url("**/source")
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a folder")
    chooser.value.set_files(folder)
    expect(page.locator("#left-out")).to_contain_text("scan.pdf is scanned")
    expect(page.locator("main header")).to_contain_text(re.compile(r"manuals\s+7 passages"))
    by_path = studio.client.post("/api/datasets/import", json={"source": str(folder)}).json()
    expect(page.get_by_role("link", name="Browse them all")).to_have_attribute(
        "href", f"/datasets/{by_path['id']}"
    )

    follow(page, "Make questions and answers")
    with LoopbackModel(questions_about) as teacher:
        page.get_by_label("Model", exact=True).fill("big")
        page.get_by_label("Key", exact=True).fill(KEY)
        page.get_by_label("Address", exact=True).fill(teacher.url)
        expect(page.locator("#destination")).to_contain_text(f"127.0.0.1:{teacher.server_port}")
        assert teacher.asked == []
        press(page, "Try five")
        expect(page.locator("#estimate")).to_contain_text("about 14")
        assert len(teacher.asked) == 5
        assert faults_of(page) == [] and fits_a_phone(page) and is_all_text(page)

        press(page, "Make them all")
        expect(page.locator("h1 .badge")).to_have_text("Finished")
    assert len(teacher.asked) == 7
    assert {asked.headers["authorization"] for asked in teacher.asked} == {f"Bearer {KEY}"}
    expect(page.locator("#counts")).to_contain_text(re.compile(r"Rows written\s*14"))
    expect(page.locator(".made-rows")).to_contain_text("kettle.pdf · page 2 · Descaling")
    expect(page.locator(".made-rows")).to_contain_text(HOSTILE)
    assert faults_of(page) == [] and fits_a_phone(page) and is_all_text(page)

    press(page, "Train on these rows")
    expect(page.locator("main")).to_contain_text("Model-written")
    review_of(page, tiny_model, name="Manuals", max_steps=2, batch_size=2, holdout=0)
    press(page, "Start training")
    expect(page).to_have_title("Finished · Manuals · Tuneloft", timeout=400_000)
    run = studio.run(page.url.rpartition("/")[2])
    assert (run["dataset_name"], run["step"]) == ("manuals-questions.jsonl", 2)


def test_prompts_alone_offer_a_teacher_or_rewards(studio):
    data = form_for(studio, "offer").go("data")

    assert "These are prompts with no answers" in data.text("//*[@id='offer']")
    assert data.go("make").all("//*[@name='make'][@checked]/@value") == ["answers"]
    rewarded = data.press("Learn from rewards")
    assert (rewarded.value("task"), rewarded.all("//*[@id='offer']")) == ("grpo", [])
    assert "What is offer 0?" in rewarded.text("//*[@id='preview']")


def test_nothing_is_sent_to_a_host_that_the_page_has_not_named(studio):
    with LoopbackModel(lambda asked: "Fine") as teacher:
        form = form_for(studio, "host").press("Try five", url=teacher.url, served_model="big", key=KEY)

        assert "Nothing was sent" in form.notices and form.text("//*[@id='tried']").startswith(
            "See real rows"
        )
        assert f"127.0.0.1:{teacher.server_port}, on this machine" in form.text("//*[@id='destination']")
        assert "The key saved for it" in form.notices and KEY not in form.response.text
        assert not any(KEY in draft.read_text() for draft in (studio.home / "drafts").iterdir())
        assert "The key saved for it" not in form.press("Forget the key").notices
        assert teacher.asked == []


def test_the_teachers_and_the_judges_hosts_are_named_as_they_are_typed(studio):
    form = form_for(studio, "judge")
    said = form.type(url="https://big.example/v1", rubric="Kind", judge_url="http://judge.example/v1").text(
        "//p"
    )

    assert "Your prompts will be sent to big.example, outside this machine." in said
    assert "the judge at judge.example, outside this machine, without encryption." in said


@pytest.mark.parametrize(
    ("typed", "field", "problem"),
    [
        ({"url": "localhost:8000"}, "url", "starts with http"),
        ({"url": ""}, "url", "starts with http"),
        ({"served_model": " "}, "served_model", "model's name"),
        ({"teacher": "local", "local_model": "no such thing"}, "teacher", "no run, folder or Hub id"),
        ({"teacher": "run", "run": ""}, "run", "finished run"),
        ({"json_schema": "{"}, "json_schema", "not JSON"),
        ({"keep": "pairs"}, "keep", "needs graders"),
        ({"use-regex": "on"}, "graders", "needs a pattern"),
        ({"max_rows": "many"}, "max_rows", "number"),
        ({"key": "two words"}, "key", "not an API key"),
    ],
)
def test_a_mistake_is_shown_at_its_field_and_nothing_typed_is_lost(studio, typed, field, problem):
    with LoopbackModel(lambda asked: "Fine") as teacher:
        form = addressed(form_for(studio, "mistake"), teacher)
        form = form.press("Make them all", system="Be brief.", **typed)

    assert problem in form.problem(field)
    assert form.all(f"//*[@id='{field}-problem']/ancestor::details[not(@open)]") == []
    assert (form.value("system"), teacher.asked) == ("Be brief.", [])


def test_a_job_is_stopped_found_again_and_goes_on(studio):
    go = threading.Event()

    def answer(asked):
        number = int(re.search(r"\d+", asked.prompt)[0])
        if number == 3:
            go.wait(60)
        return "" if number == 1 else f"It is {number}."

    with LoopbackModel(answer) as teacher:
        form = addressed(form_for(studio, "stop"), teacher, concurrency="1")
        values = dict(form.all("//form[@id='making']")[0].form_values()) | {"press": "make"}
        job = Tab(form.client, form.client.post(form.path, data=values, follow_redirects=True))
        when(job, "//*[@id='counts']", "3 of 8").press("Stop")
        when(job, "//h1", "Stopped")
        go.set()

        (address,) = begin(studio).all("//a[starts-with(., 'Answers to stop.txt')]/@href")
        job = Tab.at(form.client, address).press("Go on")

    assert "Rows written7" in job.text("//*[@id='counts']")
    assert job.text("//*[@id='dropped-rows']").startswith("Dropped 1 empty. First at row 2")
    assert sum("stop 0" in asked.prompt for asked in teacher.asked) == 1
    assert job.press("Train on these rows").heading == "stop-answers.jsonl"


def test_graders_keep_pairs_and_a_cap_can_be_raised(studio):
    def answer(asked):
        return f"Dear {len(teacher.asked)}" if len(teacher.asked) % 2 else f"Oi {len(teacher.asked)}"

    graded = {"use-regex": "on", "pattern": "^Dear", "keep": "pairs", "samples": "2", "concurrency": "1"}
    with LoopbackModel(answer) as teacher:
        job = addressed(form_for(studio, "pairs", 4), teacher, max_rows="2", **graded).press("Make them")

        assert "cap on rows" in job.notices
        assert re.search(r"chosen Dear \d rejected Oi \d", job.text("//*[contains(@class, 'made-rows')]"))
        form = job.press("Change the settings")
        assert (form.value("pattern"), form.value("max_rows")) == ("^Dear", "2")
        assert "Rows written4" in form.press("Make them all", max_rows="").text("//*[@id='counts']")
    assert len(teacher.asked) == 8


def test_a_judge_and_ones_own_function_choose_the_answer(studio):
    def answer(asked):
        return f"Answer {len(teacher.asked)}"

    code = (
        "def my_reward(completions, **_):\n    return [float(one[0]['content'][-1]) for one in completions]"
    )
    with LoopbackModel(answer) as teacher, LoopbackModel(lambda asked: '{"score": 5}') as judge:
        typed = {"rubric": "Is it kind?", "judge_url": judge.url, "code": code, "samples": "2"}
        job = addressed(form_for(studio, "own", 2), teacher, concurrency="1", **typed).press(
            "Make them", judge_key=KEY
        )

    assert re.findall(r"Answer \d", job.text("//*[contains(@class, 'made-rows')]")) == [
        "Answer 2",
        "Answer 4",
    ]
    assert {(asked.body["model"], asked.headers["authorization"]) for asked in judge.asked} == {
        ("big", f"Bearer {KEY}")
    }
    assert not any("authorization" in asked.headers for asked in teacher.asked)
