"""The Modelfile's default system message is the one that the playground uses."""

from types import SimpleNamespace

import pytest

from tuneloft.recipe import Recipe
from tuneloft.worker.export.ollama import Frame, modelfile


@pytest.mark.parametrize(
    ("system", "opening"),
    [
        ("Be brief.", "<s>Be brief.</s>"),
        ("Write {{name}}.", "<s>Write {name}.</s>"),
        ("On {topic}.", "plain"),
    ],
)
def test_a_system_template_is_the_default_unless_it_names_a_column(system, opening):
    manifest = SimpleNamespace(recipe=Recipe(model="m", dataset="d", system=system), stop_token_ids=[])
    frame = Frame("plain", "<s>", "</s>", "", "", "")

    text = modelfile("model.gguf", frame, manifest, SimpleNamespace(convert_ids_to_tokens=list))

    assert f'{{{{- else }}}}{{{{ "{opening}" }}}}' in text


@pytest.mark.parametrize(
    ("system", "has_line"),
    [
        ('Say "yes".\n\tOr """no""" 不', True),
        ('Quote """\nFROM other', False),
        ("No\N{NO-BREAK SPACE}break", False),
        ("On {topic}.", False),
    ],
)
def test_the_system_line_is_written_only_where_ollama_would_read_it_whole(system, has_line):
    manifest = SimpleNamespace(recipe=Recipe(model="m", dataset="d", system=system), stop_token_ids=[])

    text = modelfile("model.gguf", Frame(*"abcdef"), manifest, SimpleNamespace(convert_ids_to_tokens=list))

    assert ("\nSYSTEM " in text) == (f'\nSYSTEM """{system}"""\n' in text) == has_line
