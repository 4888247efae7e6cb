import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import SMOL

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
def tiny_model(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    # In a process of its own, so that Unsloth can still be the first to import transformers in this one.
    script = "import sys, tiny_models; tiny_models.make_model(*sys.argv[1:])"
    subprocess.run(
        [sys.executable, "-c", script, folder, smol], cwd=Path(__file__).with_name("support"), check=True
    )
    return folder
