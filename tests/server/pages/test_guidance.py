"""What guides a user through the wizard: the summary, goals, columns' roles and a pasted recipe."""

import re

import pytest
from browsing import go_on, press, type_into, upload
from playwright.sync_api import expect
from stand_ins import ROWS
from studio_process import wait_until
from visiting import Tab, begin, recipe_started_from

from tuneloft.hardware.device import Device
from tuneloft.server.pages.goals import GOALS, examples_for

ALPACA = "instruction,input,output,note\n" + "".join(f"Double it,{n},{2 * n},n{n}\n" for n in range(40))
GIB = 2**30


@pytest.fixture(scope="module")
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture
def data(studio):
    return begin(studio, "doubles.csv", ROWS)


def summary(tab):
    """As the page's script leaves it: asked for a plan, and followed until that has ended."""
    address = tab.all("//*[@id='summary']/@hx-post")[0]
    asked = Tab(tab.client, tab.client.post(address))
    if asked.all("//progress[@aria-label='Planning']"):
        return wait_until(lambda: not (now := Tab.at(tab.client, address)).all("//*[@hx-trigger]") and now)
    return asked


def lack(tab):
    shown = summary(tab)
    assert not shown.all("//*[@id='start']")
    return shown.text("//*[@id='lack']")


@pytest.mark.slow
def test_the_summary_follows_the_form_and_starts_what_it_shows(page, studio):
    upload(page)
    page.get_by_label("Role of number").select_option("answer")
    expect(page.locator("#lack")).to_have_text("Say which columns go where.")
    page.get_by_label("Role of double").select_option("prompt")
    expect(page.locator("#preview .turns").nth(1).locator("dd")).to_have_text(["2", "1"])
    expect(page.get_by_label("Prompt template")).to_have_value("{double}")
    expect(page.locator("#task :checked")).to_have_text("Learn the answers (automatic)")

    go_on(page, "model")
    page.get_by_label("Name, Hub id or folder").fill("qwen 0.8")
    expect(page.locator("#model-list")).to_contain_text("The Hub could not be searched")
    expect(page.get_by_role("radio", name="SmolLM2 135M")).to_be_checked()
    page.get_by_role("radio", name="Qwen3.5 0.8B").check()
    go_on(page, "settings")
    expect(page.locator("#batch_size")).to_have_attribute("placeholder", "4 (automatic)")
    expect(page.locator("#name")).to_have_attribute("placeholder", re.compile(r"qwen3.5-0.8b-\w+"))
    page.get_by_text("Advanced").click()
    type_into(page, "Seed", "7")
    press(page, "Reset Seed")
    type_into(page, "Steps", "9")
    expect(page.locator("#summary")).to_contain_text(re.compile(r"Steps\s*9\s*Time\s*about 30 s"))

    press(page, "Start now")
    page.wait_for_url("**/runs/*")
    recipe = studio.wait_for_run(page.url.rpartition("/")[2])["recipe"]
    chosen = [recipe[name] for name in ("model", "prompt", "answer", "max_steps", "seed")]
    assert chosen == ["Qwen/Qwen3.5-0.8B", "{double}", "{number}", 9, 42]


def test_the_summary_names_what_is_missing_in_place_of_start(studio, data):
    assert lack(begin(studio)) == "Add some data first."
    settings = data.go("settings")
    settings.type(lora_rank="many")
    assert lack(settings) == "Correct “LoRA rank”."
    settings.type(learning_rate="0")
    assert "The learning rate is 0" in lack(settings)
    data.type(system='{"refuse": "It has no chat template."}')
    assert lack(settings) == "It has no chat template."


def test_nothing_half_typed_is_read_or_run_before_review(studio, data, tmp_path):
    (tmp_path / "private.csv").write_text(ROWS + "Secret,1\n")
    before = studio.client.get("/api/datasets").json()
    settings = data.go("settings")

    settings.type(eval_dataset="other", other_eval_dataset=str(tmp_path))
    assert "planned at Review" in lack(settings) and studio.client.get("/api/datasets").json() == before
    settings.type(eval_dataset="")
    data.go("model").type(trust_remote_code="true")
    assert "planned at Review" in lack(settings)


def test_a_plan_that_nobody_waits_for_is_stopped(studio, data):
    data.type(system='{"hold_at": "prepare"}')
    studio.client.post(data.all("//*[@id='summary']/@hx-post")[0])
    (draft,) = (studio.home / "drafts").glob(f"{data.path.split('/')[2]}.json")
    first = re.search(r'"plan": ?"(\w+)"', draft.read_text())[1]

    data.type(system="{}")

    assert summary(data).all("//*[@id='start']")
    wait_until(lambda: studio.client.get(f"/api/plans/{first}").json()["status"] == "stopped")


