"""With images, each family's passes give what transformers gives row by row, from its processor's output."""

from functools import partial

import numpy as np
import pytest
from vision_models import MARKS, SEEING_FAMILIES, noise, seeing_network, tiny_processor
from worker_jobs import ON_GPU, import_unsloth, in_one_process, in_process

from tuneloft.data.images.marks import ImageSpan
from tuneloft.planning.prefixes import SharedRows

SIZES = {"a": (130, 70), "b": (130, 70), "c": (64, 100)}
# The first two differ in nothing but their pixels, and the third starts as the first does.
ROWS = [
    ("Look at this: @ What is it? A cat.", "a"),
    ("Look at this: @ What is it? A cat.", "b"),
    ("Look at this: @ And at @ too. Which is larger? The first one is.", "ac"),
    ("No picture here, only a few words to learn from.", ""),
]
VARIANTS = [
    *((family, {}) for family in SEEING_FAMILIES),
    ("gemma4", {"use_bidirectional_attention": "vision"}),
]


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_passes_with_images_are_those_of_the_plain_model(family, changes, tiny_model, tmp_path):
    needs_unsloth = ON_GPU and family == "qwen3_5"
    compare = partial(in_process, _with_unsloth) if needs_unsloth else in_one_process
    found = compare(_compare, family, changes, tiny_model, tmp_path)

    assert found["loss"] < (0.01 if ON_GPU else 1e-5)
    assert found["gradients"] < (0.1 if ON_GPU else 1e-4)
    assert found["tiled gradients"] < (0.1 if ON_GPU else 1e-4)
    for scores in ("packed scores", "padded scores", "decoded logits", "start-up check"):
        assert found[scores] < (0.05 if ON_GPU else 1e-4), scores
    assert found["images read"] == ["a", "b", "c"]
    assert (found["tokens saved"] > 0) == (family != "qwen3_5")


@pytest.mark.parametrize(
    ("family", "fault"), [("qwen3_vl", "axes"), ("qwen3_vl", "additions"), ("gemma3", "two_way_layers")]
)
def test_the_start_up_check_catches_what_a_family_is_denied(family, fault, tiny_model):
    assert "an image it is" in in_one_process(_refusal, family, fault, tiny_model)


def test_rows_share_a_prefix_only_as_far_as_their_images_are_the_same():
    ids = np.array([1, 2, 9, 9, 9, 3, 9, 9, 4])
    images = [
        [ImageSpan(first, 1, 1, 2, 5, 3), ImageSpan(second, 1, 1, 6, 8, 2)]
        for first, second in ("ab", "ab", "ac", "db")
    ]

    assert sorted(SharedRows.of([ids] * 4, images=images).shared) == [0, 2, 6, 9]
    assert ids.tolist() == [1, 2, 9, 9, 9, 3, 9, 9, 4]


def _with_unsloth(function, *arguments):
    import_unsloth()
    return function(*arguments)


def _set_up(family, changes, tokenizer_folder, kept=None):
    """The model, its rows, the processor's inputs for each, and the images that have been opened."""
    import torch
    from peft import LoraConfig, get_peft_model

    from tuneloft.worker.engine.interface import TokenRow
    from tuneloft.worker.model.adapters import projections
    from tuneloft.worker.vision.source import ImageSource

    processor, dtype = tiny_processor(family, tokenizer_folder), torch.bfloat16 if ON_GPU else torch.float32
    model = seeing_network(family, processor.tokenizer, dtype, **changes)
    model = get_peft_model(model, LoraConfig(target_modules=projections(model), init_lora_weights=False))
    model.to("cuda" if ON_GPU else "cpu")
    pictures, opened = {id: noise(ord(id), *size) for id, size in SIZES.items()}, []
    source = ImageSource(lambda id: opened.append(id) or pictures[id], processor.image_processor, kept)

    def processed(text, ids):
        images = {"images": [[pictures[id] for id in ids]]} if ids else {}
        return processor(text=[text.replace("@", MARKS[family][0])], return_tensors="pt", **images)

    rows, inputs = [], [processed(*row) for row in ROWS]
    for (_, names), one in zip(ROWS, inputs, strict=True):
        ids = one["input_ids"][0].numpy()
        places, spans = np.flatnonzero(ids == model.config.image_token_id), []
        for id in names:
            count = int((processed("@", id)["input_ids"] == model.config.image_token_id).sum())
            own, places = np.split(places, [count])
            spans.append(ImageSpan(id, *SIZES[id], int(own[0]), int(own[-1]) + 1, count))
        rows.append(TokenRow(ids, np.arange(len(ids)) >= len(ids) - 5, images=source.of(spans)))
    return model, dtype, rows, [one.to(model.device) for one in inputs], opened


