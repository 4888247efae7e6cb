"""A look before Start: the audit and the plan for a recipe, with nothing large downloaded."""

from datetime import timedelta

from sqlmodel import col, select

from ..recipe import Recipe
from ..store.database import Store
from ..store.tables import Preview, Status, now
from . import records
from .runs import enqueue_with_datasets, fill_folder, resolve

# Free memory changes, and with it the plan.
FRESH_FOR = timedelta(minutes=10)


def start_preview(store: Store, recipe: Recipe, card: str | None = None, fresh: bool = False) -> Preview:
    """Unless `fresh`, a recent preview of the same recipe is given back. A failed one is tried again."""
    recipe, dataset, eval_dataset = resolve(store, recipe)
    preview = Preview(
        recipe=recipe,
        card=card,
        dataset_id=dataset.id,
        eval_dataset_id=eval_dataset.id if eval_dataset else None,
    )
    with store.read() as session:
        earlier = session.exec(select(Preview).order_by(col(Preview.created_at).desc())).all()
    if not fresh and (same := next((other for other in earlier if _answers(other, preview)), None)):
        return same
    fill_folder(store, recipe, store.folder(preview))
    with store.write() as session:
        enqueue_with_datasets(session, preview)
    records.prune(store, Preview)
    return preview


def _answers(earlier: Preview, wanted: Preview) -> bool:
    usable = earlier.active or (earlier.status == Status.finished and now() - earlier.created_at < FRESH_FOR)
    asked = [(p.recipe.model_dump(exclude={"name"}), p.card, p.dataset_ids) for p in (earlier, wanted)]
    return usable and asked[0] == asked[1]


def get_preview(store: Store, id: str) -> Preview:
    return records.get(store, Preview, id)


def stop_preview(store: Store, id: str) -> Preview:
    return records.stop(store, Preview, id)
