import re
import runpy
from pathlib import Path

import pytest

from tuneloft.recipe import load_recipe

ROOT = Path(__file__).resolve().parents[2]


def test_the_table_of_settings_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "update_recipes.py"))

    assert script["PAGE"].read_text() == script["page"](), "Run docs/update_recipes.py"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_each_example_is_a_recipe(path):
    assert load_recipe(path).model in path.read_text()


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    ]

    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
