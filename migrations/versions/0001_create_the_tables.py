"""Create the tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def job_columns():
    return [
        sa.Column("id", sa.String(), nullable=False),
        sa.Column(
            "status",
            sa.Enum("queued", "running", "finished", "stopped", "failed", name="status", native_enum=False),
            nullable=False,
        ),
        sa.Column("stage", sa.String(), nullable=False),
        sa.Column("stopping", sa.Boolean(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=True),
        sa.Column("cards", sa.JSON(), nullable=True),
        sa.Column("progress", sa.JSON(), nullable=True),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("bad_input", sa.Boolean(), nullable=False),
        sa.Column("queued_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("launched_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("process_started", sa.Float(), nullable=True),
        sa.Column("ending", sa.JSON(), nullable=True),
        sa.Column("kill_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("restarts", sa.Integer(), nullable=False),
        sa.Column("events_offset", sa.Integer(), nullable=False),
        sa.Column("log_offset", sa.Integer(), nullable=False),
        sa.Column("last_event_id", sa.Integer(), nullable=False),
    ]


def create_job_table(name, *more):
    op.create_table(name, *job_columns(), *more, sa.PrimaryKeyConstraint("id"))
    op.create_index(f"ix_{name}_status", name, ["status"])


def of_a_run():
    return sa.Column("run_id", sa.String(), sa.ForeignKey("run.id", ondelete="CASCADE"), nullable=False)


def upgrade():
    create_runs()
    create_other_jobs()
    create_history()


def create_runs():
    create_job_table(
        "run",
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("eval_dataset_id", sa.String(), nullable=True),
        sa.Column("prepared", sa.Text(), nullable=True),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("dataset_name", sa.String(), nullable=False),
        sa.Column("method", sa.String(), nullable=True),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("total_steps", sa.Integer(), nullable=True),
        sa.Column("loss", sa.Float(), nullable=True),
        sa.Column("held_out_loss", sa.Float(), nullable=True),
        sa.Column("seconds_left", sa.Float(), nullable=True),
        sa.Column("sweep_id", sa.String(), nullable=True),
        sa.Column("verdict_outcome", sa.String(), nullable=True),
        sa.Column("verdict_sentence", sa.String(), nullable=True),
        sa.Column("cluster_job", sa.Text(), nullable=True),
        sa.Column("start_key", sa.String(), nullable=True),
        sa.Column("engine", sa.JSON(), nullable=True),
        sa.Column("result", sa.JSON(), nullable=True),
        sa.Column("adapter_stored", sa.Boolean(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=True),
        sa.UniqueConstraint("start_key"),
    )
    op.create_index("ix_run_name", "run", ["name"])
    op.create_index("ix_run_sweep_id", "run", ["sweep_id"])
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
    op.create_table(
        "adapterchunk",
        of_a_run(),
        sa.Column("path", sa.String(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "path", "position"),
    )


def create_other_jobs():
    create_job_table(
        "dataset",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("source", sa.String(), nullable=False),
        sa.Column("from_hub", sa.Boolean(), nullable=False),
        sa.Column("hub_config", sa.String(), nullable=True),
        sa.Column("hub_split", sa.String(), nullable=True),
        sa.Column("table", sa.Text(), nullable=True),
    )
    create_job_table(
        "preview",
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("eval_dataset_id", sa.String(), nullable=True),
        sa.Column("prepared", sa.Text(), nullable=True),
        sa.Column("card", sa.String(), nullable=True),
    )
    create_job_table(
        "scoring",
        of_a_run(),
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("dataset_name", sa.String(), nullable=False),
        sa.Column("checkpoint", sa.Integer(), nullable=True),
        sa.Column("answers", sa.Integer(), nullable=True),
        sa.Column("verdict", sa.Text(), nullable=True),
    )
    create_job_table(
        "trial",
        sa.Column("dataset_id", sa.String(), nullable=False),
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("texts", sa.JSON(), nullable=False),
        sa.Column("report", sa.Text(), nullable=True),
    )
    create_job_table(
        "export",
        of_a_run(),
        sa.Column("format", sa.String(), nullable=False),
        sa.Column("quantisation", sa.String(), nullable=True),
        sa.Column("checkpoint", sa.Integer(), nullable=True),
        sa.Column("report", sa.Text(), nullable=True),
    )
    create_job_table(
        "push",
        of_a_run(),
        sa.Column("export_id", sa.String(), nullable=False),
        sa.Column("repo", sa.String(), nullable=False),
        sa.Column("private", sa.Boolean(), nullable=False),
        sa.Column("url", sa.String(), nullable=True),
    )
    for name in ("scoring", "export", "push"):
        op.create_index(f"ix_{name}_run_id", name, ["run_id"])
    create_job_table("fetch")
    create_job_table("chat", sa.Column("socket", sa.String(), nullable=True))


def create_history():
    op.create_table(
        "event",
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "id"),
    )
    op.create_table(
        "metric",
        # The key comes first: otherwise the integrity check of SQLite 3.40 reports NULLs that are not there.
        of_a_run(),
        sa.Column("event_id", sa.Integer(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("loss", sa.Float(), nullable=True),
        sa.Column("learning_rate", sa.Float(), nullable=True),
        sa.Column("grad_norm", sa.Float(), nullable=True),
        sa.Column("tokens", sa.Integer(), nullable=True),
        sa.Column("tokens_per_second", sa.Float(), nullable=True),
        sa.Column("memory_bytes", sa.Integer(), nullable=True),
        sa.Column("seconds", sa.Float(), nullable=True),
        sa.Column("seconds_left", sa.Float(), nullable=True),
        sa.Column("total_steps", sa.Integer(), nullable=True),
        sa.Column("reward_margin", sa.Float(), nullable=True),
        sa.Column("reward_accuracy", sa.Float(), nullable=True),
        sa.Column("reward", sa.Float(), nullable=True),
        sa.Column("rewards", sa.JSON(), nullable=True),
        sa.Column("kl", sa.Float(), nullable=True),
        sa.Column("completion_length", sa.Float(), nullable=True),
        sa.Column("cut_off_share", sa.Float(), nullable=True),
        sa.Column("no_spread_share", sa.Float(), nullable=True),
        sa.Column("ranks", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("run_id", "event_id"),
        sqlite_with_rowid=False,
    )
