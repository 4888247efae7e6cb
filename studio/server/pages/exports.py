"""A run's downloads, one export with its files and pushes, and the adapters of all runs."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Request
from fastapi.responses import Response

from ...errors import InputError
from ...models import llama_cpp
from ...models.weight_counts import gguf_sizes
from ...protocol.results import QUANTISATIONS
from ...protocol.specs import DEFAULT_QUANTISATION
from ...service import credentials, exports, records, runs
from ...store.adapters import check_has_weights
from ...store.database import Store
from ...store.tables import Export, Push, Run
from ..dependencies import LARGEST, Count, TheStore
from .rendering import PAGE_SIZE, Posted, redirect, render

router = APIRouter()

# The step of a kept checkpoint, or None for the run's result.
Checkpoint = Annotated[int | None, Query(ge=0, le=LARGEST)]


@router.get("/adapters")
def list_adapters(request: Request, store: TheStore, offset: Count = 0) -> Response:
    entries = exports.list_adapters(store)[offset : offset + PAGE_SIZE + 1]
    return render(request, "exports/adapters.html", entries=entries, offset=offset)


def downloads_of(store: Store, run: Run, checkpoint: int | None) -> dict[str, Any]:
    """What `exports/_downloads.html` needs."""
    made = exports.list_exports(store, run.id)
    # A checkpoint that is gone still has its exports.
    steps = {*exports.kept_checkpoints(store, run.id), *(one.checkpoint for one in made if one.checkpoint)}
    try:
        has_llama_cpp, wrong_setting = llama_cpp.find_llama_cpp() is not None, None
    except InputError as error:
        has_llama_cpp, wrong_setting = False, str(error)
    return {
        "checkpoint": checkpoint,
        "checkpoints": sorted(steps),
        "exports": {(one.format, one.quantisation): one for one in made if one.checkpoint == checkpoint},
        "quantisations": QUANTISATIONS,
        "default_quantisation": DEFAULT_QUANTISATION,
        "gguf_sizes": gguf_sizes(run.prepared.model.path) if run.prepared and not run.active else {},
        "llama_cpp": {
            "found": has_llama_cpp,
            "advice": wrong_setting or (None if llama_cpp.can_fetch() else llama_cpp.how_to_get_it()),
            "fetch": exports.latest_fetch(store),
            "fetch_bytes": llama_cpp.FETCH_BYTES,
        },
    }


@router.get("/runs/{id}/checkpoint")
def show_checkpoint(request: Request, store: TheStore, id: str, checkpoint: Checkpoint = None) -> Response:
    run = runs.get_run(store, id)
    downloads = downloads_of(store, run, checkpoint)
    if checkpoint not in downloads["checkpoints"]:
        check_has_weights(store, run, checkpoint)
        return redirect(request, f"/runs/{run.id}")
    return render(request, "exports/checkpoint.html", run=run, **downloads)


@router.get("/runs/{id}/downloads")
def show_downloads(request: Request, store: TheStore, id: str, checkpoint: Checkpoint = None) -> Response:
    run = runs.get_run(store, id)
    return render(request, "exports/_state.html", run=run, **downloads_of(store, run, checkpoint))


@router.post("/runs/{id}/exports/{format}")
def start_export(
    request: Request,
    store: TheStore,
    id: str,
    format: str,
    quantisation: str | None = None,
    checkpoint: Checkpoint = None,
    chosen: Annotated[str | None, Form()] = None,
) -> Response:
    exports.start_export(store, id, format, quantisation or chosen, checkpoint)
    return show_downloads(request, store, id, checkpoint)


@router.post("/runs/{id}/llama-cpp/fetch")
def fetch_llama_cpp(request: Request, store: TheStore, id: str, checkpoint: Checkpoint = None) -> Response:
    exports.start_fetch(store)
    return show_downloads(request, store, id, checkpoint)


@router.post("/runs/{id}/llama-cpp/stop")
def stop_fetching(request: Request, store: TheStore, id: str, checkpoint: Checkpoint = None) -> Response:
    exports.stop_fetch(store)
    return show_downloads(request, store, id, checkpoint)


@router.post("/exports/{id}/stop")
def stop_export(request: Request, store: TheStore, id: str) -> Response:
    export = records.stop(store, Export, id)
    return show_downloads(request, store, export.run_id, export.checkpoint)


@router.post("/exports/{id}/delete")
def delete_export(request: Request, store: TheStore, id: str) -> Response:
    export = records.get(store, Export, id)
    exports.delete_export(store, id)
    return show_downloads(request, store, export.run_id, export.checkpoint)


@router.get("/exports/{id}")
def show_export(request: Request, store: TheStore, id: str) -> Response:
    return _show_export(request, store, records.get(store, Export, id), {})


def _show_export(
    request: Request, store: Store, export: Export, values: Mapping[str, str], problem: str | None = None
) -> Response:
    return render(
        request,
        "exports/export.html",
        export=export,
        run=runs.get_run(store, export.run_id),
        files={name: path.stat().st_size for name, path in exports.export_files(store, export).items()},
        pushes=[push for push in runs.jobs_of(store, Push, export.run_id) if push.export_id == export.id],
        has_token=bool(store.home.hub_token()),
        values=values,
        problem=problem,
    )


@router.post("/exports/{id}/push")
def push(request: Request, store: TheStore, id: str, posted: Posted) -> Response:
    export = records.get(store, Export, id)
    try:
        if token := posted.get("hub_token", "").strip():
            credentials.save_hub_token(store, token)
        exports.start_push(store, id, posted.get("repo", ""), private=posted.get("visibility") != "public")
    except InputError as error:
        return _show_export(request, store, export, posted, str(error))
    return redirect(request, f"/exports/{export.id}")


@router.post("/pushes/{id}/stop", status_code=204)
def stop_push(store: TheStore, id: str) -> None:
    records.stop(store, Push, id)
