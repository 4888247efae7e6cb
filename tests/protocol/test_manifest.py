"""A manifest says which format it is in."""

import json
import tarfile
from pathlib import Path

import pytest

from tuneloft.errors import InputError
from tuneloft.protocol.manifest import FILE_NAME, FORMAT_VERSION, Manifest

RELEASED_HOME = Path(__file__).parents[1] / "promises" / "home-0.1.0.tar.xz"


def test_a_released_manifest_is_of_version_1_and_is_saved_with_a_version(tmp_path):
    with tarfile.open(RELEASED_HOME) as home:
        released = next(home.extractfile(one).read() for one in home if one.name.endswith(FILE_NAME))
    (tmp_path / FILE_NAME).write_bytes(released)

    manifest = Manifest.load(tmp_path)
    manifest.save(tmp_path)

    assert "format_version" not in json.loads(released) and manifest.format_version == 1
    assert json.loads((tmp_path / FILE_NAME).read_text())["format_version"] == FORMAT_VERSION


def test_a_newer_manifest_is_refused_whatever_else_has_changed_in_it(tmp_path):
    (tmp_path / FILE_NAME).write_text(json.dumps({"recipe": [], "format_version": FORMAT_VERSION + 1}))

    with pytest.raises(InputError, match=r"A newer Tuneloft wrote .* Update this one"):
        Manifest.load(tmp_path)
