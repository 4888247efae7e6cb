import pytest

from tuneloft.grading.sandbox import sandbox_problem


@pytest.fixture(scope="session")
def working_sandbox():
    if problem := sandbox_problem():
        pytest.skip(problem)
