"""A run on a base that earlier runs have used goes exactly as it does in a new process."""

import gc
import os
import signal
import weakref

import pytest
from worker_jobs import CLOSE, COUNTING, ON_GPU, PAIRS, Job, in_process

from tuneloft.protocol.specs import TrainSpec

EARLIER = [
    {"lora_rank": 4, "lora_dropout": 0.2, "seed": 5, "verdict_answers": 1, "target_modules": ["q_proj"]},
    {"engine": "stock", "checkpointed_layers": 1},
    {"rows": PAIRS[:8]},
]
SHORT = {"max_steps": 2, "holdout": 0}


def in_turn(jobs, spoils=False):
    """For each job: whether it had the first one's base, its model was freed, and the worker stayed."""
    from tuneloft.worker import __main__ as worker
    from tuneloft.worker.jobs import train
    from tuneloft.worker.waiting.libraries import UnslothLibraries

    libraries, load, models, outcomes = UnslothLibraries(), train.load_model, [], []

    def load_and_watch(recipe, prepared, token_ids, base):
        models.append((base, weakref.ref(model := load(recipe, prepared, token_ids, base))))
        return model

    train.load_model = load_and_watch
    libraries.load_base(jobs[0].folder)
    for job in jobs:
        os.environ["TUNELOFT_HOME"] = str(job.folder.path.parent / "home")
        job.folder.write_spec(TrainSpec(recipe=job.recipe))
        worker.main(job.folder)
        for request in worker.STOP_SIGNALS:
            signal.signal(request, signal.SIG_DFL)
        if spoils:
            models[-1][0].get_input_embeddings().weight.data[7, 7] += 1
        stays = libraries.tidy_after(job.folder)
        gc.collect()
        outcomes.append((models[-1][0] is models[0][0], models[-1][1]() is None, stays))
    return outcomes


def prepared(folder, model, rows=COUNTING[:8], **settings):
    job = Job(folder, model, rows=rows, **settings)
    job._hand_over([*job._first, job._first[0]])
    return job


@pytest.mark.slow
@pytest.mark.parametrize(("method", "earlier"), [("lora", EARLIER), ("qlora", [{}])], ids=["lora", "qlora"])
def test_a_kept_base_gives_the_losses_of_a_new_process(tmp_path, tiny_model, method, earlier):
    last = {"method": method, "max_steps": 3, "lora_dropout": 0.1, "holdout": 0}
    changes = [*(SHORT | {"method": method} | one for one in earlier), last]
    changes[0]["holdout"] = 0.2 * (method == "lora")
    jobs = [prepared(tmp_path / str(place), tiny_model, **one) for place, one in enumerate(changes)]
    fresh = Job(tmp_path / "fresh", tiny_model, rows=COUNTING[:8], **last).train()

    assert in_process(in_turn, jobs) == [(True, True, True)] * len(jobs)

    assert [job.ending for job in jobs] == ["finished"] * len(jobs)
    if ON_GPU:  # Flash attention adds its gradients up in no fixed order.
        assert jobs[-1].curve() == pytest.approx(fresh.curve(), rel=CLOSE)
        assert jobs[-1].curve()[0] == fresh.curve()[0]
    else:
        assert jobs[-1].curve() == fresh.curve()
        weights = [
            (job.folder.result / "adapter_model.safetensors").read_bytes() for job in (jobs[-1], fresh)
        ]
        assert weights[0] == weights[1]


@pytest.mark.slow
def test_a_base_whose_weights_have_changed_is_not_kept(tmp_path, tiny_model):
    job = prepared(tmp_path, tiny_model, **SHORT)

    [(_, _, stays)] = in_process(in_turn, [job], True)

    assert job.ending == "finished" and not stays