def test_roles_show_a_recognised_layout_and_keep_the_words_around_a_column(studio):
    data = begin(studio, "alpaca.csv", ALPACA)

    def give(position, role):
        studio.client.post(f"{data.path}/role?position={position}", data={"role": role})
        return data.reload()

    assert data.all("//thead//option[@selected]/text()") == ["Prompt", "Prompt", "Answer", "Not used"]
    assert give(3, "prompt").value("prompt") == "{instruction}\n\n{input}\n\n{note}"
    data.type(prompt="Do: {instruction} {input}")
    moved = give(1, "answer")
    assert (moved.value("prompt"), moved.value("answer")) == ("Do: {instruction}", "{output}\n\n{input}")
    assert moved.all("//thead//option[@selected]/text()") == ["Prompt", "Answer", "Answer", "Not used"]


@pytest.mark.parametrize("goal", [goal for goal in GOALS if "." in goal.file], ids=lambda goal: goal.key)
def test_the_file_that_a_goal_shows_can_be_trained_on(studio, goal):
    data = begin(studio, goal.file, goal.lines + "\n")

    assert data.all("//*[@id='preview']//dd[contains(@class, 'assistant')]") and not data.text(
        "//*[@class='problem']"
    )
    if goal.key == "tools":
        shown = ["weather", "Is it raining in Oslo?", 'weather({"city": "Oslo"})']
        assert data.all("//*[@id='preview']//dd/text()") == shown
    if goal.key == "examples":
        assert data.all("//table//dl/*/text()") == [
            "user",
            "Can I return a gift?",
            "assistant",
            "Yes, within 30 days.",
        ]


def test_examples_that_the_machine_cannot_run_are_set_apart():
    def obstacles(kind, gib):
        device = Device(kind=kind, name="", total_bytes=gib * GIB, free_bytes=0)
        return {
            getattr(one.source, "id", None) or one.source.name: one.obstacle for one in examples_for(device)
        }

    assert [name for name, why in obstacles("cpu", 64).items() if not why] == [
        "support-tickets",
        "table-bookings",
        "parts",
    ]
    on_a_card = obstacles("cuda", 24)
    names = ("dolly-gemma-lora", "dolly-gemma-full", "cluster-llama-8b-lora")
    assert [on_a_card[name] for name in names] == [None, "Needs more memory", "Needs a cluster"]


def test_settings_that_the_task_has_no_use_for_are_left_out_unless_they_hold_something(data):
    data.go("settings").type(suspect_rows="5")
    data.type(task="grpo")

    names = data.go("settings").all("//*/@name")

    assert "keep_best" not in names and {"suspect_rows", "num_generations"} <= set(names)


def test_the_settings_for_images_appear_once_there_may_be_some(page):
    upload(page)
    expect(page.get_by_label("Image template")).to_be_hidden()
    go_on(page, "model")
    go_on(page, "settings")
    page.get_by_text("Advanced").click()
    size = page.get_by_label("Largest image size", exact=True)
    expect(size).to_be_hidden()

    type_into(page, "Mix in", "{dataset: pictures.zip, share: 0.2}")
    type_into(page, "Largest image size", "256")
    type_into(page, "Mix in", "")

    expect(size).to_be_visible()


def test_a_pasted_recipe_replaces_the_settings_and_review_lists_them(studio, data):
    data.type(prompt="Q: {question}")
    settings = data.go("settings")
    settings.type(seed="7")

    review = settings.press("Use this recipe", pasted="lora_rank: 32\nmethod: qlora").go("review")

    assert review.text("//*[@id='own-settings']/dl") == "Prompt templateQ: {question} MethodQLoRA LoRA rank32"
    recipe = recipe_started_from(studio, review)
    assert (recipe["lora_rank"], recipe["seed"], settings.reload().value("seed")) == (32, 42, "7")


@pytest.mark.parametrize(
    ("pasted", "said"),
    [
        ("lora_rnak: 8", "Did you mean lora_rank?"),
        ("a: [", "not valid YAML"),
        ("just words", "one on each line"),
        ("dataset: ./nowhere.csv", "There is no file ./nowhere.csv"),
    ],
)
def test_a_wrong_recipe_is_explained_where_it_was_pasted(data, pasted, said):
    assert said in data.go("settings").press("Use this recipe", pasted=pasted).problem("pasted")


def test_the_sign_in_page_is_styled_although_the_style_sheets_need_the_token(browser, studio):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(studio.url)
        expect(page.get_by_role("button", name="Sign in")).to_have_css("border-radius", "6px")
        page.get_by_label("Access token").fill(studio.sign_in_url.partition("token=")[2])
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="New run").first).to_be_visible()
