"""Datasets on the Hugging Face Hub, streamed through `datasets`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import InputError, TuneloftError
from ..table import Row
from .arrow_values import cells_of


def read(hub_id: str, config: str | None, split: str | None, notes: list[str]) -> tuple[Iterator[Row], int]:
    """The rows, and how many there are if the Hub says (else 0)."""
    import datasets

    with _explained(hub_id):
        splits = datasets.load_dataset(hub_id, config, streaming=True)
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(
            f'{hub_id} has no split "{split}". Set `dataset_split` to one of: {", ".join(splits)}.'
        )
    dataset = splits[split]
    notes.append(f'Read from {hub_id}, config "{dataset.config_name}", split "{split}".')
    sizes = dataset.info.splits or {}
    return _rows(hub_id, dataset, notes), sizes[split].num_examples if split in sizes else 0


def _rows(hub_id: str, dataset: Any, notes: list[str]) -> Iterator[Row]:
    with _explained(hub_id):
        batches = dataset.with_format("arrow").iter(batch_size=128)
        rows = (cells for batch in batches for cells in cells_of(batch, notes))
        for number, cells in enumerate(rows, 1):
            yield Row(number, cells)


@contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    import httpx
    from datasets.exceptions import DatasetNotFoundError

    try:
        yield
    except DatasetNotFoundError as error:
        if "gated" in str(error):
            raise InputError(
                f"{hub_id} is gated. Accept its terms on its Hub page, then give a Hub token (HF_TOKEN)."
            ) from None
        raise InputError(
            f"{hub_id} is neither a file here nor a dataset on the Hub. Check the spelling; "
            "a private dataset needs a Hub token (HF_TOKEN)."
        ) from None
    except (ConnectionError, httpx.HTTPError) as error:
        raise TuneloftError(
            f"Cannot reach the Hub for {hub_id}. Check the connection, or give a file instead. ({error})"
        ) from None
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        fix = "Set `dataset_config`." if "config" in str(error).lower() else "Download it and give the file."
        cause = str(error).partition("Example of usage")[0].strip()
        raise InputError(f"Cannot read {hub_id}: {cause}\n{fix}") from None
