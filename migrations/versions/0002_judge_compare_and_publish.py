"""Add verdicts, sweeps, the playground, and pushes to the Hub."""

from importlib import import_module

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

job_columns = import_module("tuneloft.migrations.versions.0001_create_the_tables").job_columns


def create_job_table(name, *more):
    op.create_table(name, *job_columns(), *more, sa.PrimaryKeyConstraint("id"))
    op.create_index(f"ix_{name}_status", name, ["status"])


def upgrade():
    for name in ("sweep_id", "verdict_outcome", "verdict_sentence"):
        op.add_column("run", sa.Column(name, sa.String(), nullable=True))
    op.add_column("run", sa.Column("verdict", sa.Text(), nullable=True))
    op.create_index("ix_run_sweep_id", "run", ["sweep_id"])
    op.add_column("export", sa.Column("quantisation", sa.String(), nullable=True))
    op.add_column("export", sa.Column("checkpoint", sa.Integer(), nullable=True))

    op.create_table(
        "sweep",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("grid", sa.JSON(), nullable=False),
        sa.Column("start_key", sa.String(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("start_key"),
    )
    create_job_table(
        "scoring",
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("run_id", sa.String(), nullable=False),
        sa.Column("dataset_name", sa.String(), nullable=False),
        sa.Column("checkpoint", sa.Integer(), nullable=True),
        sa.Column("answers", sa.Integer(), nullable=True),
        sa.Column("verdict", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], ondelete="CASCADE"),
    )
    op.create_index("ix_scoring_run_id", "scoring", ["run_id"])
    create_job_table(
        "push",
        sa.Column("export_id", sa.String(), nullable=False),
        sa.Column("run_id", sa.String(), nullable=False),
        sa.Column("repo", sa.String(), nullable=False),
        sa.Column("private", sa.Boolean(), nullable=False),
        sa.Column("url", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], ondelete="CASCADE"),
    )
    op.create_index("ix_push_run_id", "push", ["run_id"])
    create_job_table("fetch")
    create_job_table("chat", sa.Column("socket", sa.String(), nullable=True))
