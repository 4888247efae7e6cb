"""Each way of giving images reaches the same conversation."""

import base64
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import assistant, exchange, save, show, table_of, user
from pictures import data_url, mark, picture, zipped

from tuneloft.data.editing import write_edited
from tuneloft.data.examples.mapper import Mapper
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.importing import import_file
from tuneloft.data.samples import find_sample
from tuneloft.data.table import TableFolder
from tuneloft.errors import InputError

CAT, DOG = picture(1), picture(2, 30, 50, "JPEG")
A, B = mark(CAT), mark(DOG)
BASE64 = base64.b64encode(CAT).decode()
FILES = {"pics/cat.png": CAT, "pics/dog.jpg": DOG}
WHICH = {"type": "text", "text": "Which?"}


@pytest.fixture
def upload(tmp_path):
    return lambda files, **mapping: show(save(tmp_path, "upload.zip", zipped(files)), **mapping)


def prompts(shown):
    return [one["messages"][0]["content"] for one in shown["examples"]]


def pairs(shown):
    return [tuple(turn["content"] for turn in one["messages"]) for one in shown["examples"]]


def reasons(shown):
    return [skip["reason"] for skip in shown["skipped"]]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": "pics/cat.png"},
        {"type": "image", "path": "./pics/cat.png"},
        {"type": "image", "url": data_url(CAT)},
        {"type": "image_url", "image_url": {"url": data_url(CAT), "detail": "low"}},
        {"type": "input_image", "image_url": data_url(CAT)},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"inline_data": {"mime_type": "image/png", "data": BASE64}},
        {"image": {"format": "png", "source": {"bytes": BASE64}}},
    ],
)
def test_an_image_part_keeps_its_place(part, upload):
    rows = [exchange([part, WHICH], "Cat"), exchange([WHICH, part], "Cat"), exchange("Which?", "None")]
    rows.append({"messages": json.dumps(rows[0]["messages"])})
    shown = upload({"rows.jsonl": rows, **FILES})
    assert prompts(shown) == [f"{A}Which?", f"Which?{A}", "Which?", f"{A}Which?"]


@pytest.mark.parametrize(
    ("asked", "images", "wanted"),
    [
        ("Which?", {"image": "pics/cat.png"}, f"{A}Which?"),
        ("<image>\nWhich?", {"image": "cat.png"}, f"{A}Which?"),
        ("<image> or <image>?", {"images": ["pics/dog.jpg", "pics/cat.png"]}, f"{B} or {A}?"),
        ("Which?", {"Images": "dog.jpg; cat.png"}, f"{B}{A}Which?"),
        ("<image 2> or <image 1>?", {"image_1": "cat.png", "image_2": "dog.jpg"}, f"{B} or {A}?"),
        ([WHICH, {"type": "image"}], {"images": [data_url(CAT)]}, f"Which?{A}"),
        ("Which?", {"scan": "PICS\\Cat.PNG"}, f"{A}Which?"),
        ("Which?", {"image": "/home/me/data/pics/cat.png"}, f"{A}Which?"),
    ],
    ids=range(8),
)
def test_a_column_of_images_fills_the_marks_or_comes_first(asked, images, wanted, upload):
    shown = upload({"rows.jsonl": [exchange(asked, "Cat") | images, exchange("No image?", "No")], **FILES})
    assert prompts(shown) == [wanted, "No image?"]
    assert not any("not used" in note for note in shown["notes"])


def test_images_go_to_the_turns_that_ask_for_them(upload):
    turns = [user("Hello"), assistant("Hi"), user("<image>This?"), assistant("Cat")]
    own = [user("This?") | {"images": [BASE64]}, assistant("Cat")]
    shown = upload({"rows.jsonl": [{"messages": turns, "image": "cat.png"}, {"messages": own}], **FILES})
    assert pairs(shown) == [("Hello", "Hi", f"{A}This?", "Cat"), (f"{A}This?", "Cat")]


