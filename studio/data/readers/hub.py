"""Datasets on the Hugging Face Hub. `datasets` knows which files make up a config and a split."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import InputError, TuneloftError
from ...job_folder import Progress
from .. import limits
from ..table import Row
from .arrow_values import cells_of

_TEXT_FILE = re.compile(r"hf://(?!.*::).*\.(jsonl?|ndjson|csv|tsv)(\.gz)?")


class HubSplit:
    def __init__(self, hub_id: str, config: str | None, split: str | None) -> None:
        import datasets

        # It has found torch blocked, if it is, but would later take the blocking entry for the module.
        if sys.modules.get("torch", True) is None:
            del sys.modules["torch"]
        # Neither is needed to read rows, and each would tell another host which dataset is in use.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        datasets.config.USE_PARQUET_EXPORT = False
        self._hub_id = hub_id
        with _explained(hub_id):
            # Without the prefix, "json" or "text" would name one of the library's own readers.
            self._builder = datasets.load_dataset_builder(f"hf://datasets/{hub_id}", config)
        splits = {str(name): files for name, files in self._builder.config.data_files.items()}
        self._split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if self._split not in splits:
            choices = ", ".join(splits)
            raise InputError(
                f'{hub_id} has no split "{self._split}". Set `dataset_split` to one of: {choices}.'
            )
        self._files: list[str] = list(splits[self._split])
        self.description = f'Read from {hub_id}, config "{self._builder.config.name}", split "{self._split}".'

    @property
    def is_text(self) -> bool:
        """CSV and JSON are read as uploads are: `datasets` turns 007 into 7 and "None" into nothing."""
        settings = (getattr(self._builder.config, name, None) for name in ("field", "names", "column_names"))
        return not any(settings) and all(map(_TEXT_FILE.fullmatch, self._files))

    @property
    def row_count(self) -> int:
        """0 if the dataset's card does not say."""
        sizes = self._builder.info.splits or {}
        return int(sizes[self._split].num_examples) if self._split in sizes else 0

    def download(self, scratch: Path, progress: Progress) -> Iterator[Path]:
        """Each file in turn, deleted when the next is asked for."""
        from huggingface_hub import HfFileSystem

        hub = HfFileSystem()
        with _explained(self._hub_id):
            total = sum(hub.size(address) or 0 for address in self._files)
        limits.check_file_size(total)
        done = 0
        for address in self._files:
            path = scratch / Path(address).name
            with _explained(self._hub_id), hub.open(address, block_size=0) as source, path.open("wb") as copy:
                while block := source.read(2**20):
                    done += copy.write(block)
                    progress("Downloading", done, total)
            yield path
            path.unlink()

    def rows(self, notes: list[str]) -> Iterator[Row]:
        with _explained(self._hub_id):
            batches = (
                self._builder.as_streaming_dataset(self._split).with_format("arrow").iter(batch_size=128)
            )
            rows = (cells for batch in batches for cells in cells_of(batch, notes))
            for number, cells in enumerate(rows, 1):
                yield Row(number, cells)


@contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    import httpx
    from datasets.exceptions import DataFilesNotFoundError, DatasetNotFoundError

    try:
        yield
    except DataFilesNotFoundError:
        raise InputError(f"{hub_id} has no data files that can be read. Choose another dataset.") from None
    except DatasetNotFoundError as error:
        if "is a gated" in str(error):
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
        fix = "Set `dataset_config`." if "Config" in str(error) else "Download it and give the file."
        cause = str(error).partition("Example of usage")[0].strip()
        raise InputError(f"Cannot read {hub_id}: {cause}\n{fix}") from None
