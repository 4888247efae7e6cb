"""Keep the metrics that only some runs have in one JSON column, so that a new one needs no migration."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

MOVED = (
    *("reward_margin", "reward_accuracy", "reward", "rewards", "kl"),
    *("completion_length", "cut_off_share", "no_spread_share", "ranks"),
)
HELD_JSON = ("rewards", "ranks")


def as_json(*values):
    """In Python, because SQLite's json_object() keeps only 15 digits of a number."""
    given = {name: value for name, value in zip(MOVED, values, strict=True) if value is not None}
    return json.dumps(given | {name: json.loads(given[name]) for name in HELD_JSON if name in given})


def upgrade():
    op.add_column("metric", sa.Column("extras", sa.JSON(), nullable=True))
    op.get_bind().connection.driver_connection.create_function("as_json", len(MOVED), as_json)
    columns = ", ".join(MOVED)
    op.execute(f"UPDATE metric SET extras = as_json({columns}) WHERE coalesce({columns}) IS NOT NULL")
    with op.batch_alter_table("metric", table_kwargs={"sqlite_with_rowid": False}) as table:
        for name in MOVED:
            table.drop_column(name)