def test_a_row_whose_image_cannot_be_used_is_skipped_with_the_reason(upload, tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(picture(3))
    names = ["cat.png", "gone.png", "torn.jpg", str(secret), "../secret.png", "http://127.0.0.1:9/a.png"]
    names += ["other/cat.png", "twin.png", "data:image/png;base64,AAAA", mark(picture(4))]
    rows = [exchange("Which?", "Cat") | {"image": name} for name in names]
    rows.append(exchange("<image><image>", "Cat") | {"image": "cat.png"})
    rows.append(exchange("Draw one", [{"type": "image", "image": "cat.png"}]))
    shown = upload({"rows.jsonl": rows, **FILES, "torn.jpg": DOG[:300], "a/twin.png": CAT, "b/twin.png": DOG})

    assert prompts(shown) == [f"{A}Which?"]
    wanted = [
        '"gone.png" in "image" is not in the upload',
        '"torn.jpg" in "image" is damaged',
        *["lies outside the upload"] * 2,
    ]
    wanted += ["fetched only when you ask", "is not in the upload", "could be a/twin.png or b/twin.png"]
    wanted += [
        'An image in "image" is damaged',
        "not stored with this dataset",
        "1 image, and its prompts have 2",
    ]
    for reason, words in zip(reasons(shown), [*wanted, "not the user's"], strict=True):
        assert words in reason


def test_a_tables_names_start_from_its_own_folder(upload):
    rows = "file_name,label\n1.png,{}\n2.png,other\n"
    files = {"a/metadata.csv": rows.format("cat"), "a/1.png": CAT, "b/metadata.csv": rows.format("dog")}
    shown = upload(files | {"b/1.png": DOG, "b/2.png": CAT}, prompt="Which?")
    assert pairs(shown) == [(f"{A}Which?", "cat"), (f"{B}Which?", "dog"), (f"{A}Which?", "other")]
    assert [skip["row"] for skip in shown["skipped"]] == [3]


def test_templates_name_or_place_the_image(upload):
    files = {"rows.csv": "id,front,back,kind\ncat,cat.png,dog.jpg,pet\n", **FILES}
    assert pairs(upload(files, image="pics/{id}.png", prompt="Which?", answer="{kind}")) == [
        (f"{A}Which?", "pet")
    ]
    assert prompts(upload(files, image="{back}", prompt="Which?", answer="{kind}")) == [f"{B}Which?"]
    assert prompts(upload(files, image="{back}, {front}", prompt="Q", answer="{kind}")) == [f"{B}{A}Q"]
    named = {"rows.csv": "image,kind\ncat.png,pet\n", **FILES}
    assert prompts(upload(named, prompt="See {image} here", answer="{kind}")) == [f"See {A} here"]
    assert prompts(upload(named, image="none", prompt="Which?", answer="{kind}")) == ["Which?"]


def test_a_folder_for_each_label(upload):
    files = {"set/train/cat/1.png": CAT, "set/train/train/1.jpg": DOG, "set/test/cat/2.png": picture(5)}
    shown = upload(files | {"set/README.md": "Pets and trains."})
    question = "Which label fits this image?"
    assert pairs(shown) == [(A + question, "cat"), (B + question, "train")]
    assert any("1 image in a folder that is named as a split" in note for note in shown["notes"])
    with pytest.raises(InputError, match="nothing that says what to answer"):
        upload(FILES)


def test_text_beside_images_is_their_caption(upload):
    shown = upload({"metadata.jsonl": [{"file_name": "cat.png", "text": "A cat."}], **FILES})
    assert pairs(shown) == [(f"{A}Describe this image.", "A cat.")]


def parquet_of(table):
    out = io.BytesIO()
    pq.write_table(table, out)
    return out.getvalue()


def test_parquet_as_the_hub_writes_it_gives_images_and_the_names_of_classes(tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    images = [{"bytes": one, "path": "x.png"} for one in (CAT, DOG, b"torn")]
    rows = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 1]}, features)
    rows.to_parquet(tmp_path / "rows.parquet")
    shown = show(tmp_path / "rows.parquet", prompt="Which?")
    assert pairs(shown) == [(f"{A}Which?", "cat"), (f"{B}Which?", "dog")]
    assert "damaged" in reasons(shown)[0]


