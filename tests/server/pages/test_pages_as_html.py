"""Pages as the server sends them, without a browser. Workers are scripted, but imports are real."""

import html
import re
from importlib.resources import files

import pytest
from studio_process import wait_until

from tuneloft.hardware.device import Device
from tuneloft.models import catalog
from tuneloft.recipe import Recipe
from tuneloft.recipe.cluster import Cluster
from tuneloft.recipe.presets import PRESETS
from tuneloft.server.pages import recipe_form

HOSTILE = "<script>alert(1)</script>"
GIB = 2**30


@pytest.fixture(scope="module")
def client(scripted_studio):
    scripted_studio.client.follow_redirects = True
    return scripted_studio.client


def add_dataset(client, name, text):
    return client.post("/api/datasets", files={"file": (name, text)}).raise_for_status().json()["id"]


@pytest.fixture(scope="module")
def dataset(client):
    rows = "".join(f"Question {n},{HOSTILE} {n}\n" for n in range(1, 121))
    return add_dataset(client, "rows.csv", "question,answer\n" + rows)


@pytest.fixture
def draft(client, dataset):
    """The address that a new draft's steps are under."""
    return client.get("/new", params={"dataset": dataset}).url.path.removesuffix("/data")


def problem_at(response, field):
    return html.unescape(re.search(rf'id="{field}-problem"[^>]*>(.*?)</p>', response.text, re.S)[1])


def test_every_recipe_field_is_in_the_wizard_with_its_help(client, draft):
    client.get(f"{draft}/data")
    pages, steps = "", ("source", "data", "model", "settings")
    for task in ("kto", "grpo"):
        client.post(f"{draft}/data", data={"task": task})
        pages += "".join(client.get(f"{draft}/{step}").text for step in steps)
    words = html.unescape(re.sub("</?code>", "`", pages))
    of_cluster = {f"cluster_{name}": field for name, field in Cluster.model_fields.items()}
    for name, field in (Recipe.model_fields | of_cluster).items():
        if name not in ("dataset", "start_from", "cloned_from", "rewards", "graders", "cluster"):
            assert f'name="{name}"' in pages
            assert field.description in words


def test_a_recipe_survives_the_form():
    recipe = Recipe(
        model="a/b",
        dataset="c",
        prompt=" {x}\n",
        special_tokens=["<a,b>", "<c d>"],
        target_modules=["q_proj", "v_proj"],
        thinking=False,
        holdout=0,
        learning_rate=2e-5,
        epochs=2,
        rewards=["length", {"name": "regex", "pattern": " a", "weight": 0}, {"name": "f", "code": "\n f=1"}],
        cluster={"target": "slurm", "nodes": 2, "partition": "gpu", "by_hand": True},
    )
    assert recipe_form.to_recipe(recipe_form.to_form(recipe.model_dump())) == recipe


def test_every_mistake_is_shown_at_its_field(client, draft):
    page = client.post(f"{draft}/settings", data={"lora_rank": "1.5", "holdout": "0.9", "seed": HOSTILE})
    assert page.url.path.endswith("/settings")
    assert "whole number" in problem_at(page, "lora_rank")
    assert "0.5" in problem_at(page, "holdout")
    assert problem_at(page, "batch_size") == ""
    assert HOSTILE not in page.text

    corrected = {"lora_rank": "", "holdout": "", "seed": ""}
    page = client.post(f"{draft}/settings", data=corrected | {"epochs": "1", "max_steps": "5"})
    assert "not both" in problem_at(page, "epochs") and "not both" in problem_at(page, "max_steps")


def test_a_wrong_path_is_explained_and_kept(client, draft):
    page = client.post(f"{draft}/hub", data={"source": "./nowhere.csv", "dataset_split": "test"})
    assert "There is no file ./nowhere.csv" in problem_at(page, "source")
    assert 'value="test"' in client.get(f"{draft}/source").text


def test_the_hub_token_is_saved_and_never_shown(client, draft, scripted_studio):
    client.post(f"{draft}/model", data={"model": "google/gemma-3-4b-it", "hub_token": "hf_secret"})
    assert (scripted_studio.home / "hub-token").read_text() == "hf_secret"
    drafts = "".join(path.read_text() for path in (scripted_studio.home / "drafts").iterdir())
    page = client.get(f"{draft}/model").text
    assert "Saved." in page and "hf_secret" not in page + drafts


def test_start_twice_is_one_run_which_can_be_trained_further(client, draft, scripted_studio):
    first, second = (client.post(f"{draft}/start").url.path for _ in range(2))
    assert first == second
    run = scripted_studio.wait_for_run(first.removeprefix("/runs/"))
    assert run["name"] in client.get("/").text
    further = client.post(f"{first}/further").url.path.removesuffix("/data")
    next_run = client.post(f"{further}/start").url.path.removeprefix("/runs/")
    assert scripted_studio.wait_for_run(next_run)["recipe"]["start_from"] == run["id"]


