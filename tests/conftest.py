import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import SMOL

# The suite runs on the CPU, whatever the machine has. TEST_ON_GPU=1 is for tests/worker.
if not os.environ.get("TEST_ON_GPU"):
    os.environ.update(UNSLOTH_FORCE_CPU="1", CUDA_VISIBLE_DEVICES="")
# Tiny models gain nothing from threads, and threads that compete for cores spin.
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", OMP_NUM_THREADS="1")


@pytest.fixture(scope="session")
def smol():
    if folder := os.environ.get("TEST_SMOL_FOLDER"):  # For a machine that cannot reach the Hub.
        return Path(folder)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))


@pytest.fixture(scope="session")
def tiny_model(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    # In a process of its own, so that Unsloth can still be the first to import transformers in this one.
    script = "import sys, tiny_models; tiny_models.make_model(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, folder, smol], cwd=Path(__file__).parent, check=True)
    return folder
