"""Trials through the real server and real workers."""

import json
import subprocess

import pytest
import yaml
from studio_process import TUNELOFT, StudioProcess, environment_for

from tuneloft.data.samples import SAMPLES
from tuneloft.grading.scorer import CODE_TASKS
from tuneloft.home import Home
from tuneloft.protocol.rewards import Completion, Group, StepCompletions, completions_file
from tuneloft.recipe import parse_recipe
from tuneloft.store.database import Store
from tuneloft.store.tables import Run, Status

ROWS = "question,answer,bonus\n,skipped,0\n" + "".join(
    f"What is {n} doubled?,{2 * n},{n}\n" for n in range(9)
)
BONUS = "import sys; print('Loaded')\n"
BONUS += "def mine(bonus): return [int(b) + 100 * bool(sys.modules.get('torch')) for b in bonus]"


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    with StudioProcess(tmp_path_factory.mktemp("studio")) as studio:
        studio.dataset = studio.client.post("/api/datasets", files={"file": ("rows.csv", ROWS)}).json()["id"]
        yield studio


def trial(studio, rewards, texts=(), position=0, **settings):
    recipe = {"model": "some/model", "dataset": studio.dataset, "rewards": rewards, **settings}
    return studio.client.post("/api/trials", json={"recipe": recipe, "texts": texts, "position": position})


def test_typed_texts_are_scored_against_a_row(studio):
    rewards = [{"name": "exact_match", "weight": 2}, {"name": "mine", "code": BONUS}]

    done = trial(studio, rewards, ["6", "7"], position=3).json()

    report = done["report"]
    assert (report["row"], report["messages"][0]["content"], report["answer"]) == (
        6,
        "What is 3 doubled?",
        "6",
    )
    assert [text["rewards"] for text in report["texts"]] == [{"exact_match": n, "mine": 3} for n in (1, 0)]
    assert [text["reward"] for text in report["texts"]] == [5, 3]
    assert report["printed"] == "Loaded\n"
    assert '"status": "finished"' in studio.client.get(f"/api/trials/{done['id']}/events").text


def test_mistakes_are_explained(studio):
    failing = [{"name": "mine", "code": "def mine(bonus):\n    return bonus[5]"}]
    responses = {
        "The reward mine, line 2: IndexError": trial(studio, failing, ["x"]),
        "9 usable rows": trial(studio, ["length"], ["x"], position=9),
        "this data has none": trial(studio, ["exact_match"], ["x"], dataset="sample:play-2048"),
        "Did you mean length?": trial(studio, ["lenght"], ["x"]),
        "GRPO needs a reward": trial(studio, [], ["x"]),
        "at most 64": trial(studio, ["length"], ["x"] * 65),
    }

    for message, response in responses.items():
        assert response.status_code in (400, 422)
        assert message in response.json()["detail"]


def test_a_run_with_a_wrong_reward_is_never_queued(studio):
    recipe = {"model": "some/model", "dataset": studio.dataset, "rewards": ["lenght"]}

    assert (
        "Did you mean length?" in studio.client.post("/api/runs", json=recipe).json()["problems"]["rewards"]
    )


@pytest.mark.slow
def test_the_model_writes_samples(studio, tiny_model):
    counting = {"name": "tokens", "code": "def tokens(completion_ids): return map(len, completion_ids)"}
    settings = {"model": str(tiny_model), "num_generations": 3, "max_completion_length": 5}
    studio.client.timeout = 500

    report = trial(studio, [counting], **settings).raise_for_status().json()["report"]
    typed = trial(studio, [counting], ["Hello world"], **settings).raise_for_status().json()["report"]

    assert len({text["text"] for text in report["texts"]}) == 3
    assert [text["reward"] for text in report["texts"]] == [5, 5, 5]
    assert "3 of the 3 samples were cut off" in report["notes"][-2]
    assert "would teach nothing" in report["notes"][-1]
    assert typed["texts"][0]["reward"] == 3


def command(studio, *arguments):
    done = subprocess.run(
        [*TUNELOFT, *arguments], env=environment_for(studio.home), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("sample", [one for one in SAMPLES if one.rewards], ids=lambda one: one.name)
def test_each_coding_sample_asks_for_what_its_reward_runs(studio, sample, working_sandbox, tmp_path):
    recipe = {"model": "some/model", "dataset": sample.address, "rewards": list(sample.rewards)}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    code = (
        "def strategy(board): return 'left' if any(row[3] for row in board) else 'right'\n"
        "def matmul(A, B): return [[sum(a * b for a, b in zip(r, c)) for c in zip(*B)] for r in A]"
    )

    report = json.loads(command(studio, "rewards", "try", tmp_path / "recipe.yaml", "--text", code, "--json"))

    assert f"Define {CODE_TASKS[sample.rewards[0]].FUNCTION}(" in report["messages"][0]["content"]
    assert report["texts"][0]["reward"] > 0
    assert set(sample.rewards) <= studio.client.get("/api/rewards").json()["built_in"].keys()


def test_completions_are_read_by_step(studio):
    store = Store(Home(studio.home, studio.home / "jobs"))
    recipe = parse_recipe({"model": "m", "dataset": studio.dataset, "rewards": ["length"]})
    names = {"name": "rewarded", "model": "m", "dataset_name": "rows.csv", "dataset_id": studio.dataset}
    run = Run(recipe=recipe, status=Status.stopped, step=2, **names)
    with store.write() as session:
        session.add(run)
    # The third is from before a resume went back.
    for step in (1, 2, 3):
        text = f"Try {step}\x1b[2J"
        one = Completion(text=text, tokens=2, stopped=False, rewards={"length": 0.5}, reward=0.5, advantage=0)
        group = Group(row=3, messages=[{"role": "user", "content": "Hi"}], answer=None, completions=[one])
        file = completions_file(store.folder(run).path, step)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(StepCompletions(step=step, groups=[group]).model_dump_json())

    assert studio.client.get("/api/runs/rewarded/completions").json()["step"] == 2
    assert "from 1 to 2" in studio.client.get("/api/runs/rewarded/completions?step=3").json()["detail"]
    shown = command(studio, "completions", "rewarded", "--step", "1")
    assert "Reward 0.5 (length 0.5)\n  Try 1\\x1b[2J [cut off]" in shown
