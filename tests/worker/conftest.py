import json

import pytest
from families import SMALL_VOCABULARY
from tiny_models import make_model, shrink_tokenizer
from worker_jobs import ON_GPU, PAIRS, in_process


@pytest.fixture(scope="session")
def small_tokenizer(smol, tmp_path_factory):
    """SmolLM2's, with fewer tokens on a CPU."""
    if ON_GPU:
        return smol
    text = (smol / "tokenizer_config.json").read_text() + json.dumps(PAIRS)
    return shrink_tokenizer(tmp_path_factory.mktemp("tokenizer"), smol, SMALL_VOCABULARY, text)


@pytest.fixture(scope="session")
def tiny_model(small_tokenizer, tmp_path_factory):
    """For a GGUF, take `whole_vocabulary_model`: llama.cpp has to recognise the tokenizer."""
    return in_process(make_model, tmp_path_factory.mktemp("tiny-llama"), small_tokenizer)
