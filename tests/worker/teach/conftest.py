import pytest

from tuneloft import openai_client


@pytest.fixture(autouse=True)
def own_home_and_short_waits(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(openai_client, "FIRST_WAIT_SECONDS", 0.002)
