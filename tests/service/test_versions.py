"""Edits and uploads make versions, and each stays whole through Delete, backup and restore."""

import io
import zipfile

import pytest
import stand_ins
from finished_datasets import jsonl, read_now, rows_of, uploaded

from tuneloft.errors import InputError, NotFoundError
from tuneloft.files import bytes_in, files_in
from tuneloft.home import Home
from tuneloft.recipe import parse_recipe
from tuneloft.service import datasets, editing, runs, storage, versions
from tuneloft.store.backup import restore_backup, write_backup
from tuneloft.store.database import Store, table_folder

ROWS = [{"q": f"What is {n} doubled?", "a": str(2 * n)} for n in range(1, 6)]
MANY = [{"q": f"Question {n} " * 20, "a": str(n)} for n in range(2000)]


@pytest.fixture
def first(store):
    return uploaded(store, ROWS)


@pytest.fixture
def other_store(tmp_path):
    (tmp_path / "other" / "jobs").mkdir(parents=True)
    return Store(Home(tmp_path / "other", tmp_path / "other" / "jobs"))


def edited(store, dataset, row=1, answer="mended"):
    return editing.make_version(store, dataset.id, {row: {"a": answer}})


def answers(store, dataset):
    return {number: cells["a"] for number, cells in rows_of(store, dataset).items()}


def on_disk(store):
    return sum({file.stat().st_ino: file.stat().st_size for file in files_in(store.home.datasets)}.values())


def test_gathered_changes_make_one_version_and_leave_the_old_one_and_the_file(store, tmp_path):
    (file := tmp_path / "mine.jsonl").write_text(jsonl(ROWS))
    first = read_now(store, datasets.add_dataset(store, str(file)))
    editing.edit_row(store, first.id, 2, {"a": "four"})
    editing.exclude_row(store, first.id, 3)
    assert editing.add_row(store, first.id, {"q": "And 6?", "a": 12}) == 6
    assert versions.newest_version(store, first.id).id == first.id

    second = editing.save(store, first.id, " Two slips ")

    assert answers(store, second) == {1: "2", 2: "four", 4: "8", 5: "10", 6: "12"}
    assert (second.version, second.parent_id, second.table.rows) == (2, first.id, 5)
    assert (versions.what_changed(second), second.edit.note) == (
        "1 row edited, 1 excluded, 1 added",
        "Two slips",
    )
    assert list(rows_of(store, first).values()) == ROWS
    assert file.read_text() == jsonl(ROWS)
    assert editing.unsaved_of(store, first.id).rows == {}
    assert editing.save(store, first.id).id == second.id
    assert datasets.add_dataset(store, str(file)).id == first.id


def test_an_edit_through_an_old_version_keeps_the_later_ones(store, first):
    second = edited(store, first)
    datasets.delete_dataset(store, first.id)
    editing.edit_row(store, first.id, 2, {"a": "too"})

    third = editing.save(store, first.id)

    assert (third.version, third.parent_id) == (3, second.id)
    assert answers(store, third) == {1: "mended", 2: "too", 3: "6", 4: "8", 5: "10"}


def test_no_row_number_is_given_twice_and_an_excluded_row_can_come_back(store, first):
    second = editing.make_version(store, first.id, {}, add=[{"a": "six"}])
    third = editing.make_version(store, second.id, {}, exclude=[5, 6])
    branch = editing.make_version(store, first.id, {}, add=[{"a": "seven"}])
    assert answers(store, branch)[7] == "seven"
    datasets.delete_dataset(store, branch.id)

    assert editing.open_row(store, first.id, 6).excluded
    editing.edit_row(store, third.id, 6, {})

    assert answers(store, editing.save(store, third.id)) == {1: "2", 2: "4", 3: "6", 4: "8", 6: "six"}


def test_an_excluded_row_comes_back_whole_even_without_the_first_version(store, first):
    second = edited(store, first, 1)
    third = editing.make_version(store, second.id, {}, exclude=[1, 2])
    datasets.delete_dataset(store, first.id)

    assert editing.open_row(store, third.id, 2).cells == ROWS[1]
    back = rows_of(store, editing.make_version(store, third.id, {1: {"q": "Again?"}, 2: {"a": "four"}}))

    assert (back[1], back[2]) == ({"q": "Again?", "a": "mended"}, ROWS[1] | {"a": "four"})


