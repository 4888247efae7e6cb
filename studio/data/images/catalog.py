"""Which stored image each of a table's names means. A name is only ever looked up here, never on a disk."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel

from ...errors import NotFoundError
from .. import limits
from .decoding import BadImage, measure
from .marks import MARK, ImageRef, images_in
from .store import IMAGES, ImageStore, image_id

CATALOG = "images.json"
WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
NOT_FETCHED = (
    "is a web address, which is fetched only when you ask. Choose Fetch images on the dataset's page, or "
    "run `tuneloft data fetch-images`."
)
_ABSOLUTE = re.compile(r"(file://)?/|[A-Za-z]:/|~/")


class Catalog(BaseModel):
    # By a path in the upload, or by a web address: the image's mark.
    names: dict[str, str] = {}
    # Or why it cannot be used, as the rest of a sentence.
    problems: dict[str, str] = {}
    # Every stored image, named or not.
    marks: dict[str, str] = {}
    # For each file that gave rows: its last row's number, and the folder that its paths start from.
    folders: list[tuple[int, str]] = []

    def find(self, name: str, row: int) -> ImageRef:
        """Raises BadImage, with why that name gives none."""
        name = name.strip()
        if MARK.fullmatch(name):
            if self.marks.get((image := images_in(name)[0]).id) != name:
                raise BadImage("is not stored with this dataset.")
            return image
        if name not in self.problems and not WEB_ADDRESS.match(name):
            name = self._path_of(name, row)
        if name not in self.names:
            raise BadImage(self.problems.get(name, NOT_FETCHED))
        return images_in(self.names[name])[0]

    def has(self, name: str, row: int) -> bool:
        try:
            return bool(self.find(name, row))
        except BadImage:
            return False

    def _path_of(self, given: str, row: int) -> str:
        folder = next((folder for last, folder in self.folders if row <= last), "")
        for name in dict.fromkeys(text.replace("\\", "/") for text in (given, unquote(given))):
            found = self._candidates(name, folder)
            exact = [path for path in found if path.endswith(posixpath.basename(name))]
            if len(found := exact or found) > 1:
                raise BadImage(f"could be {found[0]} or {found[1]}. Give its folder too.")
            if found:
                return found[0]
        name = given.replace("\\", "/")
        if _ABSOLUTE.match(name) or posixpath.normpath(posixpath.join(folder, name)).startswith("../"):
            raise BadImage("lies outside the upload, and is not read. Give its path within the upload.")
        if not self.names:
            raise BadImage("did not come with the rows. Give a folder or a zip that holds both.")
        raise BadImage("is not in the upload. Add it, or correct its name.")

    def _candidates(self, name: str, folder: str) -> list[str]:
        alike = self._by_file_name.get(fold_path(posixpath.basename(name)), [])
        if _ABSOLUTE.match(name):
            # As it was where the rows were written. A file's name alone would prove too little.
            return [path for path in alike if "/" in path and fold_path(name).endswith("/" + fold_path(path))]
        for start in (folder, ""):
            wanted = fold_path(posixpath.normpath(posixpath.join(start, name)))
            if found := [path for path in alike if fold_path(path) == wanted]:
                return found
        # train/metadata.csv never means an image in test/.
        within = folder + "/" if folder in self._holders else ""
        ending = "/" + fold_path(posixpath.normpath(name))
        return [path for path in alike if path.startswith(within) and fold_path(path).endswith(ending)]

    @cached_property
    def _by_file_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in (*self.names, *self.problems):
            if not WEB_ADDRESS.match(path):
                paths[fold_path(posixpath.basename(path))].append(path)
        return paths

    @cached_property
    def _holders(self) -> set[str]:
        """The rows' folders that have images beneath them."""
        folders = {folder for _, folder in self.folders}
        return {folder for folder in folders if any(path.startswith(folder + "/") for path in self.names)}


def fold_path(path: str) -> str:
    """Windows ignores case, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", path).casefold()


def catalog_of(table: Path) -> Catalog:
    """Shared between callers, so not to be changed."""
    file = table / CATALOG
    return _load(file, file.stat().st_mtime_ns) if file.exists() else Catalog()


@lru_cache(maxsize=4)
def _load(file: Path, written: int) -> Catalog:
    return Catalog.model_validate_json(file.read_bytes())


class ImageWriter:
    """Stores the images of a table folder that is being filled."""

    def __init__(self, table: Path, earlier: Catalog | None = None, held: ImageStore | None = None) -> None:
        """It may start with an `earlier` table's images, which are `held` there."""
        self._table, self.store = table, ImageStore(table / IMAGES)
        self.catalog, self._bytes = Catalog(**earlier.model_dump() if earlier else {}), 0
        if held:
            for id in self.catalog.marks:
                self.store.take(id, held)

    def add(self, content: bytes, name: str | None = None) -> str:
        """What a cell can hold in its place, whether it could be read or not."""
        try:
            mark = self.catalog.marks.get(id := image_id(content)) or self._keep(id, content)
        except BadImage as error:
            return self.refuse(error.problem, name)
        self.catalog.marks[id] = mark
        if name:
            self.catalog.names[name] = mark
            self.catalog.problems.pop(name, None)
        return mark

    def refuse(self, problem: str, name: str | None = None) -> str:
        name = name or f"unreadable {len(self.catalog.problems) + 1}"
        self.catalog.problems[name] = problem
        return name

    def _keep(self, id: str, content: bytes) -> str:
        limits.check_images(len(self.catalog.marks) + 1)
        self._bytes += len(content)
        limits.check_file_size(self._bytes)
        image = ImageRef(id, *measure(content))
        for other in (other for other in self._neighbours if id in other):
            # That dataset may be deleted meanwhile.
            with suppress(OSError, NotFoundError):
                if other.path(id).read_bytes() == content:
                    self.store.take(id, other)
                    break
        self.store.keep(id, content)
        return image.mark

    @cached_property
    def _neighbours(self) -> list[ImageStore]:
        """Other datasets' images, so that a corrected upload does not store them all again."""
        tables = (file.parent for file in self._table.parent.glob(f"[!.]*/{CATALOG}"))
        return [ImageStore(table / IMAGES) for table in tables]

    def finish(self) -> bytes:
        """The catalog as it was saved. Nothing for a table with no images."""
        if not (self.catalog.marks or self.catalog.problems):
            return b""
        (self._table / CATALOG).write_bytes(saved := self.catalog.model_dump_json().encode())
        return saved
