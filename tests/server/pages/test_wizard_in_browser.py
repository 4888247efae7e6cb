"""The wizard in Chromium, against the real server and real workers."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from browsing import fits_a_phone, follow, go_on, press, review_of, type_into, upload
from playwright.sync_api import expect

HOSTILE = '"><img src=x onerror=alert(1)><b>{{7*7}}'
LOAD_WITH_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tuned, base = (AutoModelForCausalLM.from_pretrained(folder, dtype="float32") for folder in sys.argv[1:])
chat = [{"role": "user", "content": "Double 21"}, {"role": "assistant", "content": "It is 42"}]
ids = AutoTokenizer.from_pretrained(sys.argv[1]).apply_chat_template(chat, return_tensors="pt")["input_ids"]
labels = ids.clone()
labels[:, :-7] = -100
print(*(model(ids, labels=labels).loss.item() for model in (tuned, base)))
"""


@pytest.mark.slow
def test_upload_to_live_chart_to_a_merged_model_that_transformers_loads(page, studio, tiny_model, tmp_path):
    upload(page)
    page.get_by_label("Prompt template").fill("Double {number}")
    page.get_by_label("Answer template").fill("It is {double}")
    review_of(page, tiny_model, name="Doubling", max_steps=30, batch_size=4, learning_rate="5e-3")
    page.get_by_role("button", name="Start training").dblclick()
    page.wait_for_url("**/runs/*")

    # The page was loaded before the first step, so all that follows came over the stream.
    expect(page.locator(".plot.waiting")).to_have_count(5)
    expect(page).to_have_title("Finished · Doubling · Tuneloft", timeout=400_000)
    [run] = studio.client.get("/api/runs").json()
    reading = page.locator("[data-chart=loss] .reading")
    expect(reading).to_have_text(re.compile(rf"Step 30: loss {run['loss']:.4g}, held-out \d"))
    expect(page.locator("[data-chart=memory_bytes]")).to_have_text(re.compile(r"RAM\s*[\d.]+ GiB"))
    expect(page.locator("#setup")).to_contain_text(studio.run(run["id"])["engine"]["reason"])
    live = page.locator(".reading").all_text_contents()
    page.reload()
    expect(page.locator(".reading")).to_have_text(live)

    follow(page, "Download")
    press(page, "Export merged model")
    expect(page.locator("#export-merged .badge")).to_have_text("Checks passed", timeout=400_000)
    assert page.locator("#export-merged").get_by_role("img", name="Passed").count() >= 2
    assert fits_a_phone(page)
    with page.expect_download() as download:
        page.locator("#export-merged").get_by_role("link", name="Download").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    command = [sys.executable, "-c", LOAD_WITH_TRANSFORMERS, tmp_path, tiny_model]
    tuned_loss, base_loss = map(float, subprocess.check_output(command).split()[-2:])
    assert tuned_loss < base_loss - 0.1


@pytest.mark.slow
def test_back_and_reload_keep_what_was_entered(page):
    upload(page)
    type_into(page, "Prompt template", "\nTwice\n{number}")
    page.reload()
    expect(page.get_by_label("Prompt template")).to_have_value("\nTwice\n{number}")
    go_on(page, "model")
    type_into(page, "Name, Hub id or folder", "owner/name")
    go_on(page, "settings")
    type_into(page, "Learning rate", "half-typed")
    page.reload()
    expect(page.locator("#learning_rate")).to_have_value("half-typed")
    expect(page.locator("#learning_rate")).to_have_attribute("aria-invalid", "true")
    type_into(page, "Learning rate", "3e-4")
    expect(page.locator("#learning_rate-problem")).to_be_empty()

    page.go_back()
    expect(page.get_by_label("Exactly what I typed")).to_be_checked()
    expect(page.get_by_label("Hub id or folder")).to_have_value("owner/name")
    page.go_back()
    expect(page.get_by_label("Prompt template")).to_have_value("\nTwice\n{number}")
    go_on(page, "model")
    go_on(page, "settings")
    expect(page.locator("#learning_rate")).to_have_value("3e-4")
    expect(page.locator("#yaml")).to_contain_text("learning_rate: 0.0003")
    assert "\\r" not in page.locator("#yaml").text_content()


