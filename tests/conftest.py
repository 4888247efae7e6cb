import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from tiny_models import SMOL, make_model
from worker_jobs import in_process

from tuneloft.models.snapshots import download_weights, find_model

pytest_plugins = ["queue_fixtures"]

# The suite runs on the CPU, whatever the machine has. TEST_ON_GPU=1 is for tests/worker.
if not os.environ.get("TEST_ON_GPU"):
    os.environ.update(UNSLOTH_FORCE_CPU="1", CUDA_VISIBLE_DEVICES="")
# Tiny models gain nothing from threads, and threads that compete for cores spin.
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", OMP_NUM_THREADS="1")
# Most studios here never train, and each would import the libraries. The tests of that turn it on.
os.environ["TUNELOFT_WAITING_WORKERS"] = "0"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_configure(config):
    # Killed and forked processes leave their temporary files behind.
    if not hasattr(config, "workerinput"):
        scratch = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="tests-")
        config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """All that the imports make stays, so it is never searched for garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("slow")]
    if not config.getoption("--all"):
        for item in slow:
            item.add_marker(pytest.mark.skip(reason="slow: add --all"))
    # Long files go first, so that neither core is left idle at the end.
    long_files = {item.path for item in slow}
    items.sort(key=lambda item: item.path not in long_files)


@pytest.fixture(scope="session")
def smol():
    if folder := os.environ.get("TEST_SMOL_FOLDER"):  # For a machine that cannot reach the Hub.
        return Path(folder)
    found = find_model(SMOL)
    download_weights(found, lambda *_: None)
    return found.snapshot.path


@pytest.fixture(scope="session")
def whole_vocabulary_model(smol, tmp_path_factory):
    return in_process(make_model, tmp_path_factory.mktemp("tiny-llama"), smol)


@pytest.fixture(scope="session")
def tiny_model(whole_vocabulary_model):
    """`tests/worker` has a quicker one under this name."""
    return whole_vocabulary_model