def test_a_dataset_is_browsed_searched_and_deleted(client, dataset):
    first, last = (client.get(f"/datasets/{dataset}", params={"offset": offset}).text for offset in (0, 100))
    assert first.count("Question ") == 50 and ">Next<" in first and HOSTILE not in first
    assert last.count("Question ") == 20 and ">Next<" not in last
    found = client.get(f"/datasets/{dataset}", params={"q": "QUESTION 12"}).text
    assert re.findall(r"Question \d+", found) == ["Question 12", "Question 120"]
    assert HOSTILE not in client.get(f"/datasets/{dataset}", params={"q": HOSTILE}).text

    spare = add_dataset(client, "spare.csv", "question,answer\na,b\n")
    draft = client.get("/new", params={"dataset": spare}).url.path
    assert "spare.csv" not in client.post(f"/datasets/{spare}/delete").text
    assert "no longer in the studio" in client.get(draft).text


@pytest.mark.parametrize("path", ["/nowhere", "/runs/<b>x", "/datasets/<b>x", "/new/0123456789ab/data"])
def test_what_is_missing_gets_a_page(client, path):
    page = client.get(path)
    assert page.status_code == 404
    assert "There is nothing here" in page.text and "<b>" not in page.text


def test_a_cluster_is_checked_by_field_and_keeps_only_its_own_settings(client, draft):
    slurm = {"processes": "8", "cluster_target": "slurm", "cluster_nodes": "two", "cluster_partition": "a b"}
    page = client.post(f"{draft}/settings", data=slurm | {"cluster_image": "left/over"})
    assert "whole number" in problem_at(page, "cluster_nodes")
    assert "without spaces" in problem_at(page, "cluster_partition")

    page = client.post(f"{draft}/settings", data={"cluster_target": "kubernetes", "cluster_nodes": "2"})
    assert "“Volume claim”, “Mount path”" in problem_at(page, "cluster_target")
    client.post(
        f"{draft}/settings", data={"cluster_volume_claim": "shared", "cluster_mount_path": "/mnt/none"}
    )
    yaml = re.search(r'id="yaml".*?</pre>', client.get(f"{draft}/settings").text, re.S)[0]
    assert "  nodes: 2\n" in yaml and "partition" not in yaml

    # No pod could see this home's job folders.
    review = wait_until(lambda: 'id="plan"' in (text := client.get(f"{draft}/review").text) and text)
    assert "The plan for 16 ×" in review and "cannot start from here" in review
    assert f"{draft}/start" not in review


def test_every_preset_survives_the_form():
    for preset in PRESETS.values():
        assert recipe_form.to_recipe(recipe_form.to_form(preset.recipe.model_dump())) == preset.recipe


def test_a_preset_fills_every_step(client, draft):
    filled = client.post(f"{draft}/preset", data={"preset": "play-2048-gpt-oss"}).url.path.removesuffix(
        "/data"
    )
    wait_until(lambda: 'name="use-play_2048" checked' in client.get(f"{filled}/rewards").text)
    settings = client.get(f"{filled}/settings").text
    assert "model: openai/gpt-oss-20b" in settings and "num_generations: 4" in settings
    assert "gpt-oss" not in client.get(f"{draft}/settings").text


def test_a_sample_of_prompts_brings_its_reward(client, draft):
    client.post(f"{draft}/source", data={"source": "sample:play-2048"})
    page = wait_until(lambda: "use-length" in (text := client.get(f"{draft}/rewards").text) and text)
    assert re.findall(r'name="use-(\w+)" checked', page) == ["play_2048"]


def test_no_template_needs_what_the_content_security_policy_forbids():
    templates = list((files("tuneloft.web") / "templates").rglob("*.html"))
    forbidden = re.compile(r"<style|<[^<>{]*\sstyle=|\son[a-z]+=|hx-on|<script(?![^>]*src=)|\|\s*safe")
    assert templates and [path.name for path in templates if forbidden.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("kind", "gib", "name"),
    [("cpu", 64, "SmolLM2 135M"), ("cuda", 6, "Qwen3.5 0.8B"), ("rocm", 24, "Qwen3.5 4B")],
)
def test_the_suggested_model_suits_the_device_and_needs_no_account(kind, gib, name):
    model = catalog.suggest_model(Device(kind=kind, name="", total_bytes=gib * GIB, free_bytes=gib * GIB))
    assert (model.name, model.gated) == (name, False)
