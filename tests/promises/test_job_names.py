"""What 0.1.0 offered for events, metrics and kinds of job still works."""

from sqlmodel import select

from tuneloft.job_folder import Event, JobFolder
from tuneloft.jobs import records, stages, views
from tuneloft.store.tables import Export, Metric
from tuneloft.worker.__main__ import MODULES, WITHOUT_TORCH, QuietFolder


def test_events_are_written_and_read_as_they_were_given(tmp_path):
    folder = JobFolder(tmp_path)
    folder.emit("metric", step=1, reward=2)
    QuietFolder(tmp_path).emit("checkpoint", step=1)

    assert folder.events.read_text() == '\n{"kind": "metric", "step": 1, "reward": 2}\n'
    assert list(folder.read_events()) == [Event("metric", {"step": 1, "reward": 2}, 44)]


def test_a_former_metric_column_is_written_read_and_queried(queue):
    run = queue.start()
    with queue.store.write() as session:
        for step in (1, 2):
            session.add(Metric(run_id=run.id, event_id=step, step=step, reward=step / 2, rewards={"one": 1}))

    with queue.store.read() as session:
        best = session.exec(select(Metric).where(Metric.reward > 0.5)).one()
        assert session.exec(select(Metric.reward).order_by(Metric.step)).all() == [0.5, 1]
    assert (best.step, best.rewards, best.kl, best.model_dump()["reward"]) == (2, {"one": 1}, None, 1)
    assert [views.MetricView(**row).reward for row in queue.history(run).metrics] == [0.5, 1]


def test_the_functions_of_the_stages_work_for_a_job(queue):
    run = queue.finished()
    export = Export(run_id=run.id, format="adapter")
    with queue.store.write() as session:
        session.add(export)
    queue.store.folder(export).result.mkdir(parents=True)

    assert stages.spec_for(queue.store, export).format == "adapter"
    failed = {"format": "adapter", "verified": False, "checks": [], "size_bytes": 0}
    stages.accept_result(queue.store, export, failed)
    with queue.store.write() as session:
        stages.tidy(queue.store, session, queue.now(export))
    assert queue.now(export).status == "failed" and not queue.store.folder(export).result.exists()
    assert records.NOT_FOUND[Export].startswith("There is no export")
    assert views.DatasetView.of(dataset=queue.dataset).name == "doubles.csv"
    assert "train" in MODULES and WITHOUT_TORCH == ("import", "prepare", "push", "try", "fetch")
