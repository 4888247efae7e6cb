"""The files of a folder, a zip or an upload of several. All three are kept as a zip until they are read.

No file is ever written under a name that a zip or a client gave, so none can leave its folder.
"""

import errno
import lzma
import os
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO

from ...errors import InputError
from ...files import as_text
from .. import limits
from ..images.references import IMAGE_FILE

# Ends the zips that `packed` writes.
PACKED_MARK = b"A folder, packed by Tuneloft"
NOT_READ = "is in a format that is not read."
_READ = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|tab|xlsx|parquet|txt|text|md|markdown|pdf|docx|x?html?)(\.gz(ip)?)?",
    re.IGNORECASE | re.DOTALL,
)
_ADVICE = {
    ".zip": "is a zip inside a folder or a zip. Unpack it, or add it by itself.",
    ".doc": "is an old Word file. Save it as DOCX.",
    ".xls": "is an old Excel file. Save it as XLSX.",
    **dict.fromkeys((".odt", ".rtf", ".ppt", ".pptx", ".epub"), "is not read as it is. Save it as PDF."),
}
# What systems and editors keep among people's files.
_HIDDEN = re.compile(r"(?is)\.[^.].*|~\$.*|__MACOSX|__pycache__|Icon\r|Thumbs\.db|desktop\.ini")
# Control characters, and bytes that are not UTF-8.
_NOT_SHOWN = re.compile("[\x00-\x1f\udc80-\udcff]")
# Windows writes a zip's names in the code page of its language, and does not say which.
_CODE_PAGES = ("cp850", "cp866", "cp932", "gb18030", "cp949", "big5hkscs")
_LINK = "is a link, which is not followed. Put the file itself there."
_UTF_8_NAME, _ENCRYPTED = 0x800, 0x1


@dataclass(frozen=True)
class Member:
    # Its path inside the folder. Only ever shown.
    name: str
    size: int = 0
    open: Callable[[], AbstractContextManager[IO[bytes]]] | None = None
    # Why it is not read, as the rest of a sentence that begins with its name.
    problem: str | None = None
    # Where it is on this disk, if it is.
    path: Path | None = None

    @property
    def is_image(self) -> bool:
        return bool(IMAGE_FILE.search(self.name))


class _Count:
    """Images have a limit of their own."""

    def __init__(self) -> None:
        self._images = self._others = 0

    def add(self, name: str) -> None:
        if IMAGE_FILE.search(name):
            self._images += 1
        else:
            self._others += 1
        limits.check_images(self._images)
        limits.check_files(self._others)


def checked(members: Iterable[Member]) -> list[Member]:
    """Without the hidden ones, in the order that people count: part-2 before part-10."""
    found, count = list[Member](), _Count()
    for member in members:
        name = member.name.replace("\\", "/").removeprefix("./")
        if not name.endswith("/") and not any(map(_HIDDEN.fullmatch, name.split("/"))):
            # As in an address, so that two names that cannot be shown stay two.
            name = as_text(_NOT_SHOWN.sub(lambda odd: f"%{ord(odd[0]) & 0xFF:02X}", name))[-1000:]
            problem = member.problem or _problem_with(name)
            found.append(Member(name, problem=problem) if problem else replace(member, name=name))
            count.add(name)
    limits.check_file_size(sum(member.size for member in found))
    return sorted(found, key=lambda one: (re.sub(r"\d+", lambda n: n[0].zfill(20), one.name), one.name))


def _problem_with(name: str) -> str | None:
    if name.startswith("/") or ".." in name.split("/") or re.match(r"[A-Za-z]:/", name):
        return "has a path that leads out of its folder."
    is_read = _READ.fullmatch(name) or IMAGE_FILE.search(name)
    return None if is_read else _ADVICE.get(Path(name).suffix.lower(), NOT_READ)


def in_folder(folder: Path) -> list[Member]:
    try:
        return checked(_walk(folder.resolve()))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from None