def _packed_engine(model, dtype, rows, shares, tiled=False):
    import torch

    from tuneloft.worker.engine.interface import MemoryLimits, what_is_shared
    from tuneloft.worker.engine.packed.engine import PackedEngine, Workload

    lengths, sharing = [len(row.ids) for row in rows], [what_is_shared(rows)] * shares
    workload = Workload([lengths], max(lengths), 4, 0.0, 1.0, 0, False, sharing, most_images=8)
    scale = partial(torch.ones, (), device=model.device)
    # Room for all but one row, so that a step takes two batches.
    return PackedEngine(model, dtype, MemoryLimits(sum(lengths[1:]), 1, tiled), workload, scale)


def _compare(family, changes, tokenizer_folder, folder):
    import torch

    from tuneloft.worker.engine import check, image_check
    from tuneloft.worker.engine.interface import MemoryLimits
    from tuneloft.worker.engine.padded import PaddedEngine
    from tuneloft.worker.generate.plain_decoding import PlainDecoding
    from tuneloft.worker.model.precision import autocast, inference
    from tuneloft.worker.vision.feature_files import FeatureFiles

    model, dtype, rows, inputs, opened = _set_up(
        family, changes, tokenizer_folder, FeatureFiles(folder, 2**30)
    )
    with autocast(model.device, dtype):
        logits = [model(**one, use_cache=False, logits_to_keep=6).logits[0].float() for one in inputs]
    scores = torch.cat(
        [
            own[:-1].log_softmax(-1).gather(1, one["input_ids"][0, -5:, None])[:, 0]
            for own, one in zip(logits, inputs, strict=True)
        ]
    )
    (-scores.mean()).backward()
    gradients, scores = check.sample_gradients(model), scores.detach().cpu()
    model.zero_grad()
    # Qwen remembers how far the last image shifted its positions.
    model.get_base_model().model.rope_deltas = None

    def apart(found, expected):
        return ((found - expected).norm() / expected.norm()).item()

    engine = _packed_engine(model, dtype, rows, shares=family != "qwen3_5")
    found = {
        "loss": apart(engine.accumulate(rows, 0, len(scores)).cpu(), -scores.mean()),
        "gradients": apart(check.sample_gradients(model), gradients),
        "tokens saved": sum(len(row.ids) for row in rows) - engine.computed_tokens,
        "packed scores": apart(torch.cat(engine.log_probabilities(rows)), scores),
    }
    _packed_engine(model, dtype, rows, shares=False, tiled=True).accumulate(rows, 0, len(scores))
    found["tiled gradients"] = apart(check.sample_gradients(model), gradients)
    # All in one batch, and then each by itself, read on from a cache.
    padded = (PaddedEngine(model, dtype, MemoryLimits(budget, 0)) for budget in (2048, 4))
    found["padded scores"] = max(apart(torch.cat(one.log_probabilities(rows)), scores) for one in padded)
    with inference(model, dtype):
        decoding = PlainDecoding(model)
        decoding.start([row.ids[:-1].tolist() for row in rows], [row.images for row in rows], dtype)
        last = decoding.advance(torch.tensor([row.ids[-1] for row in rows], device=model.device), range(4))
    found["decoded logits"] = apart(last.float(), torch.stack([own[-1] for own in logits]))
    found["images read"] = sorted(opened)
    found["start-up check"] = image_check.check_images(engine, model, dtype, rows[2], len(rows[2].ids) + 9)
    return found


def _refusal(family, fault, tokenizer_folder):
    from dataclasses import replace
    from unittest.mock import patch

    from tuneloft.worker.engine import image_check
    from tuneloft.worker.engine.interface import UnsuitableError
    from tuneloft.worker.engine.packed.images import PackedImages

    model, dtype, rows, *_ = _set_up(family, {}, tokenizer_folder)
    context = PackedImages.context
    with (
        patch.object(PackedImages, "context", lambda *given: replace(context(*given), **{fault: None})),
        pytest.raises(UnsuitableError) as refusal,
    ):
        engine = _packed_engine(model, dtype, rows, shares=False)
        image_check.check_images(engine, model, dtype, rows[2], len(rows[2].ids))
    return str(refusal.value)
