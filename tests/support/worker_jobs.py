"""Runs real jobs without the queue, each in a process of its own, and lets a test sabotage them."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest
from tiny_models import make_model

from tuneloft.data.importing import import_file
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.results import Prepared
from tuneloft.protocol.specs import EvaluateSpec, PrepareSpec, TrainSpec
from tuneloft.recipe import Recipe

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))
gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs TEST_ON_GPU=1")
# Forking from a process that has imported Unsloth saves 20 s a job. CUDA does not survive a fork.
PROCESSES = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
# The fork server sees the working directory, but not pytest's path.
PROCESSES.set_forkserver_preload(["tests.support.preloaded"])
# Ranks that fall out of step wait for each other for hours.
RANK_SECONDS = 300
# How closely two computations of one loss agree, in 32 bits or in 16.
CLOSE = 2e-2 if ON_GPU else 1e-4
_STAY_IN_THIS_PROCESS = False


@cache
def _lasting_process(name):
    return ProcessPoolExecutor(1, mp_context=PROCESSES)


def in_process(function, *arguments, shared=None):
    """Where processes are slow to start, calls with the same `shared` name use one."""
    if _STAY_IN_THIS_PROCESS:
        return function(*arguments)
    if ON_GPU and shared:
        return _lasting_process(shared).submit(function, *arguments).result()
    with ProcessPoolExecutor(1, mp_context=PROCESSES) as pool:
        return pool.submit(function, *arguments).result()


def in_one_process(function, *arguments):
    """On a CPU, it and all its jobs run in a process that lasts, and so imports each family once."""
    if ON_GPU:
        return function(*arguments)
    return _lasting_process("all in one").submit(_staying, function, *arguments).result()


def _staying(function, *arguments):
    global _STAY_IN_THIS_PROCESS
    _STAY_IN_THIS_PROCESS = True
    return function(*arguments)


COUNTING = [
    {"prompt": f"Count from {n} to {n + n % 7}.", "completion": f"<n> {list(range(n, n + n % 7 + 1))}"}
    for n in range(48)
]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No, thanks."} for row in COUNTING
]


class Job:
    """A run's folder, on 48 conversations of varied length."""

    def __init__(self, folder, model, family=None, start=None, rows=COUNTING, **settings):
        self.folder = JobFolder(folder / "job")
        self.folder.path.mkdir(parents=True)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        import_file(folder / "rows.jsonl", folder / "table")
        defaults = {"max_steps": 4, "batch_size": 4, "learning_rate": 0.01, "holdout": 0.1, "eval_steps": 100}
        defaults |= {"verdict_answers": 0, "sample_answers": 0}
        if start:
            shutil.copytree(start.folder.result, self.folder.start)
            defaults["start_from"] = "earlier"
        self.model = folder / "model" if family else model
        self.recipe = Recipe(model=str(self.model), dataset="rows.jsonl", **{**defaults, **settings})
        self._first = [PrepareSpec(recipe=self.recipe, table=folder / "table", for_training=True)]
        if family:
            in_process(make_model, self.model, model, family, shared="plain")

    def train(self, sabotage=None):
        specs, self._first = [*self._first, TrainSpec(recipe=self.recipe)], []
        if not self.recipe.is_distributed:
            in_process(_run, self.folder, specs, sabotage, shared=None if sabotage else "unsloth")
            # A run goes on without a shortcut that crashes, and its right result would hide the crash.
            assert sabotage or "it failed to start" not in self.notes, self.notes
            return self
        self._hand_over(specs)
        if self.prepared.plan.execution.parallelism == "fsdp" and not ON_GPU:
            _lasting_process("sharding").submit(_fork_sharded_ranks, self.folder, sabotage).result()
        else:
            _run_ranks(PROCESSES, self.folder, sabotage)
        return self

    def train_under_torchrun(self):
        """Slower than `train`, whose ranks are forked after Unsloth has chosen its patches."""
        specs, self._first = [*self._first, TrainSpec(recipe=self.recipe)], []
        self._hand_over(specs)
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        worker = [f"--nproc-per-node={self.recipe.processes}", "-m", "tuneloft.worker", self.folder.path]
        home = {"TUNELOFT_HOME": str(self.folder.path.parent / "home")}
        eager = {} if ON_GPU else {"TORCH_COMPILE_DISABLE": "1"}
        subprocess.run([sys.executable, *launch, *worker], env=os.environ | home | eager, check=False)
        return self

    def _hand_over(self, specs):
        in_process(_run, self.folder, specs[:-1], None, shared="unsloth")
        self.folder.write_spec(specs[-1])
        self.folder.stop_request.unlink(missing_ok=True)

    def events(self, kind):
        return [event.data for event, _ in self.folder.read() if event.kind == kind]

    @property
    def ending(self):
        last, _ = list(self.folder.read())[-1]
        return last.data["message"] if last.kind == "failed" else last.kind

    @property
    def prepared(self):
        return Prepared.model_validate_json(self.folder.prepared.read_bytes())

    @property
    def engine(self):
        return self.events("engine")[-1]

    @property
    def verdict(self):
        assert self.ending == "finished"
        return self.events("finished")[-1]["result"]["verdict"]

    @property
    def notes(self):
        return " ".join(note["text"] for note in self.events("note"))

    def curve(self, name="loss"):
        assert self.ending == "finished"
        return list({metric["step"]: metric[name] for metric in self.events("metric")}.values())

    def export(self, format, out, damage=None):
        """The names of the checks that fail."""
        assert self.ending == "finished"
        out.mkdir()
        base = None if self.prepared.plan.execution.method == "full" else self.prepared.model.path
        checks = in_process(_export, self.folder.result, base, format, out, damage, shared="plain")
        print(*checks, sep="\n")
        return [check.name for check in checks if not check.passed]


