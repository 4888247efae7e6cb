"""A stored recipe says which format it is in, and that is no setting."""

import json

import pytest

from tuneloft.errors import InputError
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import TrainSpec
from tuneloft.recipe import Recipe, parse_recipe
from tuneloft.server.pages.recipe_form import form_fields, to_form, to_recipe

RECIPE = Recipe(model="m", dataset="d", rewards=["length"], seed=1)


def test_a_stored_recipe_has_its_version_and_reads_back():
    assert json.loads(RECIPE.model_dump_json())["version"] == 1
    assert Recipe.model_validate_json(RECIPE.model_dump_json()) == RECIPE
    assert parse_recipe(RECIPE.model_dump()) == RECIPE


def test_one_without_a_version_is_the_first():
    assert Recipe.model_validate_json(RECIPE.model_dump_json(exclude={"version"})) == RECIPE


def test_a_job_from_a_newer_release_is_refused_for_that_and_not_for_its_settings(tmp_path):
    spec = TrainSpec(recipe=RECIPE).model_dump(mode="json")
    spec["recipe"] |= {"version": 2, "new_setting": True}
    (tmp_path / "job.json").write_text(json.dumps(spec))

    with pytest.raises(InputError, match=r"up to version 1, and this one is 2\. Update Tuneloft"):
        JobFolder(tmp_path).read_spec()


def test_the_version_is_in_neither_the_form_nor_the_yaml():
    form = to_form(RECIPE.model_dump())

    assert "version" not in {*form, *form_fields()}
    assert to_recipe(form) == RECIPE
    assert "version" not in RECIPE.to_yaml()
