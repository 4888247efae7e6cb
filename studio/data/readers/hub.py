"""Datasets on the Hugging Face Hub. `datasets` knows which files make up a config and a split."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import cast

import httpx
from huggingface_hub.errors import HfHubHTTPError

from ...errors import InputError, TuneloftError
from ...models.hub_refusals import hub_answer, hub_refusal, hub_trouble
from ...protocol.specs import Progress
from .. import limits
from ..images.catalog import ImageWriter
from ..table import Row
from .parquet import ArrowCells

_TEXT_FILE = re.compile(r"hf://(?!.*::).*\.(jsonl?|ndjson|csv|tsv)(\.gz)?")


def datasets_library() -> ModuleType:
    import datasets

    # It has found torch blocked, if it is, but would later take the blocking entry for the module.
    if sys.modules.get("torch", True) is None:
        del sys.modules["torch"]
    # Neither is needed to read rows, and each would tell another host which dataset is in use.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    return cast(ModuleType, datasets)


class HubSplit:
    """With `in_part`, reading will stop early, so the whole may be larger than the limit."""

    def __init__(
        self,
        hub_id: str,
        config: str | None,
        split: str | None,
        revision: str | None = None,
        in_part: bool = False,
    ) -> None:
        self._hub_id, self._in_part = hub_id, in_part
        with _explained(hub_id):
            # Without the prefix, "json" or "text" would name one of the library's own readers.
            self._builder = datasets_library().load_dataset_builder(
                f"hf://datasets/{hub_id}", config, revision=revision
            )
        splits = {str(name): files for name, files in self._builder.config.data_files.items()}
        self._split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if self._split not in splits:
            raise InputError(
                f'{hub_id} has no split "{self._split}". Set `dataset_split` to one of: {", ".join(splits)}. '
                "For an evaluation dataset, set `eval_dataset_split`."
            )
        self._files: list[str] = list(splits[self._split])
        self._origin = f"{hub_id} at commit {revision[:7]}" if revision else hub_id

    @property
    def description(self) -> str:
        text = f'Read from {self._origin}, config "{self._builder.config.name}", split "{self._split}".'
        if self._has_text_files and not self.is_text:
            text += " Its files are too large to download, so they were streamed, and 007 may have become 7."
        return text

    @property
    def is_text(self) -> bool:
        """CSV and JSON are read as uploads are: `datasets` turns 007 into 7 and "None" into nothing."""
        return self._has_text_files and not (self._in_part and max(self._sizes) > limits.MAX_UPLOAD_BYTES)

    @property
    def _has_text_files(self) -> bool:
        settings = (getattr(self._builder.config, name, None) for name in ("field", "names", "column_names"))
        return not any(settings) and all(map(_TEXT_FILE.fullmatch, self._files))

    @cached_property
    def _sizes(self) -> list[int]:
        from huggingface_hub import HfFileSystem

        with _explained(self._hub_id):
            return [HfFileSystem().size(address) or 0 for address in self._files]

    @property
    def row_count(self) -> int:
        """0 if the dataset's card does not say."""
        sizes = self._builder.info.splits or {}
        return int(sizes[self._split].num_examples) if self._split in sizes else 0

    def download(self, scratch: Path, progress: Progress) -> Iterator[Path]:
        """Each file in turn, deleted when the next is asked for."""
        from huggingface_hub import HfFileSystem

        hub, done, total = HfFileSystem(), 0, sum(self._sizes)
        if total > limits.MAX_UPLOAD_BYTES and not self._in_part:
            raise InputError(
                f"{self._hub_id} is over the limit of {limits.MAX_UPLOAD_BYTES >> 30} GB. "
                f"Use its first rows, with a split such as {self._split}[:100000]."
            )
        for address in self._files:
            path = scratch / Path(address).name
            with _explained(self._hub_id), hub.open(address, block_size=0) as source, path.open("wb") as copy:
                while block := source.read(2**20):
                    done += copy.write(block)
                    progress("Downloading", done, total)
            yield path
            path.unlink()

    def rows(self, notes: list[str], images: ImageWriter | None = None) -> Iterator[Row]:
        with _explained(self._hub_id):
            stream = self._builder.as_streaming_dataset(self._split)
            features = stream.features.to_dict() if stream.features else {}
            cells = ArrowCells(notes, images, features, self._own_file)
            batches = stream.with_format("arrow").iter(batch_size=16 if cells.has_images else 128)
            rows = (row for batch in batches for row in cells.of(batch))
            for number, row in enumerate(rows, 1):
                yield Row(number, row)

    def _own_file(self, path: str) -> bytes | None:
        """A dataset that is a folder of images gives their paths. No path but its own files' is opened."""
        from datasets.utils.file_utils import xopen

        *inside, address = path.split("::")
        if (
            address not in self._own_files
            or len(inside) > 1
            or not all(p.startswith("zip://") for p in inside)
        ):
            return None
        with xopen(path, "rb") as file:
            return cast(bytes, file.read(limits.MAX_IMAGE_BYTES + 1))

    @cached_property
    def _own_files(self) -> set[str]:
        return set(self._files)


def _ask_for_a_file(hub_id: str) -> HfHubHTTPError | None:
    """The Hub's own refusal, which `datasets` does not pass on."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with suppress(httpx.TransportError):
        try:
            get_hf_file_metadata(hf_hub_url(hub_id, ".gitattributes", repo_type="dataset"))
        except HfHubHTTPError as answer:
            return answer
    return None


@contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    from datasets.exceptions import DataFilesNotFoundError, DatasetNotFoundError

    try:
        yield
    except DataFilesNotFoundError:
        raise InputError(f"{hub_id} has no data files that can be read. Choose another dataset.") from None
    except (ConnectionError, FileNotFoundError, httpx.HTTPError, ValueError, RuntimeError) as error:
        answer = _ask_for_a_file(hub_id) if isinstance(error, DatasetNotFoundError) else hub_answer(error)
        if answer and (refusal := hub_refusal(hub_id, "dataset", answer)):
            raise refusal from None
        if isinstance(error, ConnectionError | httpx.HTTPError) or (
            answer and answer.response.status_code != 404
        ):
            raise TuneloftError(
                f"Cannot reach the Hub for {hub_id} ({hub_trouble(error)}). Check the connection, or give a "
                "file instead."
            ) from None
        choose = "Set `dataset_config`, or `eval_dataset_config` for an evaluation dataset."
        fix = choose if "Config" in str(error) else "Download it and give the file."
        cause = str(error).partition("Example of usage")[0].strip()
        raise InputError(f"Cannot read {hub_id}: {cause}\n{fix}") from None
