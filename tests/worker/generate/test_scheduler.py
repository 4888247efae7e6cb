"""Requests that join, leave and wait get the answers that they would get alone."""

import pytest
from families import SMALL_VOCABULARY, tiny_network
from worker_jobs import ON_GPU, in_process

PROMPTS = [[5, 900, 31], list(range(100, 137)), [44], list(range(100, 137)), list(range(200, 232)), [7, 8]]

# On a GPU, the delta rule needs bf16, which would round these answers apart.
RECURRENT = "qwen3" if ON_GPU else "qwen3_5_text"


def check(function, *arguments):
    """Only that process imports torch."""
    in_process(function, *arguments, shared="plain")


@pytest.mark.parametrize("family", ["llama", RECURRENT, "gemma2"])
def test_a_seeded_request_gets_the_same_answer_alone_and_in_a_changing_crowd(family):
    check(_alone_and_in_a_crowd, family)


def _alone_and_in_a_crowd(family):
    from tuneloft.worker.generate.requests import GenerationRequest, Sampling

    generator = _generator(_model(family))
    requests = [
        GenerationRequest(
            prompt, 4 + 5 * n, Sampling(0.7 * (n % 3), top_k=50 * (n % 2), seed=n), adapter=n != 4
        )
        for n, prompt in enumerate(PROMPTS)
    ]
    scheduler = generator.scheduler(3)
    alone = [_tokens(_answers(scheduler, [request])[0]) for request in requests]
    assert [len(tokens) for tokens in alone] == [request.max_tokens for request in requests]
    requests[1:2] = [GenerationRequest(PROMPTS[1], 9, requests[1].sampling, frozenset([alone[1][5]]))]
    alone[1] = alone[1][: alone[1].index(alone[1][5]) + 1]

    for runs_ahead in (False, True):
        for batch in scheduler._batches.values():
            batch.decoder.runs_ahead = runs_ahead and family != "gemma2"
        doomed, found = GenerationRequest([9], 99), {request: [] for request in requests}
        for request in (requests[1], requests[3], doomed):
            scheduler.submit(request)
        late, steps = [requests[n] for n in (0, 2, 4, 5)], 0
        while scheduler.busy:
            if (steps := steps + 1) == 4:
                scheduler.cancel(doomed)
            if late:
                scheduler.submit(late.pop())
            for event in scheduler.step():
                assert event.request is not doomed or steps < 4
                found.get(event.request, []).append(event)
        assert [_tokens(events) for events in found.values()] == alone
        assert [events[-1].finish for events in found.values()] == ["length", "stop", *4 * ["length"]]


@pytest.mark.skipif(ON_GPU, reason="the other tests take these ways there")
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_a_gpu_s_joined_weights_padded_batches_and_early_reading_change_no_answer(family):
    check(_as_on_a_gpu, family)


def _as_on_a_gpu(family):
    from unittest.mock import patch

    import torch

    from tuneloft.worker.generate import graph_decoding
    from tuneloft.worker.generate.requests import GenerationRequest, Sampling

    class FirstWork:
        """As a graph does, it keeps to the buffers and the branches of its first call."""

        def __init__(self, pool):
            self.work = None

        def __call__(self, work):
            self.work = self.work or work
            return self.work()

    model = _model(family)
    requests = [
        GenerationRequest(prompt, 70 - 12 * n, Sampling(0.5, top_k=9 * (n == 5), seed=n), adapter=n != 3)
        for n, prompt in enumerate(PROMPTS)
    ]
    scheduler = _generator(model).scheduler(3)
    scheduler.answers(requests[-1:])
    decoder = _decoder(scheduler)
    decoder._linears.join()
    decoder._on_gpu = decoder.runs_ahead = True
    # As a step of training would.
    for weight in model.parameters():
        weight.data *= 1.5 if weight.requires_grad else 1
    scheduler.refresh()
    with (
        patch.object(graph_decoding, "Replay", FirstWork),
        patch.object(torch.cuda, "synchronize"),
        patch.object(torch.cuda, "graph_pool_handle"),
    ):
        decoder._drop_graphs()
        found = scheduler.answers(requests)

    for answer, expected in zip(found, _generator(model).scheduler(1).answers(requests), strict=True):
        assert answer.ids == expected.ids
        assert answer.sampled_logprobs == pytest.approx(expected.sampled_logprobs, abs=1e-3)
    assert len(scheduler._batches) == 1, "rows with the adapter and without share their passes"


def test_a_finished_row_s_place_is_taken_and_its_pages_are_used_again():
    check(_places_and_pages)


