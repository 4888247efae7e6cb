"""Datasets' images: showing one, and fetching those that are given by their web addresses."""

import shutil
from itertools import chain
from threading import BoundedSemaphore

from ..data.content_ids import id_of
from ..data.images.catalog import catalog_of
from ..data.images.marks import IMAGE_ID
from ..data.images.references import unfetched_addresses
from ..data.images.store import IMAGES, ImageStore
from ..errors import InputError, NotFoundError
from ..files import link_or_copy
from ..protocol.job_folder import JobFolder
from ..queue import kinds
from ..store.database import Store
from ..store.tables import Dataset
from . import datasets, editing, records

# A page asks for dozens at once, and a large image takes hundreds of megabytes to decode.
_DECODING = BoundedSemaphore(2)


def thumbnail(store: Store, id: str, side: int) -> bytes:
    """A JPEG, from whichever dataset has the image, or from a run that has outlived it."""
    in_runs = (JobFolder(path).data for path in store.home.jobs.glob("*"))
    for folder in chain(store.home.datasets.glob("*"), in_runs) if IMAGE_ID.fullmatch(id) else ():
        if id in (images := ImageStore(folder / IMAGES)):
            with _DECODING:
                return images.thumbnail(id, side)
    raise NotFoundError("That image is not in this studio. Its dataset may have been deleted.")


def fetch_images(store: Store, dataset_id: str, allow_private: bool = False) -> Dataset:
    """Queues the next version, which has the images too."""
    earlier = records.get(store, Dataset, dataset_id)
    table = editing.table_of(store, earlier)
    if not unfetched_addresses(table, catalog_of(table.path)):
        raise InputError(f"{earlier.name} has no web address of an image that is still to be fetched.")
    id = id_of(earlier.id, "fetched", kinds.PRIVATE_HOSTS if allow_private else None)
    wanted = Dataset(id=id, name=earlier.name, source=earlier.source)

    def keep_the_rows() -> None:
        copy = kinds.copy_of(store, wanted)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(table.path, copy, copy_function=link_or_copy)
        if allow_private:
            (copy / kinds.PRIVATE_HOSTS).touch()

    return datasets.add_version(store, wanted, earlier, keep_the_rows)