def test_a_conversation_of_roles_alone_is_an_empty_row(store, first):
    with pytest.raises(InputError, match="is empty"):
        editing.add_row(store, first.id, {"q": [{"role": "user", "content": " "}]})

    assert editing.add_row(store, first.id, {"q": [{"role": "user", "content": "Hi"}]}) == 6


def test_a_change_that_is_taken_back_is_no_change(store, first):
    editing.edit_row(store, first.id, 1, {"a": "x"})
    editing.edit_row(store, first.id, 1, {"a": "2"})
    editing.exclude_row(store, first.id, editing.add_row(store, first.id, {"a": "x"}))

    assert editing.unsaved_of(store, first.id).rows == {}


def test_an_unreadable_row_can_be_typed_or_excluded(store):
    first = uploaded(store, [ROWS[0], '{"q": "broken', ROWS[2], '{"q": ', ROWS[4]])
    assert first.table.unreadable == 2
    editing.edit_row(store, first.id, 2, ROWS[1])
    editing.exclude_row(store, first.id, 4)

    second = editing.save(store, first.id)

    assert (answers(store, second), second.table.unreadable) == ({1: "2", 2: "4", 3: "6", 5: "10"}, 0)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "nothing to change"),
        ({"edit": {9: {"a": "x"}}}, "has no row 9"),
        ({"edit": {1: {"answer": "x"}}}, 'no column "answer"'),
        ({"edit": {1: {"a": "x"}}, "exclude": [1]}, "both edited and excluded"),
        ({"edit": {1: {"a": "\ud800"}}}, "broken character"),
        ({"add": [{"a": [float("nan")]}]}, "NaN"),
        ({"add": [{"q": " ", "a": None}]}, "is empty"),
        ({"exclude": [1, 2, 3, 4, 5]}, "exclude every row"),
        ({"exclude": [1], "note": "x" * 501}, "500 characters"),
    ],
)
def test_a_mistake_makes_no_version(store, first, changes, said):
    with pytest.raises(InputError, match=said):
        editing.make_version(store, first.id, **{"edit": {}} | changes)

    assert [path.name for path in store.home.datasets.iterdir()] == [first.id]


def test_the_same_request_twice_makes_one_version(store, first):
    made = [editing.make_version(store, first.id, {}, add=[{"a": "new"}]).id for _ in range(2)]

    assert made[0] == made[1]
    assert len(versions.versions_of(store, first.id)) == 2


def test_an_upload_under_a_known_name_is_the_next_version(store, first):
    edited(store, first)
    third = uploaded(store, ROWS[:3])
    fourth = uploaded(store, ROWS[:2], "renamed.jsonl", version_of=first.id)
    stranger = uploaded(store, ROWS[:1], "other.jsonl")

    assert [one.version for one in (third, fourth, stranger)] == [3, 4, 1]
    assert uploaded(store, ROWS).id == first.id
    assert versions.newest_version(store, first.id).id == fourth.id
    # Its row 1 is not the edited one's.
    assert editing.open_row(store, third.id, 1).cells == ROWS[0]


def test_a_path_has_versions_and_a_file_of_that_name_elsewhere_is_another_dataset(store, tmp_path):
    added = []
    for count, folder in enumerate("aba", 1):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "train.jsonl").write_text(jsonl(ROWS[:count]))
        added.append(datasets.add_dataset(store, str(tmp_path / folder / "train.jsonl")))

    assert [(one.family, one.version) for one in added] == [
        (added[0].id, 1),
        (added[1].id, 1),
        (added[0].id, 2),
    ]
    with pytest.raises(InputError, match=f"Several datasets.*{added[1].id}@2"):
        datasets.add_dataset(store, "train.jsonl@2")


def test_a_file_that_cannot_be_read_and_a_deleted_version_take_no_other_number(queue, first):
    store = queue.store
    assert queue.until(datasets.upload_dataset(store, "rows.jsonl", io.BytesIO(b""))).status == "failed"
    second = edited(store, first)
    datasets.delete_dataset(store, second.id)

    assert (second.version, edited(store, first, answer="again").version) == (2, 3)


