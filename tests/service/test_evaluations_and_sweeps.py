"""Verdicts, scorings, comparisons and sweeps, with stand-in workers."""

import csv
import io
import json

import pytest
import stand_ins

from tuneloft.errors import ConflictError, NotFoundError
from tuneloft.recipe import RecipeError, parse_recipe
from tuneloft.service import comparing, evaluations, runs, sweeps
from tuneloft.store import history
from tuneloft.store.tables import Run


def test_a_verdict_and_its_answers_are_served(stand_in_studio):
    studio, get = stand_in_studio, lambda path: stand_in_studio.client.get(path).raise_for_status().json()
    recipe = stand_ins.scripted(studio.dataset, {"judged": True})
    run = studio.wait_for_run(studio.client.post("/api/runs", json=recipe).json()["id"])
    ours = f"/api/runs/{run['id']}"

    assert run["verdict"]["conclusion"] == get("/api/runs")[0]["verdict_outcome"] == "better"
    assert [(sample["step"], sample["answer"]) for sample in get(f"{ours}/samples")] == [(6, "Try 6")]
    page = get(f"{ours}/answers?offset=1&limit=1")
    assert (page["total"], [answer["row"] for answer in page["answers"]]) == (3, [1])
    assert get(f"{ours}/answers?offset=99")["answers"] == []

    scoring = studio.client.post(f"{ours}/scorings", json={"dataset": studio.dataset, "answers": 2}).json()
    assert scoring["verdict"]["tuned"]["loss"] == 1
    assert get(f"/api/scorings/{scoring['id']}/answers")["total"] == 2
    assert get(f"{ours}/scorings") == [scoring]
    studio.client.delete(ours).raise_for_status()
    assert not (studio.home / "jobs" / scoring["id"]).exists()


def test_train_prints_the_sentence_and_eval_the_scores(tuneloft, recipe, rows_file, tmp_path):
    assert "The tuned model is better." in tuneloft("train", recipe({"judged": True}))[1]

    status, out, _ = tuneloft("eval", "first", "--dataset", rows_file, "--json")
    assert (status, json.loads(out)["base"]["loss"], json.loads(out)["tuned"]["exact_match"]) == (0, 2, 1)
    assert "-1.000 (-1.500 to -0.500)" in tuneloft("eval", "first", "--dataset", rows_file)[1]
    (tmp_path / "empty.csv").touch()
    for unusable in ("empty.csv", "missing.csv"):
        assert tuneloft("eval", "first", "--dataset", tmp_path / unusable, "--json")[:2] == (2, "")


def test_a_scoring_waits_for_the_device_and_holds_its_run(queue):
    judged, training = queue.finished(), queue.until_step(queue.start({"hold_at": 1}), 1)
    scoring = evaluations.start_evaluation(queue.store, judged.id, queue.dataset.id)

    assert queue.until(scoring, lambda job: job.stage == "evaluate").status == "queued"
    assert evaluations.start_evaluation(queue.store, judged.id, queue.dataset.id).id == scoring.id
    with pytest.raises(ConflictError, match="being scored"):
        runs.delete_run(queue.store, judged.id)
    queue.release(training)
    assert queue.until(scoring).started_at >= queue.now(training).ended_at


def test_the_held_out_loss_is_that_of_the_weights_that_were_kept(queue):
    assert queue.finished(keep_best=True).held_out_loss == pytest.approx(2 / 3)


def test_a_sweep_in_a_recipe_file_is_trained_and_ranked(tuneloft, recipe, queue):
    grid = {"learning_rate": [0.1, "1e-3", 0.001, 0.01]}
    status, out, _ = tuneloft("train", recipe(sweep=grid), "--json")

    sweep = json.loads(out)
    ranked = [(run["rank"], run["settings"]["learning_rate"]) for run in sweep["runs"]]
    assert (status, ranked, sweep["caveat"]) == (0, [(1, 0.001), (2, 0.01), (3, 0.1)], None)
    assert sweep["runs"][0]["name"] == "first learning_rate=0.001"
    assert "0.3333" in tuneloft("sweep", sweep["id"])[1]
    assert "first" in tuneloft("plan", recipe(sweep=grid))[2]

    ids = [run["id"] for run in sweep["runs"]]
    compared = json.loads(tuneloft("compare", *ids[:2], "--json")[1])
    assert compared["differences"] == {"learning_rate": [0.001, 0.01]}
    for id in ids:
        runs.delete_run(queue.store, id)
    with pytest.raises(NotFoundError):
        sweeps.ranking(queue.store, sweep["id"])