def _places_and_pages():
    from tuneloft.worker.generate.requests import GenerationRequest

    scheduler = _generator(_model("llama")).scheduler(2)
    short = [GenerationRequest([n + 10] * 20, 4) for n in range(10)]
    steps = list(scheduler.finish([GenerationRequest([5], 40), *short]))
    cache = _decoder(scheduler).cache

    # In batches of two, it would take 40 + 5 x 4 steps. Reading a prompt is a step too.
    assert len(steps) <= 50
    assert cache.pages <= (24 if ON_GPU else 16)
    assert sorted(cache.free_pages) == list(range(1, cache.pages))

    scheduler = _generator(_model("llama")).scheduler(8)
    for _ in range(8):
        scheduler.submit(GenerationRequest(list(range(170)), 3000))
    scheduler.step()
    cache = _decoder(scheduler).cache
    # Ten full pages are shared, and nothing is set aside for 3,000 tokens.
    assert cache.pages - 1 - len(cache.free_pages) == 10 + 8
    assert cache.pages < 200


def test_when_memory_is_short_rows_give_way_and_later_go_on_unchanged():
    check(_short_of_memory)


def _short_of_memory():
    from unittest.mock import patch

    from tuneloft.worker.generate import graph_decoding
    from tuneloft.worker.generate.requests import GenerationRequest, Sampling

    generator = _generator(_model(RECURRENT))
    requests = [GenerationRequest([n + 3] * 12, 40, Sampling(1.0, seed=n)) for n in range(3)]
    expected = list(map(_tokens, _answers(generator.scheduler(), requests)))

    scheduler = generator.scheduler()
    # These leave a cache of six pages, and each of the others needs four.
    _answers(scheduler, [GenerationRequest([n], 1) for n in range(3)])
    decoder = _decoder(scheduler)
    decoder.cache.grow(7 - decoder.cache.pages, 0)
    with (
        patch.object(graph_decoding, "spare_bytes", return_value=0),
        patch.object(decoder, "read", wraps=decoder.read) as read,
    ):
        for decoder.runs_ahead in (False, True):
            assert list(map(_tokens, _answers(scheduler, requests))) == expected
    assert decoder.cache.pages == 7
    assert sum(len(call.args[0]) for call in read.call_args_list) > 6


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_scores_penalties_and_constraints_are_those_of_the_model_s_own_logits(family):
    check(_scores_and_penalties, family)


class EvenThenOdd:
    def __init__(self):
        self.seen = []

    def compute_logit_bias(self):
        return bytes([0, 200] if len(self.seen) % 2 else [200, 0]) * 50

    def consume_token(self, token):
        self.seen.append(token)


def _scores_and_penalties(family):
    import torch

    from tuneloft.worker.generate.requests import GenerationRequest, Sampling

    model, prompt = _model(family), PROMPTS[1]
    penalised = Sampling(presence_penalty=1.0, frequency_penalty=2.0, logit_bias={7: 30.0, 8: 28.0})
    requests = [
        GenerationRequest(prompt, 5, Sampling(0.5, seed=1), top_logprobs=3, score_prompt=True),
        GenerationRequest(prompt, 0, score_prompt=True, adapter=False),
        GenerationRequest(prompt, 12, penalised),
        GenerationRequest(prompt, 6, Sampling(1.0), constraint=EvenThenOdd()),
    ]
    scored, (echo,), repeated, held = _answers(_generator(model).scheduler(), requests)

    def logits(events):
        with torch.no_grad():
            return model(torch.tensor([prompt + _tokens(events)], device=model.device)).logits[0, :-1].cpu()

    def own(logits, ids):
        return pytest.approx(logits.log_softmax(1)[range(len(ids)), ids].tolist(), abs=2e-3)

    every, answer = logits(scored), _tokens(scored)
    scores = [*scored[0].prompt_scores, *(event.score for event in scored)]
    assert [score.logprob for score in scores] == own(every, prompt[1:] + answer)
    assert [[token for token, _ in score.top] for score in scores] == every.topk(3).indices.tolist()
    assert [event.sampled_logprob for event in scored] == own(every[-5:] / 0.5, answer)
    with model.disable_adapter():
        assert [score.logprob for score in echo.prompt_scores] == own(logits([]), prompt[1:])
    assert (echo.token, echo.finish) == (None, "length")

    answer = _tokens(repeated)
    for done, row in enumerate(logits(repeated)[-12:]):
        row[[7, 8]] += torch.tensor([30.0, 28.0])
        for token in set(answer[:done]):
            row[token] -= 1 + 2 * answer[:done].count(token)
        assert answer[done] == row.argmax()
    assert {7, 8} <= set(answer)
    assert [token % 2 for token in _tokens(held)] == [0, 1] * 3
    assert max(_tokens(held)) < 100


