"""Add the metrics of DPO, GRPO and several ranks, and trials of rewards."""

from importlib import import_module

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

create_job_table = import_module(
    "tuneloft.migrations.versions.0002_judge_compare_and_publish"
).create_job_table


def upgrade():
    shares = ("cut_off_share", "no_spread_share", "reward_accuracy")
    for name in ("reward", "kl", "completion_length", "reward_margin", *shares):
        op.add_column("metric", sa.Column(name, sa.Float(), nullable=True))
    for name in ("rewards", "ranks"):
        op.add_column("metric", sa.Column(name, sa.JSON(), nullable=True))
    create_job_table(
        "trial",
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("texts", sa.JSON(), nullable=False),
        sa.Column("report", sa.Text(), nullable=True),
    )
