import fork_server
import pytest


@pytest.fixture(scope="module", autouse=True)
def workers_that_are_not_forked():
    """These tests suspend workers, look for them, and put them on other disks and nodes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(fork_server.VARIABLE)
        yield
