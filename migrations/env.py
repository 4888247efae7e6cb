"""Alembic runs this file. Whoever calls Alembic hands it an open connection."""

from alembic import context
from sqlalchemy import TypeDecorator
from sqlmodel import SQLModel


def render_item(kind, item, autogen_context):
    # A migration names plain column types, so that it still runs when our classes have changed.
    if kind == "type" and isinstance(item, TypeDecorator):
        return f"sa.{item.impl!r}"
    return False


context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=SQLModel.metadata,
    render_item=render_item,
    render_as_batch=True,
)
context.run_migrations()
