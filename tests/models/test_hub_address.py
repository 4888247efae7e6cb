import pytest

from tuneloft.errors import InputError
from tuneloft.models.hub_address import HubAddress, hub_address


@pytest.mark.parametrize(
    ("text", "of_dataset", "expected"),
    [
        ("https://huggingface.co/datasets/a/b", True, HubAddress("a/b")),
        (" hf.co/datasets/a/b/?row=3 ", True, HubAddress("a/b")),
        ("hf://datasets/a/b", True, HubAddress("a/b")),
        (
            "https://huggingface.co/datasets/a/b/viewer/en/test?p=2",
            True,
            HubAddress("a/b", None, "en", "test"),
        ),
        ("https://huggingface.co/datasets/imdb/tree/main", True, HubAddress("imdb")),
        ("https://huggingface.co/a/b#usage", False, HubAddress("a/b")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", False, HubAddress("a/b", "refs/pr/1")),
        ("https://huggingface.co/a/b/blob/main/config.json", False, HubAddress("a/b")),
        ("a/b", False, None),
        ("/data/huggingface.co/a.csv", True, None),
    ],
)
def test_an_address_gives_what_it_names(text, of_dataset, expected):
    assert hub_address(text, of_dataset) == expected


@pytest.mark.parametrize(
    ("path", "of_dataset", "words"),
    [
        ("a/b", True, "not the address of a dataset"),
        ("datasets/a/b", False, "not the address of a model"),
        ("datasets", True, "not the address of a dataset"),
        ("datasets/a/b/blob/main/test.csv", True, "a part of a/b"),
    ],
)
def test_the_address_of_something_else_is_refused(path, of_dataset, words):
    with pytest.raises(InputError, match=words):
        hub_address(f"https://huggingface.co/{path}", of_dataset)
