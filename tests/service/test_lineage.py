"""A run's name and notes, and what it knows of its parent and its data."""

import pytest

from tuneloft.errors import InputError
from tuneloft.queue.kinds import kind_of
from tuneloft.service import lineage, runs


def test_a_run_is_renamed_and_noted_each_without_the_other(queue, tuneloft, recipe):
    assert tuneloft("train", recipe())[0] == 0
    assert tuneloft("note", "first", "Try more\r\nepochs. ")[0] == 0
    assert tuneloft("rename", "first", " second\ttry ")[0] == 0
    run = runs.get_run(queue.store, "second try")
    assert (run.name, run.user_notes) == ("second try", "Try more\nepochs.")
    assert "doubles.csv, version 1\nTry more\nepochs." in tuneloft("show", run.id)[1]
    assert lineage.annotate_run(queue.store, run.id, notes="").user_notes is None


@pytest.mark.parametrize(
    "wrong", [{"name": " "}, {"name": "x" * 121}, {"name": "new", "notes": "x" * 20_001}]
)
def test_a_refused_change_changes_nothing(queue, wrong):
    run = queue.start(name="first")
    with pytest.raises(InputError, match="characters"):
        lineage.annotate_run(queue.store, run.id, **wrong)
    assert queue.now(run).name == "first"


def test_a_clone_knows_its_parent_until_that_is_deleted(queue):
    parent = queue.finished(name="parent")
    clone = queue.until(runs.start_run(queue.store, runs.clone_recipe(queue.store, "parent")))
    assert lineage.lineage_of(queue.store, clone).parent.id == parent.id
    assert lineage.lineage_of(queue.store, parent).clones == [(clone.id, clone.name)]
    clone.stage = "prepare"
    assert kind_of(clone).spec(queue.store, clone).parent.recipe == parent.recipe
    runs.delete_run(queue.store, parent.id)
    assert lineage.lineage_of(queue.store, clone).parent is None
    assert kind_of(clone).spec(queue.store, clone).parent is None


def test_a_mixed_dataset_is_read_first_and_pinned_by_its_id(queue, rows_file):
    run = queue.finished(mix=[{"dataset": str(rows_file), "share": 0.2}])
    rows_file.unlink()
    mixed = run.recipe.mix[0].dataset
    assert run.dataset_ids == [queue.dataset.id, mixed]
    clone = queue.until(runs.start_run(queue.store, runs.clone_recipe(queue.store, run.id)))
    assert (clone.status, clone.recipe.mix[0].dataset) == ("finished", mixed)
    clone.stage = "prepare"
    assert (kind_of(clone).spec(queue.store, clone).mix_tables[0] / "table.json").is_file()


def test_a_run_that_was_stopped_before_its_mix_was_read_resumes(queue, rows_file):
    run = queue.start(mix=[{"dataset": str(rows_file), "share": 0.2}])
    runs.stop_run(queue.store, run.id)
    rows = rows_file.read_text()

    rows_file.unlink()
    with pytest.raises(InputError, match=r"doubles\.csv was never read"):
        runs.resume_run(queue.store, run.id)

    rows_file.write_text(rows)
    assert queue.until(runs.resume_run(queue.store, run.id)).status == "finished"


def test_the_route_and_the_page_keep_names_and_notes_as_text(stand_in_studio):
    client = stand_in_studio.client
    recipe = {"model": "some/model", "dataset": stand_in_studio.dataset}
    id = stand_in_studio.wait_for_run(client.post("/api/runs", json=recipe).json()["id"])["id"]
    changed = client.patch(f"/api/runs/{id}", json={"name": "<b>new", "user_notes": "<i>so"}).json()
    assert (changed["name"], changed["user_notes"], changed["dataset_version"]) == ("<b>new", "<i>so", 1)
    page = client.get(f"/runs/{id}").text
    assert "&lt;b&gt;new" in page and "&lt;i&gt;so" in page and "<i>so" not in page
    refused = client.post(f"/runs/{id}/edit", data={"name": "", "notes": "kept as typed"})
    assert refused.status_code == 422 and "kept as typed" in refused.text
