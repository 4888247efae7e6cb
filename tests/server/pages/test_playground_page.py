"""What the playground offers beside a plain message, in Chromium, with a worker that says it back."""

import json

import pytest
from browsing import HOSTILE, finish_scripted, is_all_text, press
from playwright.sync_api import expect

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
