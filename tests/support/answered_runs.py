"""Runs that are on record as finished, with answers that a test chooses and the real measures mark."""

import json

from stand_ins import scripted

from tuneloft.grading.graders import GradedPrompt
from tuneloft.grading.pairing import pair_answers, write_rows
from tuneloft.protocol.verdict import Answer
from tuneloft.recipe import parse_recipe
from tuneloft.store.tables import Evaluation, Run, Status

INTENTS = ("card", "refund", "transfer")


def said(text, **more):
    return text if isinstance(text, Answer) else Answer(text=text, stopped=True, score=0, loss=None, **more)


def asked(row, prompt, reference, system=None):
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    return GradedPrompt(row, turns, reference)


def tickets(wrong=(), count=30, first_row=1, **more):
    """Each question with its answer. A wrong one gives the next label."""
    return [
        (asked(first_row + n, f"Ticket {n}", INTENTS[n % 3], **more), INTENTS[(n + (n in wrong)) % 3])
        for n in range(count)
    ]


def orders(count=20):
    """Rows 1 to 4 have the wrong item, 5 the wrong count, and 6 is broken. The rest reorder the keys."""
    rows = []
    for n in range(1, count + 1):
        given = json.dumps({"count": n + (n == 5), "item": "ink" if n <= 4 else "pen"})
        question = asked(n, f"Send {n} pens", json.dumps({"item": "pen", "count": n}))
        rows.append((question, given[:-1] if n == 6 else given))
    return rows


def answered_run(store, name, rows, dataset_id="0123456789ab", sweep_id=None, **settings):
    recipe = parse_recipe(scripted(dataset_id, {"asks": True}, **settings))
    known = {
        "model": recipe.model,
        "dataset_name": "rows.csv",
        "dataset_id": dataset_id,
        "sweep_id": sweep_id,
    }
    return _finish(store, Run(name=name, recipe=recipe, stage="train", **known), rows, recipe.graders)


def answered_scoring(store, run, rows, dataset_id="ffffffffffff"):
    job = Evaluation(run_id=run.id, dataset_id=dataset_id, dataset_name="test.csv", stage="evaluate")
    return _finish(store, job, rows, run.recipe.graders)


def _finish(store, job, rows, graders):
    questions, answers = [question for question, _ in rows], [said(text) for _, text in rows]
    base = [said("No idea", graders=dict.fromkeys(one.graders, 0.0)) for one in answers]
    pairing = pair_answers(questions, base, answers, graders=graders)
    write_rows(store.folder(job).path, pairing.rows)
    job.verdict, job.status = pairing.verdict("Both models answered every row."), Status.finished
    with store.write() as session:
        session.add(job)
    return job
