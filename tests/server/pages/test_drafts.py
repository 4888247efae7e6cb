"""The draft keeps what was typed and drops what was proposed, and Start runs what Review showed."""

import pytest
from browsing import finish_scripted
from stand_ins import ROWS
from visiting import Tab, begin, recipe_started_from

TICKETS = "message,team,note\n" + "".join(f"Ticket number {n},Team {n % 3},n{n}\n" for n in range(40))
# The stand-in worker reads the system prompt as its script.
SYSTEM = '{"tone": "kind"}'
CODE = "def mine(completions, **_):\n    return [1.0 for _ in completions]\n"


@pytest.fixture
def studio(scripted_studio):
    return scripted_studio


@pytest.fixture
def data(studio):
    return begin(studio, "doubles.csv", ROWS)


def choose_sample(tab, address):
    tab.client.post(tab.path, data={"source": address})
    return tab.go("data")


def test_typed_templates_outlast_a_corrected_copy_of_the_file(studio):
    data = begin(studio, "tickets.csv", TICKETS)
    proposed_prompt = data.value("prompt")
    data.type(system=SYSTEM, answer="Send to {team}")

    data = data.go("source").drop("tickets.csv", TICKETS + "One more,Team 1,n\n")

    assert (data.value("system"), data.value("answer")) == (SYSTEM, "Send to {team}")
    recipe = recipe_started_from(studio, data.go("review"))
    assert [recipe[name] for name in ("system", "prompt", "answer")] == [
        SYSTEM,
        proposed_prompt,
        "Send to {team}",
    ]


def test_a_typed_template_that_no_longer_fits_is_kept_and_explained(studio):
    data = begin(studio, "tickets.csv", TICKETS)
    data.type(system=SYSTEM, answer="Send to {team}")

    data = data.go("source").drop("doubles.csv", ROWS).go("review")

    assert (data.step, data.value("answer")) == ("data", "Send to {team}")
    assert "no such column" in data.problem("answer")
    data = data.press("Let the studio guess")
    assert (data.value("system"), data.value("answer"), data.problem("answer")) == (SYSTEM, "", "")


def test_proposed_templates_give_way_to_the_next_file(studio):
    data = begin(studio, "tickets.csv", TICKETS)
    assert data.value("prompt")
    data.press("Continue")

    data = data.go("source").drop("doubles.csv", ROWS)

    assert (data.value("prompt"), data.value("answer")) == ("", "")


@pytest.mark.parametrize("way", ["sample", "preset"])
def test_what_came_with_an_example_goes_with_it(studio, way):
    if way == "sample":
        data = choose_sample(begin(studio), "sample:play-2048")
    else:
        posted = studio.client.post(
            begin(studio).path.replace("source", "preset"), data={"preset": "play-2048-gpt-oss"}
        )
        data = Tab.at(studio.client, posted.headers["location"])
    assert data.value("task") == "grpo"
    # Going through a form does not make its proposals the user's own.
    data.press("Continue").press("Continue").press("Continue").type(seed="7")

    data = data.go("source").drop("doubles.csv", ROWS)

    assert "Task" in data.notices and "Rewards" in data.notices
    recipe = recipe_started_from(studio, data.go("review"))
    assert (recipe["task"], recipe["rewards"], recipe["seed"]) == (None, [], 7)
    assert data.press("Put them back").value("task") == "grpo"


def test_a_reward_that_the_user_chose_outlasts_the_example(studio):
    rewards = choose_sample(begin(studio), "sample:play-2048").go("rewards")
    rewards.type(**{"use-correct_number": "on"})

    rewards = rewards.go("source").drop("doubles.csv", ROWS).go("rewards")

    assert rewards.all("//input[@checked]/@name") == ["use-correct_number"]


def test_start_in_a_stale_tab_starts_nothing_and_shows_the_change(studio, data):
    first = data.go("review")
    sweep = Tab.at(studio.client, first.all("//a[.='Sweep…']/@href")[0])
    first.go("settings").press("Continue", max_steps="3")
    before = studio.client.get("/api/runs").json()

    again = first.press("Start training")

    assert again.step == "review" and "Nothing was started" in again.notices
    assert "Nothing was started" in sweep.press("Start", learning_rate="1e-3, 1e-4").notices
    assert studio.client.get("/api/runs").json() == before
    assert recipe_started_from(studio, again)["max_steps"] == 3


def test_start_notices_that_a_file_behind_the_recipe_has_changed(studio, data, tmp_path):
    (tmp_path / "test.csv").write_text(ROWS + "What is 100 doubled?,200\n")
    review = data.go("settings").press(
        "Continue", eval_dataset="other", other_eval_dataset=str(tmp_path / "test.csv")
    )
    assert review.go("settings").value("other_eval_dataset") == str(tmp_path / "test.csv")
    (tmp_path / "test.csv").write_text(ROWS + "What is 101 doubled?,202\n")

    assert "Nothing was started" in review.press("Start training").notices