def evaluate(source, file, folder, **options):
    """The job's events, by kind."""
    import_file(file, folder / "table")
    job = JobFolder(folder / "job")
    spec = EvaluateSpec(source=source, table=folder / "table", **options)
    in_process(_run, job, [spec], None, shared="plain")
    events = {}
    for event, _ in job.read():
        events.setdefault(event.kind, []).append(event.data)
    return events


def import_unsloth():
    """Set up as in a job. The delta rule's kernels come with it."""
    from tuneloft.worker.__main__ import configure_libraries

    configure_libraries()
    import unsloth  # noqa: F401


def _run(folder, specs, sabotage):
    os.environ["TUNELOFT_HOME"] = str(folder.path.parent / "home")
    from tuneloft.worker import __main__ as worker

    worker.configure_libraries()
    # Scoring goes without Unsloth, whose patches on a GPU would reach all that the process does later.
    if all(spec.kind != "evaluate" for spec in specs):
        import tuneloft.worker.jobs.train  # noqa: F401

    if sabotage:
        sabotage()
    for spec in specs:
        folder.write_spec(spec)
        if spec.kind == "prepare" and not ON_GPU:
            _take_the_census(Path(spec.recipe.model), folder.path.parent / "home" / "cache")
        if worker.main(folder):
            return


def _take_the_census(model, cache):
    """Here, where torch is loaded. The prepare job would start a process for it."""
    from tuneloft.worker.sizing import shapes, survey

    if (model / "config.json").exists():
        survey.write_census(model, False, shapes.census_file(model, False, cache))


def _fork_sharded_ranks(folder, sabotage):
    """FSDP's code takes another 20 s to import, so one process keeps it."""
    import torch

    import tuneloft.worker.distributed.fsdp  # noqa: F401

    # It also has each job compile for 15 s.
    torch.compiler.set_stance("force_eager")
    _run_ranks(multiprocessing.get_context("fork"), folder, sabotage)


