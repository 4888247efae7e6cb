"""The datasets pages: list, add, browse, search and delete, and each one's versions and runs."""

from fastapi import APIRouter, Request, UploadFile
from fastapi.responses import Response

from ...data.table import TableFolder
from ...service import datasets, editing, generating, images, records, versions
from ...store.database import Store, table_folder
from ...store.tables import Dataset
from ..dependencies import Count, TheStore
from .images import has_web_images, with_images
from .rendering import PAGE_SIZE, Posted, redirect, render

router = APIRouter(prefix="/datasets")


def open_table(store: Store, dataset: Dataset) -> TableFolder:
    return TableFolder(table_folder(store, dataset.id))


@router.get("")
def list_datasets(request: Request, store: TheStore) -> Response:
    newest = versions.newest_of_each(datasets.list_datasets(store))
    jobs = generating.list_generations(store)
    return render(request, "datasets/list.html", datasets=newest, generations=jobs)


@router.post("")
def upload(request: Request, store: TheStore, file: list[UploadFile]) -> Response:
    dataset = datasets.upload_files(store, file)
    return redirect(request, f"/datasets/{dataset.id}")


@router.post("/{id}/upload")
def upload_version(request: Request, store: TheStore, id: str, file: UploadFile) -> Response:
    dataset = datasets.upload_dataset(store, file.filename or "", file.file, version_of=id)
    return redirect(request, f"/datasets/{dataset.id}")


@router.get("/{id}")
def browse(
    request: Request, store: TheStore, id: str, q: str = "", offset: Count = 0, unreadable: bool = False
) -> Response:
    dataset = records.get(store, Dataset, id)
    if dataset.table is None:
        return render(request, "datasets/unread.html", dataset=dataset)
    table = editing.table_of(store, dataset)
    # One row more than a page tells whether there is a next page.
    span = offset, PAGE_SIZE + 1
    found = [] if unreadable else table.search(q, *span) if q else table.page(*span)
    return render(
        request,
        "datasets/browse.html",
        dataset=dataset,
        rows=table.unreadable(*span) if unreadable else with_images(table, found),
        has_web_images=has_web_images(table),
        q=q,
        offset=offset,
        unreadable=unreadable,
        family=versions.versions_of(store, id),
        uses=datasets.uses_of(store, id),
        what_changed=versions.what_changed,
    )


@router.post("/{id}/fetch-images")
def fetch_images(request: Request, store: TheStore, id: str, posted: Posted) -> Response:
    return redirect(request, f"/datasets/{images.fetch_images(store, id, 'allow_private' in posted).id}")


@router.post("/{id}/stop", status_code=204)
def stop(store: TheStore, id: str) -> None:
    records.stop(store, Dataset, id)


@router.post("/{id}/delete")
def delete(request: Request, store: TheStore, id: str) -> Response:
    others = [one for one in versions.versions_of(store, id) if one.id != id]
    datasets.delete_dataset(store, id)
    return redirect(request, f"/datasets/{others[0].id}" if others else "/datasets")