def test_a_recipe_names_a_version_and_its_run_is_listed(queue, first):
    store = queue.store
    second = edited(store, first)
    mix = [{"dataset": "rows.jsonl@1", "share": 0.2}]
    run = runs.start_run(store, parse_recipe(stand_ins.scripted("rows.jsonl@latest", name="mine", mix=mix)))

    assert (run.dataset_id, run.dataset_version) == (second.id, 2)
    assert sorted((use.run.name, use.version) for use in datasets.uses_of(store, first.id)) == [
        ("mine", 1),
        ("mine", 2),
    ]
    assert "the run mine" in storage.removal_of(store, f"dataset:{first.id}").obstacle
    with pytest.raises(InputError, match=r"no version 7. Choose from 1, 2"):
        datasets.add_dataset(store, "rows.jsonl@7")
    with pytest.raises(InputError, match="no dataset here is called rose"):
        datasets.add_dataset(store, "rose@1")


def test_storage_counts_shared_rows_once_and_deleting_leaves_the_others_whole(store):
    first = uploaded(store, MANY)
    alone = on_disk(store)
    second = edited(store, first)
    editing.exclude_row(store, second.id, 2)

    def listed():
        return {item.title: item for item in storage.usage(store).items if item.kind == "dataset"}

    assert on_disk(store) - alone < 1000 < alone / 100
    assert sum(item.size_bytes for item in listed().values()) == on_disk(store)
    assert "shares its unchanged rows with version 2" in listed()["rows.jsonl, version 1"].consequence
    assert "no file holds these rows" in listed()["rows.jsonl, version 2"].consequence
    assert "1 unsaved change" in listed()["rows.jsonl, version 2"].consequence

    storage.free(store, f"dataset:{first.id}")
    assert list(rows_of(store, second).values()) == [MANY[0] | {"a": "mended"}, *MANY[1:]]
    assert listed()["rows.jsonl, version 2"].size_bytes == on_disk(store) > alone

    storage.free(store, f"dataset:{second.id}")
    assert bytes_in(store.home.datasets) == 0
    with pytest.raises(NotFoundError):
        editing.open_row(store, second.id, 1)


def test_a_backup_holds_shared_rows_once_and_restores_every_version(store, other_store, tmp_path):
    family = [uploaded(store, MANY)]
    family += [edited(store, family[-1], row) for row in (1, 2)]
    editing.exclude_row(store, family[0].id, 9)
    write_backup(store, tmp_path / "backup.zip")

    assert restore_backup(other_store, tmp_path / "backup.zip").datasets == 3
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        assert sum(name.endswith("rows.jsonl") for name in archive.namelist()) == 1
    assert on_disk(other_store) == on_disk(store)
    restored = versions.versions_of(other_store, family[0].id)[::-1]
    assert [(one.id, one.version, one.edit) for one in restored] == [
        (one.id, one.version, one.edit) for one in family
    ]
    assert [rows_of(other_store, one) for one in restored] == [rows_of(store, one) for one in family]
    assert editing.unsaved_of(other_store, family[0].id).rows == {9: None}


def test_a_restored_version_whose_number_is_taken_gets_the_next(store, first, other_store, tmp_path):
    theirs = edited(store, first, answer="theirs")
    write_backup(store, tmp_path / "backup.zip")
    ours = edited(other_store, uploaded(other_store, ROWS), answer="ours")

    notes = restore_backup(other_store, tmp_path / "backup.zip").notes

    assert notes == ["The backup's version 2 of rows.jsonl is 3 here."]
    assert [one.id for one in versions.versions_of(other_store, first.id)] == [theirs.id, ours.id, first.id]


def test_a_backup_that_lacks_the_shared_rows_is_refused(store, first, other_store, tmp_path):
    edited(store, first)
    write_backup(store, tmp_path / "backup.zip")
    with (
        zipfile.ZipFile(tmp_path / "backup.zip") as whole,
        zipfile.ZipFile(tmp_path / "part.zip", "w") as part,
    ):
        for name in (name for name in whole.namelist() if not name.endswith("rows.jsonl")):
            part.writestr(name, whole.read(name))

    with pytest.raises(InputError, match=r"damaged.*are missing"):
        restore_backup(other_store, tmp_path / "part.zip")
    assert not table_folder(other_store, first.id).exists()