def test_a_sweep_is_queued_once_and_stops_as_one(stand_in_studio):
    client = stand_in_studio.client
    body = stand_ins.scripted(stand_in_studio.dataset, {"hold_at": "prepare"}, sweep={"seed": [1, 2]})
    first, again = (
        client.post("/api/sweeps", json=body, headers={"Idempotency-Key": "s"}).json() for _ in "12"
    )

    client.post(f"/api/sweeps/{first['id']}/stop").raise_for_status()

    assert [sweep["id"] for sweep in client.get("/api/sweeps").json()] == [first["id"]] == [again["id"]]
    assert "differ in seed" in first["caveat"]
    assert [stand_in_studio.wait_for_run(run["id"])["status"] for run in first["runs"]] == ["stopped"] * 2


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ([1, 2], "a list of values"),
        ({"lora_rank": 8}, "Give 'lora_rank' a list"),
        ({"lora_rnak": [8]}, "Did you mean lora_rank"),
        ({"lora_rank": [8, 0]}, "lora_rank: Input should be greater"),
        ({"holdout": [0.1, 0]}, "ranked on held-out rows"),
        ({name: list(range(1, 1001)) for name in ("seed", "lora_rank", "max_steps")}, "the limit is 64"),
    ],
)
def test_a_mistake_refuses_the_whole_grid(store, grid, words):
    with pytest.raises(RecipeError, match=words):
        sweeps.start_sweep(store, parse_recipe(stand_ins.scripted("sample:support-tickets")), grid)

    assert runs.list_runs(store) == []


def test_a_missing_file_leaves_nothing_of_a_sweep(tuneloft, recipe, queue):
    status, _, err = tuneloft("train", recipe(sweep={"dataset": [queue.dataset.id, "missing.csv"]}))

    assert (status, "no file missing.csv" in err) == (2, True)
    assert runs.list_runs(queue.store) == list(queue.store.home.jobs.iterdir()) == []


def test_names_stay_text_in_the_metrics_file(queue):
    both = [queue.finished(name=name, max_steps=3) for name in ('=SUM(1,2)+"x"', "größe\nzwei")]

    text = "".join(comparing.metrics_csv(queue.store, both)).encode().decode("utf-8-sig")

    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["run_name"] for row in rows] == ['\'=SUM(1,2)+"x"'] * 3 + ["größe\nzwei"] * 3
    assert [(row["step"], row["loss"], row["held_out_loss"]) for row in rows[:2]] == [
        ("1", "1.0", ""),
        ("2", "0.5", ""),
    ]
    assert float(rows[2]["held_out_loss"]) == 2 / 3


def test_each_reward_and_rank_has_a_column_of_its_own(queue):
    run = queue.start(rewards=["correct_number"], processes=2)
    ranks = [{"tokens": 10, "seconds": 1, "memory_bytes": 5}, {"tokens": 12, "seconds": 1, "memory_bytes": 6}]
    with queue.store.write() as session:
        step = {"step": 1, "reward": 1.0, "rewards": {"correct_number": 0.5}, "ranks": ranks}
        history.record_metrics(session, session.get_one(Run, run.id), [step])

    (row,) = csv.DictReader("".join(comparing.metrics_csv(queue.store, [run])).splitlines())

    assert (row["reward:correct_number"], row["rank1:tokens"]) == ("0.5", "12")
    assert "rewards" not in row


def test_a_grpo_sweep_is_ranked_by_reward(queue):
    recipe = parse_recipe(stand_ins.scripted(queue.dataset.id, {"judged": True}, rewards=["correct_number"]))
    sweep = sweeps.start_sweep(queue.store, recipe, {"seed": [1, 2]})
    for place in sweeps.ranking(queue.store, sweep.id).places:
        run = queue.until(place.run)
        run.verdict.tuned.reward = run.recipe.seed / 10
        with queue.store.write() as session:
            session.get_one(Run, run.id).verdict = run.verdict

    places = sweeps.ranking(queue.store, sweep.id).places

    assert [(place.rank, place.settings["seed"]) for place in places] == [(1, 2), (2, 1)]


def test_the_api_and_the_page_show_a_sweep_over_graders(stand_in_studio):
    client = stand_in_studio.client
    body = stand_ins.scripted(stand_in_studio.dataset, sweep={"graders": [["valid_json"]]})
    sweep = client.post("/api/sweeps", json=body).raise_for_status().json()
    (run,) = sweep["runs"]
    stand_in_studio.wait_for_run(run["id"])

    assert sweep["grid"] == {"graders": [[{"name": "valid_json"}]]}
    assert "valid_json" in client.get(f"/sweeps/{sweep['id']}").raise_for_status().text
    client.delete(f"/api/runs/{run['id']}").raise_for_status()


def test_a_sweep_varies_settings_that_have_parts(tuneloft, recipe, queue, rows_file):
    mixes = [[], [{"dataset": str(rows_file), "share": 0.2}]]
    status, out, err = tuneloft("train", recipe(sweep={"graders": [["valid_json"]], "mix": mixes}))

    (sweep,) = sweeps.list_sweeps(queue.store)
    places = sweeps.ranking(queue.store, sweep.id).places
    assert (status, "valid_json" in out) == (0, True), err
    assert [[one["share"] for one in mix] for mix in sweep.grid["mix"]] == [[], [0.2]]
    assert [place.settings["graders"] for place in places] == [[{"name": "valid_json"}]] * 2
    assert places[0].run.name == "first graders=[{'name': 'valid_json'}] mix=[]"
