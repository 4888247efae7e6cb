"""The chat worker's model, on real runs: each must answer as it did when it was trained."""

import pytest
from worker_jobs import Job, in_process

from tuneloft.errors import InputError
from tuneloft.protocol.chat import Question

ASKED = [{"role": "user", "content": "Count from 3 to 6."}]
RUNS = {
    "plain": {"system": "Be {{brief}}."},
    "tokens": {
        "special_tokens": ["<n>"],
        "lora_rank": 4,
        "system": "Answer {prompt}",
        "max_steps": 8,
        "learning_rate": 0.1,
    },
    "qlora": {"method": "qlora"},
    "full": {"method": "full", "special_tokens": ["<n>"]},
}
TURNS = ["plain", "tokens", "plain", "tokens", "qlora", "full", "plain"]


@pytest.fixture(scope="module")
def seen(tiny_model, tmp_path_factory):
    results = {}
    for name, settings in RUNS.items():
        job = Job(
            tmp_path_factory.mktemp(name), tiny_model, **{"max_steps": 2, "holdout": 0, **settings}
        ).train()
        assert job.ending == "finished"
        results[name] = job.folder.result
    return in_process(_ask_everything, results)


def _ask_everything(results):
    import torch

    from tuneloft.protocol.manifest import Manifest
    from tuneloft.worker.generate.chat import ChatSession
    from tuneloft.worker.model import probes
    from tuneloft.worker.model.precision import DTYPES

    answering = ChatSession()

    def ask(name, tuned=True, **changes):
        settings = {"messages": ASKED, "max_tokens": 12, "temperature": 0, **changes}
        *pieces, done = answering.answer(Question(source=results[name], tuned=tuned, **settings))
        texts = {
            kind: "".join(p.text for p in pieces if p.kind == kind) for kind in ("status", "note", "text")
        }
        return {**texts, **done.model_dump()}

    def gaps(name, tuned):
        """From the outputs that training recorded, of the trained model and of the base."""
        manifest, loaded = Manifest.load(results[name]), answering._loaded
        probe = manifest.probes[0]
        with loaded.tuned(tuned):
            now = torch.tensor(probes.measure(loaded.model, DTYPES[manifest.precision], probe))
        return [(now - torch.tensor(then)).abs().mean().item() for then in (probe.trained, probe.base)]

    seen = {"turns": [{**ask(name), "gaps": gaps(name, True)} for name in TURNS]}
    seen["bases"] = [{**ask(name, False), "gaps": gaps(name, False)} for name in ("plain", "qlora")]
    for label, system in {"same system": "Be {brief}.", "no system": ""}.items():
        seen[label] = ask("plain", messages=[{"role": "system", "content": system}, *ASKED])
    seen["stopped"] = ask("plain", stop=[seen["turns"][0]["text"][9:14]])
    seen["seeds"] = [ask("plain", temperature=1, seed=seed)["text"] for seed in (1, 1, 2)]
    with pytest.raises(InputError) as refusal:
        ask("plain", messages=[{"role": "user", "content": "word " * 5000}])
    return {**seen, "too long": str(refusal.value)}


@pytest.mark.slow
def test_each_run_answers_as_trained_whatever_was_loaded_before(seen):
    for name, turn in zip(TURNS, seen["turns"], strict=True):
        from_trained, from_base = turn["gaps"]
        # Whole weights are saved in 16 bits.
        assert from_trained < (0.05 if name == "full" else 0.01) < from_base / 3, name
    for turn in seen["bases"]:
        assert turn["gaps"][1] < 0.01 < turn["gaps"][0]


def test_only_other_weights_are_loaded_afresh(seen):
    assert ["Loading" in turn["status"] for turn in seen["turns"]] == [
        True,
        False,
        False,
        False,
        True,
        True,
        True,
    ]


def test_an_added_token_shows_in_the_answer(seen):
    assert seen["turns"][1]["text"].startswith("<n>")


def test_the_system_prompt_is_used_or_its_absence_is_told(seen):
    by_default, from_columns = seen["turns"][:2]

    assert by_default["text"] == seen["same system"]["text"] != seen["no system"]["text"]
    assert by_default["note"] == ""
    assert "filled from columns: Answer {prompt}" in from_columns["note"]


def test_an_answer_ends_at_its_limit_or_before_a_stop(seen):
    whole, stopped = seen["turns"][0], seen["stopped"]

    assert (whole["finish_reason"], whole["completion_tokens"]) == ("length", 12)
    assert (stopped["finish_reason"], stopped["text"]) == (
        "stop",
        whole["text"].partition(whole["text"][9:14])[0],
    )
    assert "context holds 4,096" in seen["too long"]


def test_a_seed_repeats_a_sample(seen):
    first, again, other = seen["seeds"]

    assert first == again != other
