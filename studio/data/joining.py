"""Several files become one table: documents as passages, or the shards of a table one after the other."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..protocol.specs import Progress
from . import limits
from .images.catalog import ImageWriter
from .passages import DOCUMENTS
from .readers import folders, image_files, pdf
from .readers.folders import Member
from .table import Row, Skip, TableFolder, fold, row_number
from .wording import LEFT_OUT, counted, listed

# Reads a file, known by a name, into a table folder.
ReadFile = Callable[[Path, str, Path], None]

_PROBLEMS_SHOWN = 20
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|changelog|citation|notice|dataset_(info|dict)s?)(_\w*)?")
_SPLITS = {
    "training": {"train", "training"},
    "held out": {"test", "testing", "validation", "valid", "val", "dev", "eval"},
}


@dataclass(frozen=True)
class _Part:
    name: str
    rows: TableFolder

    @property
    def columns(self) -> frozenset[str]:
        return frozenset(map(fold, self.rows.table.columns))

    @property
    def is_document(self) -> bool:
        return self.rows.table.format == DOCUMENTS

    @property
    def is_one_object(self) -> bool:
        return self.name.lower().endswith(".json") and self.rows.table.rows == 1

    @property
    def is_data(self) -> bool:
        return not _ABOUT_THE_DATA.fullmatch(fold(Path(self.name).name))

    @property
    def split(self) -> str | None:
        return _split_of(self.name)


def _split_of(path: str) -> str | None:
    """By the last part of it that names one: training_data/test.csv is a test."""
    for step in reversed(path.lower().split("/")):
        for split, words in _SPLITS.items():
            if not words.isdisjoint(re.findall(r"[a-z]+", step)):
                return split
    return None


def join(
    members: list[Member],
    name: str,
    scratch: Path,
    read: ReadFile,
    notes: list[str],
    progress: Progress,
    images: ImageWriter,
) -> tuple[str, Iterator[Row | Skip]]:
    """The format and the rows. Each file is read by itself first, so one that fails half way gives none."""
    pictures = [member for member in members if member.is_image]
    members, files = [member for member in members if not member.is_image], []
    for place, member in enumerate(members):
        progress("Unpacking", place, len(members))
        files.append(folders.on_disk(member, scratch / f"{place}.file"))
    _check_pages(files)
    problems = [
        f"{file.name} {file.problem}" for file in files if file.problem not in (None, folders.NOT_READ)
    ]
    parts, size = list[_Part](), 0
    for place, file in enumerate(files):
        if file.path is None:
            continue
        progress(f"Reading {file.name}", place, len(files))
        try:
            read(file.path, file.name, scratch / str(place))
        except InputError as error:
            problems.append(str(error) if str(error).startswith(file.name) else f"{file.name}. {error}")
            continue
        parts.append(_Part(file.name, TableFolder(scratch / str(place))))
        limits.check_file_size(size := size + parts[-1].rows.table.size_bytes)
    others = [file.name for file in files if file.problem == folders.NOT_READ]
    if _are_labelled(pictures, parts):
        pictures = _for_training(pictures, problems)
        try:
            rows = image_files.labelled_rows(pictures, name, notes)
        except InputError as error:
            # The table that was to say it may be among these.
            raise InputError(
                " ".join([str(error), *(LEFT_OUT + one for one in problems[:_PROBLEMS_SHOWN])])
            ) from None
        _store(pictures, scratch, images, notes, progress)
        if others := others + [part.name for part in parts]:
            problems.append(f"{listed(others)}, since this is a set of images.")
        notes += [LEFT_OUT + problem for problem in problems]
        return image_files.IMAGE_FOLDERS, rows
    reasons: list[str] = []
    chosen = _choose(parts, reasons) if parts else []
    if image_files.are_meant_for((part.rows for part in chosen), pictures) and not chosen[0].is_document:
        _store(pictures, scratch, images, notes, progress)
    else:
        others = sorted(others + [picture.name for picture in pictures]) if pictures else others
    if others:
        problems.append(f"{listed(others)} {'is' if len(others) == 1 else 'are'} in no format that is read.")
    if not parts:
        causes = " ".join(problems[:_PROBLEMS_SHOWN]) or "It holds no files."
        raise InputError(f"Nothing in {name} can be read. {causes} Give tables, or PDF, DOCX, HTML or text.")
    notes.insert(0, _summary(chosen))
    notes += [LEFT_OUT + problem for problem in problems + reasons]
    for part in chosen:
        notes += [note if part.name in note else f"{part.name}: {note}" for note in part.rows.table.notes]
    return ", ".join(dict.fromkeys(part.rows.table.format for part in chosen)), _rows(chosen, images)


def _are_labelled(pictures: list[Member], parts: list[_Part]) -> bool:
    """Whether the images are the data. A list of the labels may lie beside their folders."""
    data = [part for part in parts if part.is_data]
    if not pictures or not data:
        return bool(pictures) and (not parts or len(set(image_files.labels_of(pictures).values())) > 1)
    is_list = all(re.fullmatch(r"(labels?|classes|class_names)_txt", fold(Path(p.name).name)) for p in data)
    return is_list and all(part.is_document for part in data)


def _for_training(pictures: list[Member], problems: list[str]) -> list[Member]:
    """Only the folders above a label's can name a split: a train may be what the picture shows."""
    splits = [_split_of(posixpath.dirname(posixpath.dirname(picture.name))) for picture in pictures]
    if "training" not in splits or "held out" not in splits:
        return pictures
    problems.append(
        f"{counted(splits.count('held out'), 'image')} in a folder that is named as a split that is not for "
        "training. Use it as `eval_dataset`."
    )
    return [picture for picture, split in zip(pictures, splits, strict=True) if split != "held out"]


