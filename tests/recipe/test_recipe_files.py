"""A recipe as people type it gives the settings that they meant, or a message that names the line."""

import pytest

from tuneloft.errors import InputError
from tuneloft.models.snapshots import find_model
from tuneloft.recipe import parse_recipe
from tuneloft.recipe.chat_templates import pin_template
from tuneloft.recipe.generation import read_generation
from tuneloft.recipe.yaml_files import locate_files, read_settings


@pytest.fixture
def recipe(tmp_path):
    def read(lines, encoding="utf-8"):
        (tmp_path / "r.yaml").write_text(f"model: m\ndataset: d\n{lines}\n", encoding=encoding)
        return parse_recipe(read_settings(tmp_path / "r.yaml"))

    return read


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("name: 1.10", "1.10"),
        ("name: 2024-13-45", "2024-13-45"),
        ("answer: 007", "007"),
        ("answer: no", "no"),
        ("seed: 010", 10),
        ("max_length: 4_096", 4096),
        ("learning_rate: 2e-4", 0.0002),
        ("thinking: No", False),
        ("epochs:", None),
        ("method: QLoRA", "qlora"),
    ],
)
def test_a_value_is_what_was_typed(line, value, recipe):
    assert getattr(recipe(line), line.partition(":")[0]) == value


@pytest.mark.parametrize("text", ["Be brief:\n  one line\n", " indented\nno end", "a \n\n\n", "tab\t\r\nend"])
def test_lines_come_back_from_yaml_as_they_were(text, tmp_path):
    written = parse_recipe({"model": "m", "dataset": "d", "system": text}).to_yaml()
    (tmp_path / "r.yaml").write_text(written)

    assert parse_recipe(read_settings(tmp_path / "r.yaml")).system == text
    assert ("\n  Be brief:\n    one line\n" in written) == text.startswith("Be brief")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_by_notepad(encoding, recipe):
    assert recipe("name: Café\r", encoding).name == "Café"


def test_a_saved_recipe_reads_back_the_same(recipe, tmp_path):
    first = recipe("name: '1.0'\nlearning_rate: 1e-9\nthinking: false\nrewards: [{name: regex, weight: -1}]")
    (tmp_path / "saved.yaml").write_text(first.to_yaml())
    assert parse_recipe(read_settings(tmp_path / "saved.yaml")) == first


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("epochs: 1\nepochs: 3", r"epochs is given twice\s.*line 4"),
        ("epochs: true", "epochs: Give a number"),
        ("Learning Rate: 1", "Did you mean learning_rate"),
        ("prompt: {text}", "Put the text in quotes"),
        ("target_modules: q_proj, v_proj", "Give a list"),
        ("cluster: {target: slurm, partiton: gpu}", "cluster: partiton: .*Did you mean partition"),
        ("cluster: {nodes: 2}", "cluster: target: This is required"),
        ("rewards: [{name: regex, weight: half}]", "rewards: weight: Give a number"),
        ("7: 1\n~: 2", "7: There is no such setting"),
        ("name: !!python/object:os.PathLike {}", "not valid YAML"),
        ("#" * 1_000_000, "over 1 MB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(lines, message, recipe):
    with pytest.raises(InputError, match=message):
        recipe(lines)


@pytest.mark.parametrize("name", ["~models/small", "x" * 300])
def test_a_path_that_cannot_exist_is_kept_and_then_refused_in_words(name, tmp_path):
    given = parse_recipe({"model": name, "dataset": name, "chat_template": f"{name}.jinja"})
    located = locate_files(given, tmp_path / "r.yaml")

    assert (located.model, located.dataset) == (name, name)
    with pytest.raises(InputError, match="There is no folder"):
        find_model(located.model)
    with pytest.raises(InputError, match="Check the path"):
        pin_template(located)


def test_a_generations_file_is_read_as_a_recipes_is(tmp_path):
    (tmp_path / "rows.csv").touch()
    (file := tmp_path / "spec.yaml").write_text("source: rows.csv\nmake: Answers\nteacher: big\n")
    settings = read_generation(file)
    assert (settings.source, settings.make) == (str(tmp_path / "rows.csv"), "answers")

    file.write_text("source: rows.csv\nmake: answers\nteacher: {modle: big}\nMax Rows: 3\n")
    with pytest.raises(InputError, match=r"(?s)teacher: modle: .*Did you mean model.*Did you mean max_rows"):
        read_generation(file)
