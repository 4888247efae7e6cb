"""A look before Start: the audit and the plan for a recipe, with nothing large downloaded."""

import shutil
from datetime import timedelta

from sqlmodel import Session, col, select

from ..errors import NotFoundError
from ..recipe import Recipe
from ..store import history
from ..store.database import Store
from ..store.tables import Preview, Status, now
from .runs import enqueue_with_datasets, fill_folder, resolve, stop_with_imports

# Free memory changes, and with it the plan.
FRESH_FOR = timedelta(minutes=10)
KEPT = 20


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
    old = [other for other in earlier[KEPT - 1 :] if not other.active]
    with store.write() as session:
        enqueue_with_datasets(session, preview)
        for other in old:
            if current := session.get(Preview, other.id):
                history.forget(session, current)
                session.delete(current)
    for other in old:
        shutil.rmtree(store.folder(other).path, ignore_errors=True)
    return preview


def _answers(earlier: Preview, wanted: Preview) -> bool:
    usable = earlier.active or (earlier.status == Status.finished and now() - earlier.created_at < FRESH_FOR)
    asked = [(p.recipe.model_dump(exclude={"name"}), p.card, p.dataset_ids) for p in (earlier, wanted)]
    return usable and asked[0] == asked[1]


def get_preview(store: Store, id: str) -> Preview:
    with store.read() as session:
        return _find(session, id)


def _find(session: Session, id: str) -> Preview:
    if preview := session.get(Preview, id):
        return preview
    raise NotFoundError(f"There is no review {id}: only the newest {KEPT} are kept. Review the recipe again.")


def stop_preview(store: Store, id: str) -> None:
    with store.write() as session:
        preview = _find(session, id)
        if preview.active:
            stop_with_imports(session, preview)
