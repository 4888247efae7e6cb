"""What the playground offers beside a plain message, in Chromium, with a worker that says it back."""

import json

import pytest
from browsing import HOSTILE, finish_scripted, is_all_text, press
from playwright.sync_api import expect
from vision_models import data_url, swatch

from tuneloft.data.images.decoding import data_url_bytes
from tuneloft.data.images.store import ImageStore

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


def asked_in(page, side):
    """The question, as the worker got it."""
    answer = page.locator(f"#{side} .bubble.assistant").last
    expect(answer).to_contain_text("}")
    return json.loads(answer.text_content())


def test_any_model_answers_before_there_is_a_run(page):
    page.goto("/playground")
    page.get_by_label("Hub id or folder of the second model").fill("org/other")
    page.get_by_label("Message", exact=True).fill("settings")
    press(page, "Send")

    assert asked_in(page, "right")["source"] == {"name": "org/other"}
    expect(page.get_by_role("button", name="Correct and add to the data")).to_have_count(0)
    expect(page.reload() and page.get_by_label("Hub id or folder of the second model")).to_have_value(
        "org/other"
    )


def test_a_checkpoint_is_asked_held_out_prompts_and_through_the_runs_template(page, studio):
    run = finish_scripted(
        studio, prompt='{{"about": "{topic}"}} for {who}', answer="{text}", keep_checkpoints=1
    )
    rows = [
        {
            "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": HOSTILE}],
            "tools": TOOLS,
        }
        for asked in ("call", "settings")
    ]
    (data := studio.home / "jobs" / run / "data").mkdir(exist_ok=True)
    (data / "held_out.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page.goto(f"/playground?left=none&right={run}@6")

    press(page, "call")
    expect(page.locator(".reasoning p")).to_have_text("A tool would know.")
    expect(page.locator(".bubble.call")).to_contain_text(['Calls weather{\n  "city": "Zürich"\n}'])
    expect(page.locator(".expected")).to_have_text(f"In the data: {HOSTILE}")
    assert is_all_text(page)

    page.get_by_text("Tools and JSON").click()
    page.get_by_label("JSON schema").fill('{"type": "object"}')
    press(page, "settings")
    asked = asked_in(page, "right")
    assert (asked["source"].rpartition("/")[2], asked["tools"]) == ("step-6", TOOLS)
    assert asked["response_format"]["json_schema"]["schema"] == {"type": "object"}

    page.get_by_label("topic", exact=True).fill('a "b"')
    page.get_by_label("who", exact=True).fill("Ada")
    page.keyboard.press("Enter")
    expect(page.locator(".bubble.user").last).to_have_text('{"about": "a \\"b\\""} for Ada')
    page.get_by_label("Fill in the run's template").uncheck()
    expect(page.get_by_label("Message", exact=True)).to_be_visible()


HAND_OVER = """async (field, [kind, type, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], `${kind}.file`, { type }));
  const options = { bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files };
  field.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


def test_dropped_pasted_and_held_out_images_reach_the_model_as_they_are(page, studio):
    run, urls = finish_scripted(studio), [data_url(swatch(n)) for n in range(3)]
    data = studio.home / "jobs" / run / "data"
    mark = ImageStore(data / "images").add(data_url_bytes(urls[2])).mark
    row = {"messages": [{"role": "user", "content": f"{mark}settings"}]}
    (data / "held_out.jsonl").write_text(json.dumps(row))
    page.goto(f"/playground?left=none&right={run}")
    message = page.get_by_label("Message", exact=True)

    def sent():
        parts = asked_in(page, "right")["messages"][-1]["content"]
        return [part["image_url"]["url"] for part in parts if "image_url" in part]

    message.evaluate(HAND_OVER, ["drop", "application/pdf", [1]])
    expect(page.locator("#trouble")).to_contain_text("drop.file cannot be read as a JPEG")
    for count, (kind, url) in enumerate(zip(("drop", "paste"), urls, strict=False), start=1):
        message.evaluate(HAND_OVER, [kind, "image/png", list(data_url_bytes(url))])
        expect(page.locator("#attached img")).to_have_count(count)
    message.fill("settings")
    message.press("Enter")
    assert sent() == urls[:2]
    expect(page.locator("#right .bubble.user img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(0)

    press(page, "Clear")
    page.get_by_role("button", name="Held-out image 1").click()
    assert sent() == urls[2:]