def _walk(root: Path) -> Iterator[Member]:
    folders, count = [root], _Count()
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if _HIDDEN.fullmatch(entry.name):
                    continue
                # Folders count too, or a tree of empty ones would have no limit.
                count.add(entry.name)
                path = Path(entry.path)
                name = path.relative_to(root).as_posix()
                # A link may lead to any file of the machine, and a teacher may be sent what is read.
                if entry.is_symlink():
                    yield Member(name, problem=_LINK)
                elif not os.access(path, os.R_OK):
                    yield Member(name, problem="cannot be opened. Check its permissions.")
                elif entry.is_dir():
                    folders.append(path)
                elif entry.is_file():
                    yield Member(name, entry.stat().st_size, partial(_open, path), path=path)
                else:
                    yield Member(name, problem="is not an ordinary file.")


def _open(path: Path) -> BinaryIO:
    return path.open("rb")


@contextmanager
def in_zip(stream: BinaryIO, name: str) -> Iterator[list[Member]]:
    """The limits go by the sizes that the zip states, and zipfile never gives more than those."""
    size = stream.seek(0, 2)
    with open_zip(stream, name) as archive:
        encoding = _encoding_of_names(archive)
        members = checked(_entry(archive, info, encoding) for info in archive.infolist())
        limits.check_expansion(size, sum(member.size for member in members))
        yield members


def open_zip(stream: BinaryIO, name: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        raise InputError(f"{name} is damaged or cut off. Copy or save it again.") from None


def _encoding_of_names(archive: zipfile.ZipFile) -> str:
    """Of those that state none. macOS and Linux write UTF-8 without saying so."""
    names = (info.filename for info in archive.infolist() if not info.flag_bits & _UTF_8_NAME)
    evidence = " ".join(name for name in names if not name.isascii()).encode("cp437", "ignore")
    with suppress(UnicodeError):
        evidence.decode()
        return "utf-8"
    import chardet

    guess = chardet.detect(evidence, include_encodings=_CODE_PAGES, no_match_encoding="cp850")
    return guess["encoding"] or "cp850"


def _entry(archive: zipfile.ZipFile, info: zipfile.ZipInfo, encoding: str) -> Member:
    name, problem = info.filename, None
    if not info.flag_bits & _UTF_8_NAME:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode(encoding)
    if stat.S_ISLNK(info.external_attr >> 16):
        problem = _LINK
    elif info.flag_bits & _ENCRYPTED:
        problem = "is encrypted in the zip. Unpack it with its password, and give the folder."
    elif archive.comment == PACKED_MARK:
        problem = info.comment.decode(errors="replace") or None
    return Member(name, info.file_size, partial(archive.open, info), problem)


def on_disk(member: Member, target: Path) -> Member:
    """With a `path`, or with the `problem` that kept it from being copied to `target`."""
    if member.path or not member.open:
        return member
    try:
        with member.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, 2**20)
    except NotImplementedError:
        return Member(member.name, problem="is compressed in a way that is not read. Unpack the zip first.")
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OSError) as error:
        # bzip2 reports damage without a number, and a wrong offset is a bad seek. Others are the disk's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        return Member(member.name, problem="is damaged in the zip. Make the zip again.")
    return replace(member, path=target)


@contextmanager
def packed(members: list[Member], scratch: Path) -> Iterator[BinaryIO]:
    """A zip whose bytes follow from the members' names and content alone, so it can give a dataset its id."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = PACKED_MARK
            for member in members:
                _pack(archive, member)
        file.seek(0)
        yield file


def _pack(archive: zipfile.ZipFile, member: Member) -> None:
    if member.name in archive.NameToInfo:
        raise InputError(f"Two of the files are called {member.name}. Rename one.")
    info = zipfile.ZipInfo(member.name)
    info.create_system, info.file_size, info.comment = 0, member.size, (member.problem or "").encode()
    with archive.open(info, "w") as entry:
        if member.open:
            try:
                with member.open() as source:
                    shutil.copyfileobj(source, entry, 2**20)
            except (FileNotFoundError, PermissionError) as error:
                raise InputError(f"Cannot read {member.name}: {error.strerror}. Add it again.") from None
