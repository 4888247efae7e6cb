import runpy

from manual import ROOT


def test_the_table_of_settings_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "update_recipes.py"))

    assert script["PAGE"].read_text() == script["page"](), "Run docs/update_recipes.py"