def test_mended_reward_code_outlasts_a_reload_after_a_refusal(data):
    rewards = data.press("Continue", task="grpo").go("rewards")
    rewards.press("Write a reward")
    refused = rewards.reload().press("Continue", **{"own-0-name": "mine", "own-0-code": "def mine(:"})
    assert refused.step == "rewards" and "line 1" in refused.problem("own-0").lower()

    refused.type(**{"own-0-code": CODE})

    assert (refused.reload().value("own-0-code"), refused.reload().problem("own-0")) == (CODE, "")


@pytest.mark.parametrize(
    ("step", "button", "wrong", "field", "right"),
    [
        ("model", "Continue", {"model": "", "other_model": ""}, "other_model", "a/b"),
        ("model", "Continue", {"model": "", "other_model": "a/c", "hub_token": "a b"}, "other_model", "a/b"),
        ("source", "Load", {"source": "./nowhere.csv"}, "source", "./somewhere.csv"),
        ("settings", "Continue", {"wandb_key": "a b"}, "seed", "5"),
        ("data", "Continue", {"prompt": "{nothing}"}, "prompt", "{question}"),
        ("sweep", "Start", {"epochs": "many"}, "epochs", "1, 2"),
    ],
)
def test_no_refused_form_is_posted_again_by_a_reload(data, step, button, wrong, field, right):
    refused = data.go(step).press(button, **wrong)
    assert refused.step == step and refused.text("//*[@class='problem']")

    refused.type(**{field: right})

    assert refused.reload().value(field) == right


def test_review_after_a_refused_file_names_it_and_offers_the_earlier_one(studio, data):
    data.type(system=SYSTEM)
    data.go("source").drop("broken.xlsx", b"PK\x03\x04 not a sheet")

    source = data.go("review")

    assert (source.step, source.response.status_code) == ("source", 200)
    assert "broken.xlsx" in source.notices
    assert recipe_started_from(studio, source.press("Go on with").go("review"))["system"] == SYSTEM


def test_review_after_the_evaluation_dataset_was_deleted_opens_its_field(studio, data):
    files = {"file": ("spare.csv", ROWS + "One,1\n")}
    spare = studio.client.post("/api/datasets", files=files).json()["id"]
    review = data.go("settings").press("Continue", eval_dataset=spare)
    assert studio.client.delete(f"/api/datasets/{spare}").is_success

    for settings in (review.reload(), review.press("Start training")):
        assert (settings.step, settings.response.status_code) == ("settings", 200)
        assert "Evaluation dataset" in settings.notices and "deleted" in settings.problem("eval_dataset")
        assert spare not in settings.text()


def test_review_after_the_earlier_run_was_deleted_offers_the_base_model(studio):
    earlier = finish_scripted(studio)
    data = Tab.at(studio.client, f"/runs/{earlier}").press("Train further")
    studio.client.delete(f"/api/runs/{earlier}").raise_for_status()

    model = data.go("review")

    assert model.step == "model" and "deleted" in model.notices and earlier not in model.text()
    assert recipe_started_from(studio, model.press("Start from the base").go("review"))["start_from"] is None


@pytest.mark.parametrize(("step", "field"), [("model", "hub_token"), ("settings", "wandb_key")])
def test_a_secret_outlasts_a_space_and_has_a_button_to_forget_it(studio, data, step, field):
    saved = studio.home / field.replace("_", "-")
    data.go(step).press("Continue", **{field: "hf_secret"})

    data.go(step).press("Continue", **{field: " "})

    assert saved.read_text() == "hf_secret"
    assert "Forget the saved" not in data.go(step).press("Forget the saved").text()
    assert not saved.read_text()


def test_a_pasted_hub_address_becomes_its_id(data):
    address = "https://huggingface.co/owner/name/tree/v2"

    model = data.go("model").press("Continue", model="", other_model=address).go("model")

    assert (model.value("other_model"), model.value("revision")) == ("owner/name", "v2")


def test_the_form_offers_chat_templates_last_answers_and_evaluation_splits(studio, data):
    settings = data.go("settings")
    assert "last_answer" in settings.all("//select[@name='train_on']/option/@value")
    assert "qwen2.5" in settings.text("//*[@id='chat_template-names']")
    refused = settings.press("Continue", chat_template="no-such-template")
    assert refused.step == "settings" and "no-such-template" in refused.problem("chat_template")

    hub = {"eval_dataset": "other", "other_eval_dataset": "https://huggingface.co/datasets/owner/name"}
    yaml = settings.type(**hub, eval_dataset_config="main", eval_dataset_split="test").text("//*[@id='yaml']")
    assert "eval_dataset: owner/name eval_dataset_config: main eval_dataset_split: test" in yaml

    review = settings.press("Continue", chat_template="qwen2.5", train_on="last_answer")
    recipe = recipe_started_from(studio, review)
    assert (recipe["chat_template"], recipe["train_on"]) == ("qwen2.5", "last_answer")


def test_the_data_step_names_the_columns_that_are_not_used(studio):
    data = begin(studio, "tickets.csv", TICKETS)

    shown = data.type(prompt="{message}", answer="{team}")

    assert '"note"' in shown.notices
    assert '"note"' not in data.type(prompt="{message} {note}", answer="{team}").notices
