from dataclasses import replace

import pytest
from test_planner import work

from tuneloft.data.images.marks import ImageSpan
from tuneloft.data.tokens.token_file import TokenFile, TokenWriter
from tuneloft.errors import InputError
from tuneloft.models.towers import Tower
from tuneloft.planning.images import ImageWork
from tuneloft.planning.planner import make_plan
from tuneloft.units import GIB

SIZES = {"hidden_size": 1024, "intermediate_size": 4096}
QWEN = {"model_type": "qwen3_vl", "text_config": {}, "vision_config": {**SIZES, "depth": 24}}
GEMMA = {"model_type": "gemma3", "vision_config": {**SIZES, "image_size": 896, "patch_size": 14}}


def plan_for(config=QWEN, card="h100", **settings):
    images = ImageWork(Tower.from_config(config), count=1024, tokens=1024 * 256, most_tokens=256, share=0.5)
    return make_plan(replace(work(card, **settings), images=images))


def test_features_take_their_size_of_disk_up_to_the_budget_and_the_rest_takes_time():
    text, whole, half = make_plan(work("h100")), plan_for(), plan_for(image_cache_gb=4)

    # Four vectors a token, of 4,096 numbers in 16 bits.
    assert whole.execution.disk_bytes - text.execution.disk_bytes == 8 * GIB
    assert half.execution.disk_bytes - text.execution.disk_bytes == 4 * GIB
    assert text.execution.step_seconds < whole.execution.step_seconds < half.execution.step_seconds
    assert next(note.fix for note in half.notes if "room for 50%" in note.text) == {"image_cache_gb": 9}


@pytest.mark.parametrize(
    ("config", "card", "settings", "reason"),
    [(QWEN, "h100", {"train_vision": True}, "vision tower"), (GEMMA, "t4", {}, "within images needs bf16")],
)
def test_the_plan_says_why_images_take_the_stock_path(config, card, settings, reason):
    engine = next(one for one in plan_for(config, card, **settings).choices if one.setting == "engine")

    assert (engine.value, reason in engine.reason) == ("stock", True)


def test_what_cannot_be_done_with_images_or_without_them_is_refused():
    with pytest.raises(InputError, match="no images for the vision tower"):
        make_plan(work("h100", train_vision=True))
    with pytest.raises(InputError, match="Images need the whole model"):
        plan_for(processes=2, parallelism="fsdp")


@pytest.mark.parametrize(("pictures", "shared"), [(1, 356), (200, 100)])
def test_rows_share_their_start_only_up_to_an_image_that_differs(pictures, shared, tmp_path):
    """Every image has the same tokens. Here 100 come before it, and 30 of a row's own after it."""
    with TokenWriter(tmp_path) as writer:
        for row in range(200):
            ids = [*range(100), *[500] * 256, *[1000 + row] * 30]
            writer.add(ids, [True] * len(ids), [ImageSpan(f"{row % pictures:032x}", 9, 9, 100, 356, 256)])
    tokens, usual = TokenFile(tmp_path), work("h100", batch_size=8, max_steps=12)
    images = ImageWork(Tower.from_config(QWEN), pictures, pictures * 256, most_tokens=256, share=256 / 386)

    plan = make_plan(replace(usual, tokens=tokens, lengths=tokens.lengths, images=images))

    assert plan.execution.saved_share == pytest.approx(7 * shared / (8 * 386))
