"""The chat worker's model, on real runs: each must answer as it did when it was trained."""

import json

import pytest
from worker_jobs import Job, in_process

from tuneloft.errors import InputError
from tuneloft.protocol.chat import Question, TextQuestion, UntrainedModel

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
    "qlora": {"method": "qlora", "chat_template": "qwen2.5"},
    "full": {"method": "full", "special_tokens": ["<n>"]},
}
SIZE = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "M"]}, "count": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["size", "count"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SIZE}} for name in ("order", "swap")]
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
    return in_process(_ask_everything, results, tiny_model)


def _ask_everything(results, base):
    import torch

    from tuneloft.protocol.manifest import Manifest
    from tuneloft.worker.generate.chat import ChatSession
    from tuneloft.worker.model import probes
    from tuneloft.worker.model.precision import DTYPES

    answering = ChatSession()

    def question(name, tuned=True, **changes):
        settings = {"messages": ASKED, "max_tokens": 12, "temperature": 0, **changes}
        return Question(source=results.get(name) or UntrainedModel(name=name), tuned=tuned, **settings)

    def ask(name, tuned=True, **changes):
        return _joined(list(answering.answer(question(name, tuned, **changes))))

    def refusal(name, **changes):
        with pytest.raises(InputError) as raised:
            ask(name, **changes)
        return str(raised.value)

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
    seen["too long"] = refusal("plain", messages=[{"role": "user", "content": "word " * 5000}])

    drawn = list(answering.answer(question("plain", temperature=1, seed=1, n=2)))
    seen["choices"] = [_joined([part for part in drawn if part.choice == index])["text"] for index in (0, 1)]
    as_json = {"type": "json_schema", "json_schema": {"schema": SIZE}}
    seen["json"] = ask("plain", response_format=as_json, max_tokens=60)
    seen["ignored tools"] = ask("plain", tools=TOOLS)
    seen["no calls"] = refusal("plain", tools=TOOLS, tool_choice="required")
    seen["no schema"] = refusal("plain", response_format=as_json | {"json_schema": {"schema": {"not": SIZE}}})
    seen["scores"] = _scores_beside_the_models_own(answering, results["plain"])
    seen["repeated"], seen["penalised"] = (
        ask("plain", logit_bias={500: 100, 501: 99}, top_logprobs=0, frequency_penalty=penalty)["tokens"]
        for penalty in (0, 2)
    )

    crowd = [question("plain"), question("plain", False), question("tokens"), question("plain", max_tokens=5)]
    seen["crowd"], seen["order"] = _in_turns(answering, crowd)
    seen["untrained"] = ask(str(base), messages=[{"role": "system", "content": "Be {brief}."}, *ASKED])
    seen["no model"] = refusal(str(base / "nowhere"))
    seen["call"] = ask("qlora", tools=TOOLS, tool_choice=TOOLS[1], max_tokens=80)
    return seen


def _joined(parts):
    texts = {kind: "".join(p.text for p in parts if p.kind == kind) for kind in ("status", "note", "text")}
    calls = [(part.name, part.arguments) for part in parts if part.kind == "call"]
    tokens = [token for part in parts if part.kind == "logprobs" for token in part.tokens]
    return {**texts, "calls": calls, "tokens": tokens, **parts[-1].model_dump()}


def _in_turns(session, questions):
    """As the worker's socket takes them. Also gives the order in which they ended."""
    callers, heard, order = dict(enumerate(map(session.rounds, questions))), [[] for _ in questions], []
    while callers:
        for place, rounds in list(callers.items()):
            if (replies := next(rounds, None)) is None:
                order.append(place)
                del callers[place]
            heard[place] += replies or []
    return list(map(_joined, heard)), order


def _scores_beside_the_models_own(session, source):
    import torch

    ids = [504, 1783, 314, 253, 1246]
    asked = TextQuestion(source=source, tuned=True, prompts=[ids], echo=True, max_tokens=0, top_logprobs=2)
    echoed, model = _joined(list(session.answer(asked))), session._loaded.model
    with torch.no_grad():
        own = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, :-1].float().log_softmax(-1)
    return echoed, own[range(4), ids[1:]].tolist(), own.topk(2).values.flatten().tolist()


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
    assert seen["choices"] == [first, other]


def test_callers_together_get_what_each_gets_alone_and_another_model_has_its_turn(seen):
    tuned, base, other, short = seen["crowd"]

    assert [one["text"] for one in (tuned, base, other)] == [
        one["text"] for one in (seen["turns"][0], seen["bases"][0], seen["turns"][1])
    ]
    assert short["completion_tokens"] == 5 and tuned["text"].startswith(short["text"])
    assert ["Waiting" in one["status"] for one in seen["crowd"]] == [False, False, True, True]
    assert seen["order"][2:] == [2, 3]


def test_a_model_that_has_no_run_answers_as_a_runs_base_does(seen):
    assert seen["untrained"]["text"] == seen["bases"][0]["text"]
    assert "There is no folder" in seen["no model"]


def test_a_random_model_is_held_to_a_schema_and_to_a_required_call(seen):
    [(name, arguments)] = seen["call"]["calls"]

    assert (name, seen["call"]["finish_reason"], seen["json"]["finish_reason"]) == (
        "swap",
        "tool_calls",
        "stop",
    )
    for written in (arguments, json.loads(seen["json"]["text"])):
        assert written["size"] in ("S", "M") and written["count"] in range(1, 10) and len(written) == 2
    assert "cannot be held to the schema" in seen["no schema"]


def test_tools_that_the_template_cannot_hold_are_ignored_unless_a_call_is_required(seen):
    assert seen["ignored tools"]["text"] == seen["turns"][0]["text"]
    assert "no place for tools, so they were ignored" in seen["ignored tools"]["note"]
    assert "A call is required" in seen["no calls"]


def test_an_echoed_prompt_has_the_models_own_scores(seen):
    echoed, own, likeliest = seen["scores"]
    first, *rest = echoed["tokens"]

    assert b"".join(bytes(token.spelling) for token in echoed["tokens"]).decode() == echoed["text"]
    assert (first.logprob, echoed["completion_tokens"]) == (None, 0)
    assert [token.logprob for token in rest] == pytest.approx(own, abs=0.02)
    assert [one.logprob for token in rest for one in token.top] == pytest.approx(likeliest, abs=0.02)


def test_a_bias_picks_a_token_and_a_penalty_keeps_it_from_repeating(seen):
    repeated, penalised = (
        [bytes(token.spelling) for token in seen[name]] for name in ("repeated", "penalised")
    )

    assert len(set(penalised)) == 2 and max(map(penalised.count, penalised)) < max(
        map(repeated.count, repeated)
    )
