"""All pages in one router. The server includes them one by one, which starts sooner."""

from fastapi import APIRouter

from ..server.pages import routers

router = APIRouter()
for own in routers:
    router.include_router(own)
