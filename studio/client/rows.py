"""What a program holds, as a studio takes it: rows, files, settings and messages."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from pydantic import ValidationError

from ..data.editing import as_cells
from ..data.limits import check_file_size
from ..errors import InputError
from ..protocol.chat import Conversation, SamplingSettings
from ..service.datasets import existing_path
from ..service.views import DatasetView
from .connection import Connection
from .progress import tell

WHAT_DATA_IS = "Give a path, a list of dicts or a data frame."


def add_data(connection: Connection, data: Any, name: str | None = None) -> DatasetView:
    """Its import may still be under way."""
    if isinstance(data, DatasetView | str | os.PathLike) and name:
        raise InputError("Only rows are given a name. A file or a Hub dataset keeps its own.")
    if isinstance(data, DatasetView):
        return data
    if not isinstance(data, str | os.PathLike):
        return _upload_rows(connection, data, name)
    if path := path_of(data):
        return connection.add_path(path)
    return connection.add_source(str(data))


def path_of(data: str | os.PathLike[str]) -> Path | None:
    """None for text that names nothing on this machine, such as a Hub id."""
    path = existing_path(os.fspath(data)) if os.fspath(data).strip() else None
    if path is None and not isinstance(data, str):
        raise InputError(f"There is no file {os.fspath(data)}. Check the path.")
    return path


def with_datasets(connection: Connection, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's settings as JSON has them, with the id of a dataset in place of its rows or its file."""

    def source(data: Any) -> Any:
        is_a_name = data is None or (isinstance(data, str) and not path_of(data))
        return data if is_a_name else add_data(connection, data).id

    values = dict(settings)
    values |= {name: source(values[name]) for name in ("dataset", "eval_dataset") if name in values}
    if isinstance(mix := values.get("mix"), list | tuple):
        values["mix"] = [
            {**one, "dataset": source(one.get("dataset"))} if isinstance(one, Mapping) else one for one in mix
        ]
    for name in ("rewards", "graders"):
        if isinstance(listed := values.get(name), list | tuple) and any(map(callable, listed)):
            raise InputError(
                f"A function in `{name}` runs in another process, so give its source, with its imports: "
                '{"name": "my_function", "code": "def my_function(...): ..."}.'
            )
    return {name: as_json(value, name) for name, value in values.items()}


def as_json(value: Any, what: str) -> Any:
    return json.loads(_encode(value, what))


def cells_of(row: Any, what: str) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError(f"{what} is {type(row).__name__}. Give a dict of columns.")
    # A data frame's missing value is NaN.
    return as_cells(json.loads(_encode(row, what), parse_constant=_missing_or_infinite), what)


def _missing_or_infinite(constant: str) -> float | None:
    return None if constant == "NaN" else float(constant)


def new_rows(data: Any) -> list[dict[str, Any]]:
    if isinstance(data, Mapping | str):
        raise InputError("`add` takes a list of dicts or a data frame. Put one row in a list.")
    return [cells_of(row, f"New row {place}") for place, row in enumerate(_rows_in(data), 1)]


def conversation_of(message: Any, system: str | None, sampling: dict[str, Any]) -> Conversation:
    # A chat gives text, which has no place for a call.
    known = [*SamplingSettings.model_fields, "response_format"]
    if unknown := sampling.keys() - set(known):
        raise InputError(f"There is no setting {min(unknown)} for a chat. Choose from {', '.join(known)}.")
    turns = message if isinstance(message, list | tuple) else [{"role": "user", "content": message}]
    opening = [] if system is None else [{"role": "system", "content": system}]
    stop = {"stop": [sampling["stop"]]} if isinstance(sampling.get("stop"), str) else {}
    try:
        return Conversation.model_validate(
            {"messages": as_json([*opening, *turns], "The message"), **sampling, **stop}
        )
    except ValidationError as error:
        mistake = error.errors()[0]
        problem = mistake["msg"].removeprefix("Value error, ") + "."
        raise InputError(f"{mistake['loc'][0]}: {problem}" if mistake["loc"] else problem) from None


def _upload_rows(connection: Connection, data: Any, name: str | None) -> DatasetView:
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as file:
        for number, row in enumerate(_rows_in(data), 1):
            if not isinstance(row, Mapping | list):
                raise InputError(
                    f"Row {number} is {type(row).__name__}, not a dict of columns. {WHAT_DATA_IS}"
                )
            line = _encode(row, f"Row {number}").encode() + b"\n"
            digest.update(line)
            file.write(line)
            check_file_size(file.tell())
        if not file.tell():
            raise InputError("The dataset has no rows. Give some.")
        file.seek(0)
        # Rows without a name are never taken for the next version of other such rows.
        stem = name.removesuffix(".jsonl") if name else f"rows-{digest.hexdigest()[:6]}"
        added = connection.upload(f"{stem}.jsonl", file)
    if name and added.table and added.name != f"{stem}.jsonl":
        tell(f"The studio already has these rows as {added.name}, so they keep that name and its versions.")
    return added


def _rows_in(data: Any) -> Iterable[Any]:
    """Data frames are known by their methods, so that none of their libraries is needed."""
    for method in ("to_dicts", "to_pylist"):  # Polars and Arrow.
        if hasattr(data, method):
            return list(getattr(data, method)())
    if hasattr(data, "itertuples"):  # pandas.
        columns = [str(column) for column in data.columns]
        if len(set(columns)) < len(columns):
            twin = next(column for column in columns if columns.count(column) > 1)
            raise InputError(f'The data frame has two columns called "{twin}". Rename one.')
        return (dict(zip(columns, cells, strict=True)) for cells in data.itertuples(index=False, name=None))
    if isinstance(data, Mapping):
        raise InputError(f"The dataset is one dict, of columns or of splits, and not rows. {WHAT_DATA_IS}")
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"A dataset cannot be {type(data).__name__}. {WHAT_DATA_IS}")
    rows: Iterable[Any] = iter(data)
    return rows


def _encode(value: Any, what: str) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{what} cannot be written as JSON: {error}. Use text, numbers, lists and dicts."
        ) from None


def _plain(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Decimal | UUID | PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds {type(value).__name__}")
