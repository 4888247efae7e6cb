"""A file or a folder gets its name only when it is whole."""

import pytest

from tuneloft.files import atomic_write, typed_path, write_whole
from tuneloft.home import Home
from tuneloft.protocol.results import Check


def make(path, text, is_folder):
    if is_folder:
        path.mkdir()
    (path / "file" if is_folder else path).write_text(text)


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_write_that_fails_leaves_the_earlier_one_and_nothing_else(tmp_path, is_folder):
    path = tmp_path / "kept"
    with atomic_write(path) as partial:
        make(partial, "first", is_folder)
        assert not path.exists()

    with pytest.raises(KeyboardInterrupt), atomic_write(path) as partial:
        make(partial, "second", is_folder)
        raise KeyboardInterrupt

    assert list(tmp_path.iterdir()) == [path]
    assert (path / "file" if is_folder else path).read_text() == "first"


def test_a_folder_that_is_there_already_stays_and_is_an_error_unless_equal(tmp_path):
    make(path := tmp_path / "kept", "first", True)

    with atomic_write(path, lambda *_: True) as partial:
        make(partial, "second", True)
    with pytest.raises(OSError, match="kept"), atomic_write(path, lambda *_: False) as partial:
        make(partial, "third", True)

    assert list(tmp_path.iterdir()) == [path]
    assert (path / "file").read_text() == "first"


def test_a_record_clears_what_its_killed_writer_left(tmp_path):
    (tmp_path / ".check.json.0123abcd.partial").write_text("{")
    check = Check(name="é", passed=True, detail="")

    write_whole(tmp_path / "check.json", check)

    assert [Check.model_validate_json(path.read_bytes()) for path in tmp_path.iterdir()] == [check]


def test_a_secret_is_its_owners_alone(tmp_path):
    Home(tmp_path, tmp_path).save_hub_token("secret")

    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("hub-token", 0o600)]


def test_a_tilde_means_what_it_does_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    assert typed_path("~/models") == tmp_path / "models"
    assert str(typed_path("~no-such-user/models")) == "~no-such-user/models"