def test_the_preview_follows_the_templates_and_names_a_near_miss(page):
    rows = [{"quote": "Less is more.", "author": "Mies", "tags": ["design", "brevity"]}] * 3
    upload(page, "quotes.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + "{broken\n")
    expect(page.locator(".notice.warning")).to_contain_text("Row 4")
    expect(page.get_by_label("Prompt template")).to_have_value("{quote}")

    type_into(page, "Prompt template", "Give me a quote about: ")
    press(page, "tags")
    type_into(page, "Answer template", "{quote} - {autor}")
    expect(page.locator("#answer-problem")).to_contain_text("Did you mean {author}?")
    go_on(page, "data")
    expect(page.get_by_label("Answer template")).to_be_focused()

    type_into(page, "Answer template", "{quote} - {author}")
    first = page.locator("#preview .turns").first.locator("dd")
    expect(first).to_have_text(["Give me a quote about: design, brevity", "Less is more. - Mies"])
    expect(page.locator("#answer-problem")).to_be_empty()


@pytest.mark.slow
def test_the_review_shows_what_is_trained_and_what_it_costs(page, tiny_model):
    rows = [{"question": f"سلام {n} {HOSTILE}", "answer": f"答案 {n} {HOSTILE}"} for n in range(30)]
    rows[6]["answer"] = "word " * 200
    upload(page, "<b>rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert page.locator(".cell").first.evaluate("cell => getComputedStyle(cell).direction") == "rtl"
    expect(page.locator(".cell").first).to_have_text(rows[0]["question"])
    assert page.locator("main img, main b").count() == 0
    review_of(page, tiny_model, max_length=128, holdout=0)

    viewer = page.locator("#row-viewer")
    assert viewer.locator("pre mark").all_text_contents() == [f"答案 0 {HOSTILE}<|im_end|>"]
    expect(viewer.locator("pre")).to_contain_text(rows[0]["question"])
    press(page, "Next")
    expect(viewer.locator("pre mark")).to_contain_text("答案 1 ")
    page.get_by_text("Answers cut off").click()
    press(page, "Row 7")
    expect(viewer.locator("pre s")).to_contain_text("word <|im_end|>")
    page.get_by_label("Go to row").fill("999")
    page.keyboard.press("Enter")
    expect(viewer.locator("h3")).to_contain_text("Row 30")
    assert page.locator("main img, main b").count() == 0
    assert fits_a_phone(page)

    page.get_by_role("button", name="Use maximum length").click()
    expect(page.get_by_text("No row is cut")).to_be_visible()
    expect(page.locator(".method h3")).to_contain_text(["Full", "LoRA", "QLoRA"])

    page.get_by_label("Estimate for").select_option("t4")
    press(page, "Show")
    expect(page.locator("#plan h2")).to_have_text("The plan for NVIDIA T4 Estimate")
    expect(page.get_by_role("button", name="Start training")).to_have_count(0)


@pytest.mark.slow
def test_a_refused_file_and_a_missing_model_say_why(page, tmp_path):
    upload(page, "empty.csv", "question,answer\n")
    expect(page.locator("main .notice.error")).to_contain_text("empty.csv could not be read. No usable rows")
    upload(page)
    review_of(page, tmp_path)
    expect(page.locator("main .notice.error")).to_contain_text("has no config.json")
    expect(page.get_by_role("button", name="Start training")).to_be_disabled()


@pytest.mark.slow
def test_a_run_that_cannot_fit_gets_a_refusal_in_place_of_start(page, tiny_model, tmp_path):
    giant = shutil.copytree(tiny_model, tmp_path / "giant")
    config = json.loads((giant / "config.json").read_text())
    (giant / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**34}))
    upload(page)
    review_of(page, giant)
    expect(page.locator(".moves .notice")).to_contain_text("does not fit")
    expect(page.locator(".method .badge")).to_have_text(["Does not fit"] * 3)
    expect(page.get_by_role("button", name="Start training")).to_have_count(0)
