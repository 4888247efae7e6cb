"""The Data step's offer to learn from a table's thumbs-down rows, instead of skipping them."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...tasks import FEEDBACK_TASK
from ..dependencies import TheStore
from .drafts import TheDraft, editing
from .rendering import redirect

router = APIRouter(prefix="/new")


@router.post("/{draft_id}/data/feedback")
def learn_from_feedback(request: Request, store: TheStore, draft: TheDraft) -> Response:
    with editing(store, draft) as draft:
        draft.enter({"task": FEEDBACK_TASK})
        # It was chosen for this data, so other data takes it out again.
        draft.proposed |= {"task": FEEDBACK_TASK}
    return redirect(request, draft.address("data"))
