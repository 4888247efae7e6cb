"""A store, a queue and a studio whose workers are stand-ins."""

import shutil
import time

import fork_server
import pytest
import stand_ins
import yaml
from studio_process import StudioProcess, end_workers

from tuneloft.cli import program
from tuneloft.home import Home
from tuneloft.queue import launcher
from tuneloft.queue.dispatcher import Dispatcher
from tuneloft.recipe import parse_recipe
from tuneloft.service import records, runs
from tuneloft.store.database import Store
from tuneloft.store.tables import Dataset, Status


@pytest.fixture(scope="session", autouse=True)
def forked_stand_ins():
    with fork_server.serving() as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv(fork_server.VARIABLE, address)
        yield


@pytest.fixture(scope="session")
def make_home(tmp_path_factory):
    """Gives a folder a copy of an empty database, which is quicker than migrating one."""
    first = tmp_path_factory.mktemp("migrated")
    store = Store(Home(first, first / "jobs"))
    # Closing moves the log of changes into the file.
    store.engine.dispose()

    def make(folder):
        (folder / "jobs").mkdir(parents=True)
        shutil.copy(store.home.database, folder)
        return folder

    return make


@pytest.fixture
def store(tmp_path, make_home):
    make_home(tmp_path / "home")
    yield Store(Home(tmp_path / "home", tmp_path / "home" / "jobs"))
    end_workers(tmp_path / "home")


@pytest.fixture
def rows_file(tmp_path):
    (tmp_path / "doubles.csv").write_text(stand_ins.ROWS)
    return tmp_path / "doubles.csv"


class Queue:
    """A dispatcher that a test turns by hand, with a dataset that needs no import."""

    def __init__(self, store):
        self.store = store
        self.dispatcher = Dispatcher(store)
        with store.write() as session:
            session.add(Dataset(id="0123456789ab", name="doubles.csv", source="", status=Status.finished))
        self.dataset = records.get(store, Dataset, "0123456789ab")

    def start(self, script=None, key=None, **settings):
        recipe = parse_recipe(stand_ins.scripted(self.dataset.id, script, **settings))
        return runs.start_run(self.store, recipe, key)

    def now(self, job):
        with self.store.read() as session:
            return session.get(type(job), job.id)

    def until(self, job, condition=lambda job: not job.active):
        deadline = time.monotonic() + 60
        while not condition(job := self.now(job)):
            assert time.monotonic() < deadline, job
            self.dispatcher.tick()
            time.sleep(0.01)
        return job

    def until_step(self, run, step):
        return self.until(run, lambda run: run.step == step and run.status == "running")

    def finished(self, script=None, **settings):
        run = self.until(self.start(script, **settings))
        assert run.status == "finished", run.error
        return run

    def release(self, job):
        (self.store.folder(job).path / "go").touch()

    def history(self, run, points=None):
        return runs.run_history(self.store, run.id, points)

    def steps(self, run):
        return [row["step"] for row in self.history(run).metrics]


@pytest.fixture
def queue(store, monkeypatch):
    monkeypatch.setattr(launcher, "WORKER", stand_ins.WORKER)
    return Queue(store)


@pytest.fixture
def tuneloft(queue, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status and both outputs."""
    monkeypatch.setenv("TUNELOFT_HOME", str(queue.store.home.root))
    monkeypatch.delenv("TUNELOFT_JOBS", raising=False)
    queue.dispatcher = None

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["tuneloft", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            program.main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def recipe(queue, tmp_path):
    def write(script=None, dataset=queue.dataset.id, **settings):
        values = stand_ins.scripted(dataset, script, **{"name": "first", **settings})
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
        return tmp_path / "recipe.yaml"

    return write


@pytest.fixture(scope="session")
def stand_in_studio(tmp_path_factory, make_home):
    """A real server with stand-in workers. Tests that share it leave no job at work."""
    with StudioProcess(make_home(tmp_path_factory.mktemp("studio")), command=stand_ins.COMMAND) as studio:
        files = {"file": ("doubles.csv", stand_ins.ROWS)}
        studio.dataset = studio.client.post("/api/datasets", files=files).raise_for_status().json()["id"]
        yield studio
