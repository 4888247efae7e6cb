"""Rows with images become the very ids that each family's processor gives."""

import io
import json
import subprocess
import sys

import pytest
from data_helpers import Prepared, assistant, byte_model, exchange, user
from pictures import data_url, mark, picture
from PIL import Image
from vision_models import CONFIGS, SEEING_FAMILIES, TEMPLATE, tiny_processor

from tuneloft.data.audit.report import view_row
from tuneloft.data.images.marks import images_of
from tuneloft.data.images.store import ImageStore
from tuneloft.data.tokens.chat_template import ChatTemplate
from tuneloft.errors import InputError

SIZES = [(640, 480), (97, 333), (30, 30), (1000, 37), (129, 128), (257, 511), (300, 151)]
FILES = [picture(shade, *size) for shade, size in enumerate(SIZES)]


def text(words):
    return {"type": "text", "text": words}


def image(content):
    return {"type": "image", "image": data_url(content)}


def asking(content, question="What is it?", answer="A square."):
    return exchange([image(content), text(question)], answer)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    from transformers import AutoConfig

    letters = byte_model(tmp_path_factory.mktemp("letters") / "model", TEMPLATE)

    def build(family):
        if not (folder := tmp_path_factory.getbasetemp() / f"small-files-of-{family}").exists():
            tiny_processor(family, letters).save_pretrained(folder)
            AutoConfig.for_model(family, **CONFIGS[family]).save_pretrained(folder)
        return folder

    return build


def assert_ids_are_the_processors(prepared, rows):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(prepared.folder / "tokenizer")
    soft = processor.tokenizer.convert_tokens_to_ids(ChatTemplate(processor.tokenizer).sight.soft_token)
    store = ImageStore(prepared.folder / "images")
    assert len(prepared.train) == len(rows)
    for index, row in enumerate(rows):
        (ids, mask), spans = prepared.train[index], prepared.train.images(index)
        prompt = processor.apply_chat_template(row["messages"], tokenize=False)
        images = [store.open(span.id) for span in spans]
        wanted = processor(text=[prompt], images=[images] if images else None, add_special_tokens=False)
        # All but the line break after the last stop token.
        assert ids.tolist() == list(map(int, wanted["input_ids"][0]))[:-1]
        assert sum(span.tokens for span in spans) == (ids == soft).sum()
        for span in spans:
            assert ids[span.start] == ids[span.end - 1] == soft
            assert (ids[span.start : span.end] == soft).sum() == span.tokens
        assert not mask[ids == soft].any()


@pytest.mark.parametrize("family", SEEING_FAMILIES)
def test_ids_equal_those_of_the_familys_processor(family, model_of, tmp_path):
    turns = [user([text("Before"), image(FILES[0]), image(FILES[1]), text("after")]), assistant("Two.")]
    turns += [user([image(FILES[2])]), assistant("One more.")]
    rows = [*map(asking, FILES), {"messages": turns}, exchange("No image here.", "None.")]
    prepared = Prepared(tmp_path, model_of(family), rows, max_image_size=200, train_on="everything")

    assert_ids_are_the_processors(prepared, rows)
    assert (prepared.audit.images, prepared.audit.image_uses) == (7, 10)
    assert prepared.train.images(8) == []
    assert prepared.found() == {}


@pytest.mark.parametrize(("side", "tokens"), [(512, [64, 64]), (1024, [320, 192])])
def test_the_real_smolvlm_gets_its_own_ids_at_each_size(side, tokens, tmp_path):
    from pathlib import Path

    from huggingface_hub import snapshot_download

    model = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json"]))
    rows = [exchange([image(one), text("What is it?")], [text("A square.")]) for one in FILES[:2]]
    prepared = Prepared(tmp_path, model, rows, max_image_size=side)

    assert_ids_are_the_processors(prepared, rows)
    assert [prepared.train.images(index)[0].tokens for index in range(2)] == tokens
    assert prepared.audit.image_tokens == sum(tokens)
    assert prepared.trained_texts() == [" A square.<end_of_utterance>"] * 2


WITHOUT_TORCH = """
import json, pathlib, sys
sys.modules["torch"] = None
from transformers import AutoTokenizer
from tuneloft.data.images.marks import ImageRef
from tuneloft.data.images.sight import give_sight
sights = [give_sight(AutoTokenizer.from_pretrained(one), pathlib.Path(one), 200) for one in sys.argv[1:]]
print(json.dumps([sight.count(ImageRef("", 640, 480)) for sight in sights]))
"""


def test_tokens_are_counted_without_torch(model_of):
    families = ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"]
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(model_of, families)]
    counts = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert counts == [(4 * 3 + 1) * 16, 7 * 5, 16, 19 * 14, 8 * 6]


def test_a_row_is_never_cut_inside_an_image(model_of, tmp_path):
    turns = [user("Hello"), assistant("Hi."), user([text("Look"), image(FILES[0])]), assistant("A square.")]
    rows = [{"messages": turns}]
    prepared = Prepared(tmp_path, model_of("qwen3_vl"), rows, max_length=64, train_on="everything")

    assert prepared.texts()[0].endswith("<|im_start|>user\nLook")
    assert not prepared.train.has_images
    assert prepared.found() == {"lost": [1]}
    [shown] = [span for span in view_row(prepared.folder, 1).sequences[0] if span.image]
    # 640 by 480 becomes 576 by 416, in squares of 32.
    assert (shown.image, shown.kind, shown.tokens) == (mark(FILES[0]), "cut", 18 * 13)


def test_a_picture_stays_on_one_side_of_the_split_and_out_of_the_mix(model_of, tmp_path):
    files = [picture(shade) for shade in range(30)]
    rows = [asking(one, f"Question {number}?") for one in files[:20] for number in range(3)]
    mix = [{"dataset": [asking(one, "And this?") for one in files], "share": 0.5}]
    prepared = Prepared(tmp_path, model_of("gemma3"), rows, holdout=0.25, mix=mix)

    sides = (prepared.train, prepared.held_out)
    trained, held_out = ({side.images(index)[0].id for index in range(len(side))} for side in sides)
    assert (len(trained), len(held_out), trained & held_out) == (25, 5, set())
    assert {images_of(one["messages"])[0].id for one in prepared.held_out_examples()} == held_out
    stored = {file.read_bytes() for file in (prepared.folder / "images").iterdir()}
    assert stored == set(files)


def test_an_evaluation_row_with_a_trained_picture_is_named(model_of, tmp_path):
    evaluation = [asking(FILES[2], "Another question?"), asking(FILES[4])]
    prepared = Prepared(tmp_path, model_of("gemma3"), [asking(FILES[2])], evaluation)

    assert prepared.found() == {"evaluation_overlap": [1]}
    assert Image.open(io.BytesIO(FILES[4])).size == (prepared.held_out.images(1)[0].width, 128)


def test_a_model_that_cannot_see_is_refused_with_one_that_can(prepare):
    with pytest.raises(InputError, match=r"the-model cannot see.*SmolVLM-256M-Instruct"):
        prepare([asking(FILES[2])])
    assert prepare([asking(FILES[2])], image="none").texts()[0].count("user\nWhat is it?") == 1


def test_a_task_that_takes_no_images_is_refused(prepare):
    pair = {"prompt": "Which?", "chosen": "This.", "rejected": "That."}
    with pytest.raises(InputError, match="1 of the rows have images, and DPO cannot learn from images"):
        prepare([pair, pair | {"image": data_url(FILES[2])}])
