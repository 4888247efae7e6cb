"""Keep datasets' versions, notes on runs, and the outside model of an evaluation."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade():
    op.create_table(
        "unsavedrow",
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("row", sa.Integer(), nullable=False),
        sa.Column("cells", sa.JSON(none_as_null=True), nullable=True),
        sa.ForeignKeyConstraint(["dataset_id"], ["dataset.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("dataset_id", "row"),
    )
    op.add_column("dataset", sa.Column("first_id", sa.String(), nullable=True))
    op.add_column("dataset", sa.Column("version", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("dataset", sa.Column("parent_id", sa.String(), nullable=True))
    op.add_column("dataset", sa.Column("retired_version", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("dataset", sa.Column("edit", sa.Text(), nullable=True))
    op.create_index("ix_dataset_first_id", "dataset", ["first_id"])
    op.add_column("run", sa.Column("dataset_version", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("run", sa.Column("user_notes", sa.String(), nullable=True))
    op.add_column("scoring", sa.Column("outside", sa.Text(), nullable=True))
