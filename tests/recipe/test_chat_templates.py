"""`chat_template`: a known name, a file or a template's text."""

import pytest

from tuneloft.recipe import Recipe, RecipeError
from tuneloft.recipe.chat_templates import known_templates, template_text
from tuneloft.recipe.yaml_files import locate_files
from tuneloft.service import runs

TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"


@pytest.mark.parametrize("name", ["qwen2.5", "Qwen2_5", "qwen-2.5"])
def test_a_name_is_known_however_it_is_spelt(name):
    assert template_text(name) == known_templates()["qwen2.5"].read_text()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "There is no file"),
        (b"Just words", "holds no Jinja template"),
        ("{{ 'é' }}".encode("latin-1"), "is not UTF-8"),
        (b"{{" * 600_000, "over 1 MB"),
    ],
    ids=["missing", "prose", "Latin-1", "large"],
)
def test_a_bad_file_is_refused_with_its_fault(content, problem, tmp_path):
    if content:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(RecipeError, match=f"chat_template: .*{problem}"):
        template_text(str(tmp_path / "mine.jinja"))


def test_a_run_keeps_the_text_of_a_file_beside_its_recipe(queue, tmp_path):
    (tmp_path / "mine.jinja").write_text(TEMPLATE)
    recipe = Recipe(model="some/model", dataset=queue.dataset.id, chat_template="mine.jinja")

    run = runs.start_run(queue.store, locate_files(recipe, tmp_path / "recipe.yaml"))
    (tmp_path / "mine.jinja").unlink()

    assert runs.get_run(queue.store, run.id).recipe.chat_template == TEMPLATE
    assert template_text(runs.clone_recipe(queue.store, run.id).chat_template) == TEMPLATE
