"""OpenAI's protocol."""

from fastapi import APIRouter

from . import chat, completions, models

router = APIRouter(prefix="/v1")
for routes in (models, chat, completions):
    router.include_router(routes.router)