def test_parquet_with_lists_of_bytes(tmp_path):
    table = pa.table({"pages": [[CAT, DOG], []], "question": ["Which?", "None?"], "answer": ["Both", "No"]})
    assert prompts(show(save(tmp_path, "rows.parquet", parquet_of(table)))) == [f"{A}{B}Which?", "None?"]


def test_a_local_table_takes_the_images_beneath_its_folder_and_no_others(tmp_path):
    (tmp_path / "secret.png").write_bytes(DOG)
    names = ["cat.png", "../secret.png", str(tmp_path / "secret.png"), "link.png"]
    file = save(tmp_path, "rows.jsonl", [exchange("Which?", "Cat") | {"image": name} for name in names])
    (file.parent / "cat.png").write_bytes(CAT)
    (file.parent / "link.png").symlink_to(tmp_path / "secret.png")
    assert prompts(show(file)) == [f"{A}Which?"]
    # As an upload, it has no folder.
    assert import_file(file, tmp_path / "uploaded").images == 0


@pytest.mark.parametrize(
    ("named", "saved"),
    [
        ("pics/caf\u00e9.png", "pics/cafe\u0301.png"),
        ("Pics\\CAT.PNG", "pics/cat.png"),
        ("pics/a%20cat.png", "pics/a cat.png"),
        ("pics/cat.png ", "pics/cat.png"),
        ("pics/cat.jfif", "pics/cat.jfif"),
    ],
)
def test_a_local_table_may_spell_a_name_as_an_upload_may(named, saved, tmp_path, upload):
    rows = f"image,question,answer\n{named},Which?,Cat\n"
    file = save(tmp_path, "rows.csv", rows)
    (file.parent / "pics").mkdir()
    (file.parent / saved).write_bytes(CAT)
    assert prompts(show(file)) == prompts(upload({"rows.csv": rows, saved: CAT})) == [f"{A}Which?"]


def test_a_table_that_cannot_be_read_is_named_when_its_images_are_refused(upload):
    with pytest.raises(
        InputError, match=r"nothing that says what to answer.*rows\.csv.*only names its columns"
    ):
        upload({"rows.csv": "image,question,answer\n", **FILES})


def test_an_image_is_stored_once_across_names_datasets_and_versions(tmp_path):
    files = {"cat/1.png": CAT, "cat/again.png": CAT, "dog/1.jpg": DOG}
    first = import_file(save(tmp_path, "a.zip", zipped(files)), tmp_path / "tables" / "first")
    import_file(
        save(tmp_path, "b.zip", zipped(files | {"dog/2.png": picture(7)})), tmp_path / "tables" / "second"
    )
    write_edited(TableFolder(tmp_path / "tables" / "first"), {1: None}, tmp_path / "tables" / "edited")

    assert first.images == 2
    assert len({file.stat().st_ino for file in tmp_path.glob("tables/*/images/*")}) == 3
    edited = Mapper(TableFolder(tmp_path / "tables" / "edited"), Mapping(prompt="Q"))
    assert [one.data["messages"][0]["content"] for one in edited] == [f"{A}Q", f"{B}Q"]


def test_text_that_speaks_of_images_stays_text(tmp_path, upload):
    html = f'<image href="a.png"><img src="{data_url(CAT)}"> <image>'
    rows = [exchange(html, "An SVG.") | {"photo": "me.png"}]
    assert table_of(tmp_path, rows).table.images == 0
    shown = upload({"rows.jsonl": rows, "logo.png": CAT})
    assert prompts(shown) == [html]
    assert "Left out: logo.png is in no format that is read." in shown["notes"]


def test_the_sample_has_a_picture_of_its_own_in_every_row():
    shown = show(find_sample("sample:parts").path)
    assert (len(set(prompts(shown))), shown["skipped"]) == (240, [])
    assert {answer for _, answer in pairs(shown)} == {"Alder", "Birch", "Cedar", "Scrap"}


def test_nothing_is_trained_without_its_image_in_silence(upload):
    unnamed = upload({"rows.csv": "id,question,answer\ncat,Which?,Cat\n", **FILES})
    assert any("2 images, and no row uses one" in note for note in unnamed["notes"])
    labelled = upload({"rows.csv": "image,label\ncat.png,cat\n,dog\n", **FILES})
    assert reasons(labelled) == ["It has no image, and no question of its own."]