def test_trained_token_rows_are_left_out_of_the_base_s_answers():
    check(_with_token_rows)


def _with_token_rows():
    from tuneloft.worker.generate.requests import GenerationRequest

    model = _model("qwen2", trainable_token_indices=[5, 900])
    for name, weight in model.named_parameters():
        weight.data *= -9 if "trainable_tokens" in name else 1
    base, tuned = (GenerationRequest(PROMPTS[0], 6, adapter=adapter) for adapter in (False, True))

    found = [answer.ids for answer in _generator(model).scheduler().answers([base, tuned])]

    with model.disable_adapter():
        assert found[0] == _generator(model).write([base.prompt], 6, base.sampling)[0] != found[1]
    assert found[1] == _generator(model).write([base.prompt], 6, base.sampling)[0]


def test_tokens_are_drawn_as_often_as_their_probabilities_say():
    check(_frequencies)


def _frequencies():
    import torch

    from tuneloft.worker.engine.packed.kernels import Kernels
    from tuneloft.worker.generate.drawing import draw_once
    from tuneloft.worker.generate.requests import GenerationRequest, Sampling
    from tuneloft.worker.generate.rows import ActiveRow

    # In three blocks, the last of which is not full.
    ids, shares, count = [3, 4, 600, 1029], torch.tensor([0.4, 0.1, 0.3, 0.2]), 4000
    logits = torch.full((count, 1030), -30.0)
    logits[:, ids] = shares.log()
    for settings, expected in [
        ({"temperature": 1.0}, shares),
        ({"temperature": 0.5}, shares**2),
        ({"temperature": 1.0, "top_k": 3}, [4, 0, 3, 2]),
        ({"temperature": 1.0, "top_p": 0.65}, [4, 0, 3, 0]),
        ({"temperature": 1.0, "top_p": 0.75, "top_k": 3}, [4, 0, 3, 0]),
        ({"temperature": 0.0}, [1, 0, 0, 0]),
    ]:
        # Neither neighbouring seeds nor one seed's steps may go together.
        rows = [
            ActiveRow(GenerationRequest([1], 1, Sampling(**settings, seed=n // 50)), launched=n % 50)
            for n in range(count)
        ]
        tokens = draw_once(logits, rows, Kernels(False))[:, 0].long()
        found, expected = tokens.bincount(minlength=1030)[ids] / count, torch.as_tensor(expected)
        assert found.tolist() == pytest.approx((expected / expected.sum()).tolist(), abs=0.025), settings
        assert (found == 0).tolist() == (expected == 0).tolist()


def test_a_wrong_request_is_refused_and_harms_no_other():
    check(_refusals)


def _refusals():
    from tuneloft.errors import InputError
    from tuneloft.worker.generate.requests import GenerationRequest, Sampling

    scheduler = _generator(_model("llama")).scheduler()
    scheduler.submit(GenerationRequest([1], 2))
    for request, reason in [
        (GenerationRequest([], 1), "prompt is empty"),
        (GenerationRequest([SMALL_VOCABULARY], 1), f"no token {SMALL_VOCABULARY}"),
        (GenerationRequest([1], 1, Sampling(logit_bias={-1: 1.0})), "no token -1"),
        (GenerationRequest([1], 4096), "context of 4,096"),
        (GenerationRequest([1], 1, top_logprobs=21), "0 to 20"),
    ]:
        with pytest.raises(InputError, match=reason):
            scheduler.submit(request)
    assert [event.finish for events in scheduler.finish([]) for event in events] == [None, "length"]


def _model(family, **more):
    import torch
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(target_modules=r".*\.(o|k|down)_proj", init_lora_weights=False, **more)
    return get_peft_model(tiny_network(family, torch.float32), adapter).to("cuda" if ON_GPU else "cpu").eval()


def _generator(model):
    import torch

    from tuneloft.worker.generate.generator import Generator

    def tell(note):
        assert model.config.model_type == "gemma2", note

    return Generator(model, torch.float32, (), tell)


def _decoder(scheduler):
    return next(iter(scheduler._batches.values())).decoder


def _answers(scheduler, requests):
    events = [event for step in scheduler.finish(requests) for event in step]
    return [[event for event in events if event.request is request] for request in requests]


def _tokens(events):
    return [event.token for event in events]