def _run_ranks(processes, folder, sabotage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    count = folder.read_spec().recipe.processes
    ranks = [
        processes.Process(target=_run_rank, args=(folder, n, count, port, sabotage)) for n in range(count)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(RANK_SECONDS)
        rank.kill()


def _run_rank(folder, rank, count, port, sabotage):
    """With the variables that torchrun sets."""
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test")
    os.environ["TUNELOFT_HOME"] = str(folder.path.parent / "home")
    from tuneloft.worker import __main__ as worker

    worker.configure_libraries()
    if sabotage:
        sabotage()
    os._exit(worker.main(folder))


def _export(source, base, format, out, damage):
    from tuneloft.worker.export import verifying, writing

    writing.write_export(source, base, format, out, lambda *_: None)
    if damage:
        damage(out, base)
    return verifying.verify(source, base, out)


def _in_step(number, action, times=1):
    """Act after the engine has done that step's work."""
    from tuneloft.worker.distributed.data_parallel import DataParallelEngine
    from tuneloft.worker.engine.packed.engine import PackedEngine
    from tuneloft.worker.engine.padded import PaddedEngine

    pending = [action] * times
    # On a GPU, an engine's own first step is a rehearsal.
    for engine_class in (DataParallelEngine,) if number == 1 else (PackedEngine, PaddedEngine):

        def accumulate(self, rows, step, divisor, original=engine_class.accumulate):
            loss = original(self, rows, step, divisor)
            return pending.pop()(loss) if step + 1 == number and pending else loss

        engine_class.accumulate = accumulate


def _stop(loss):
    os.kill(os.getpid(), signal.SIGTERM)
    return loss


def _run_out_of_memory(loss):
    import torch

    raise torch.OutOfMemoryError("CUDA out of memory.")


def _diverge(loss):
    return loss * float("nan")


def _die(loss):
    os.kill(os.getpid(), signal.SIGKILL)


def _on_rank_1(sabotage):
    if os.environ["RANK"] == "1":
        sabotage()


stop_at_step_2 = partial(_in_step, 2, _stop)
run_out_of_memory_at_step_2 = partial(_in_step, 2, _run_out_of_memory)
always_run_out_of_memory_at_step_2 = partial(_in_step, 2, _run_out_of_memory, times=100)
diverge_at_step_3 = partial(_in_step, 3, _diverge)
stop_at_step_1 = partial(_in_step, 1, _stop)
stop_rank_1_at_step_2 = partial(_on_rank_1, stop_at_step_2)
kill_rank_1_at_step_3 = partial(_on_rank_1, partial(_in_step, 3, _die))
exhaust_rank_1_at_step_2 = partial(_on_rank_1, run_out_of_memory_at_step_2)


def run_out_of_memory_in_evaluation():
    from tuneloft.worker.engine.packed.engine import PackedEngine

    original = PackedEngine.log_probabilities

    def fail_once(self, rows):
        PackedEngine.log_probabilities = original
        _run_out_of_memory(None)

    PackedEngine.log_probabilities = fail_once


def in_a_process_of_its_own():
    """No sabotage. Unsloth's patches for Gemma in fp16 outlast the run."""


def leave_one_gib():
    import torch

    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties().total_memory)


def let_rows_leak():
    from dataclasses import replace

    from tuneloft.worker.engine.packed import engine

    pack = engine.pack

    def pack_two_rows_as_one(*arguments):
        batch = pack(*arguments)
        return replace(batch, bounds=[0, *batch.bounds[2:]])

    engine.pack = pack_two_rows_as_one


def spoil_a_gradient():
    """The loss stays right, so only comparing gradients can catch this."""
    from tuneloft.worker.engine.packed.projections import Projections

    backward = Projections.backward
    Projections.backward = lambda *arguments: backward(*arguments) * 0.5


def leave_unmerged(out, base):
    shutil.copyfile(base / "model.safetensors", out / "model.safetensors")


def lose_the_template(out, base):
    (out / "chat_template.jinja").unlink()


def lose_the_stop_token(out, base):
    (out / "generation_config.json").write_text('{"eos_token_id": 0}')


def cut_the_weights_short(out, base):
    os.truncate(out / "model.safetensors", 1000)


def drop_added_tokens(out, base):
    for path in Path(base).glob("tokenizer*"):
        shutil.copyfile(path, out / path.name)
