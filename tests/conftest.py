import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import SMOL

# The suite gives the same results with or without a GPU in the machine.
os.environ.update(UNSLOTH_FORCE_CPU="1", CUDA_VISIBLE_DEVICES="", UNSLOTH_DISABLE_STATISTICS="1")


@pytest.fixture(scope="session")
def smol():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))


@pytest.fixture(scope="session")
def tiny_model(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    # In a process of its own, so that Unsloth can still be the first to import transformers in this one.
    script = "import sys, tiny_models; tiny_models.make_model(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, folder, smol], cwd=Path(__file__).parent, check=True)
    return folder