def _store(
    pictures: list[Member], scratch: Path, images: ImageWriter, notes: list[str], progress: Progress
) -> None:
    image_files.store(pictures, scratch, images, progress)
    names, different = images.catalog.names, len(set(images.catalog.names.values()))
    note = f"{len(names):,} image{' was' if len(names) == 1 else 's were'} read."
    if different < len(names):
        note += f" {len(names) - different:,} of them repeat another, and are stored once."
    if unread := [picture.name for picture in pictures if picture.name not in names]:
        note += f" {listed(unread)} could not be, so a row that names one is skipped."
    notes.append(note)


def _check_pages(files: list[Member]) -> None:
    pages = 0
    for file in files:
        if file.path and file.name.lower().endswith(".pdf"):
            with file.path.open("rb") as stream:
                limits.check_pages(pages := pages + pdf.count_pages(stream))


def _choose(parts: list[_Part], problems: list[str]) -> list[_Part]:
    """Documents or tables, whichever there are more of. A README is no evidence for either."""

    def leave_out(some: list[_Part], reason: str) -> None:
        if some:
            problems.append(f"{listed([part.name for part in some])}, {reason}")

    documents = [part for part in parts if part.is_document]
    tables = [part for part in parts if not part.is_document]
    # One JSON object beside documents is their metadata.
    votes = sum(part.is_data and not part.is_one_object for part in tables)
    if not tables or sum(part.is_data for part in documents) > votes:
        leave_out(tables, "since this is a set of documents. Add tables by themselves.")
        return documents
    leave_out(documents, "since this is a table. Add documents by themselves.")
    if any(part.split == "training" for part in tables):
        held_out = [part for part in tables if part.split == "held out"]
        leave_out(held_out, "named as a split that is not for training. Use it as `eval_dataset`.")
        tables = [part for part in tables if part.split != "held out"]
    rows: dict[frozenset[str], int] = defaultdict(int)
    for part in tables:
        rows[part.columns] += part.rows.table.rows * part.is_data
    main = max(rows, key=rows.__getitem__)
    # A shard may lack a column that few rows have, such as `tools`.
    fitting = {columns for columns in rows if columns <= main or columns >= main}
    leave_out(
        [part for part in tables if part.columns not in fitting],
        f"with other columns than most rows have ({listed(sorted(main))}). Rename them to join it.",
    )
    return [part for part in tables if part.columns in fitting]


def _summary(parts: list[_Part]) -> str:
    if parts[0].is_document:
        passages = counted(sum(part.rows.table.rows for part in parts), "passage")
        return f"{counted(len(parts), 'document')} gave {passages}: {listed([part.name for part in parts])}."
    if len(parts) == 1:
        return f"The rows are those of {parts[0].name}."
    shards = [f"{part.name} ({part.rows.table.rows:,})" for part in parts]
    return f"The rows of {len(parts):,} files were joined, and are numbered on: {listed(shards)}."


def _rows(parts: list[_Part], images: ImageWriter) -> Iterator[Row | Skip]:
    spellings: dict[str, str] = {}
    last = 0
    for part in parts:
        before, columns = last, part.rows.table.columns
        # "Question" in one shard is "question" in the next. Within a file they stay two columns.
        names = {name: spellings.setdefault(fold(name), name) for name in columns}
        if len(part.columns) < len(columns):
            names = {name: name for name in columns}
        for item in part.rows.with_unreadable():
            last = before + row_number(item)
            if isinstance(item, Row):
                yield Row(last, {names[name]: value for name, value in item.cells.items()})
            else:
                yield Skip(last, f"{part.name}, row {item.row}: {item.reason}")
        images.catalog.folders.append((last, posixpath.dirname(part.name)))
