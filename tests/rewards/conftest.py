import pytest

from tuneloft.rewards.sandbox import sandbox_problem


@pytest.fixture(scope="session")
def working_sandbox():
    if problem := sandbox_problem():
        pytest.skip(problem)
