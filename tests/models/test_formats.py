"""What cannot be trained is refused from its small files, with what to choose in its place."""

import json

import pytest

from tuneloft.errors import InputError
from tuneloft.models.snapshots import find_model

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
MLX = {"group_size": 64, "bits": 4}


def model(**config):
    return {"config.json": {**LLAMA, **config}, "model.safetensors": {}}


def stored(**quantisation):
    return model(quantization_config=quantisation)


def find(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return find_model(str(folder))


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (stored(quant_method="awq", bits=4), "AWQ.*made from.*qlora"),
        (stored(quant_method="gptq", bits=4), "GPTQ.*made from"),
        ({"config.json": LLAMA, "quantize_config.json": {}, "gptq_model-4bit.safetensors": {}}, "GPTQ"),
        (stored(quant_method="compressed-tensors"), "compressed-tensors.*made from"),
        (model(quantization=MLX), "MLX.*made from"),
        (model(quantization=MLX, quantization_config=MLX), "MLX"),
        ({"config.json": LLAMA, "llama-Q8_0.gguf": {}}, "GGUF.*made from"),
        (
            {"adapter_config.json": {"base_model_name_or_path": "org/base"}, "adapter_model.safetensors": {}},
            "is an adapter.*Give its base, org/base,",
        ),
        (
            {
                **model(),
                "model.safetensors.index.json": {"weight_map": {"experts.gate_up_projs.0.weight": ""}},
            },
            "only Unsloth reads.*made from",
        ),
        (model(architectures=["BertModel"]), "BertModel.*causal language model"),
        (model(architectures=["BertForMaskedLM"]), "not a model that continues text"),
        (model(architectures=["LlamaForSequenceClassification"]), "writing the label"),
        ({**model(), "config_sentence_transformers.json": {}}, "an embedding model"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, files, advice):
    with pytest.raises(InputError, match=advice):
        find(tmp_path, files)


def test_a_gguf_file_is_refused_as_one(tmp_path):
    (tmp_path / "model.gguf").touch()

    with pytest.raises(InputError, match="is in GGUF"):
        find_model(str(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    "files",
    [
        stored(quant_method="bitsandbytes", load_in_4bit=True),
        stored(load_in_4bit=True),
        stored(quant_method="fp8"),
        stored(quant_method="mxfp4"),
        model(architectures=["GPT2LMHeadModel"]),
        model(architectures=["ChatGLMModel"], auto_map={"AutoModelForCausalLM": "chat.Model"}),
        {**model(), "model-Q8_0.gguf": {}, "adapter_config.json": {}},
    ],
)
def test_what_only_looks_like_those_is_taken(tmp_path, files):
    assert find(tmp_path, files).snapshot.path == tmp_path
