"""Add the cards that a job holds, and a run's turn on a cluster."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade():
    for table in ("dataset", "preview", "run", "scoring", "trial", "export", "push", "fetch", "chat"):
        op.add_column(table, sa.Column("cards", sa.JSON(), nullable=True))
    op.add_column("run", sa.Column("cluster_job", sa.Text(), nullable=True))
