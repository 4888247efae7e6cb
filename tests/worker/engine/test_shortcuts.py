"""Shared prefixes and tiles leave the gradient as it was, FP8 nearly so, and the check catches faults."""

from dataclasses import astuple, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from test_families import PACKED, _trainable_model
from worker_jobs import CLOSE, COUNTING, ON_GPU, Job, in_one_process, in_process

from tuneloft.planning.prefixes import SharedRows

SAME = 0.1 if ON_GPU else 1e-4
SYSTEM = "Answer with a list of whole numbers, in rising order, between square brackets. " * 3


@pytest.mark.parametrize(
    ("family", "trained", "recomputed"),
    [
        ("llama", "adapter", 0),
        ("mistral", "all", 1),
        ("gemma4", "adapter", 2),
        ("gpt_oss", "all", 0),
    ],
)
def test_shared_prefixes_are_computed_once_with_the_same_gradient(family, trained, recomputed):
    apart, *shared = in_one_process(
        _outcomes,
        family,
        trained,
        [{}, {"share": True, "checkpointed_layers": recomputed}, {"share": True, "token_budget": 50}],
    )

    assert apart["computed"] == sum(len(ids) for ids in _conversations())
    assert shared[0]["computed"] == 77
    assert 77 < shared[1]["computed"] < apart["computed"]
    for outcome in shared:
        _assert_alike(outcome, apart)


def test_a_shared_prefix_has_one_dropout_mask_however_the_step_is_split():
    dropping = {"share": True, "dropout": 0.5}
    without, whole, split, tiled = in_one_process(
        _outcomes,
        "llama",
        "adapter",
        [{"share": True}, dropping, {**dropping, "token_budget": 50}, {**dropping, "tiled": True}],
    )

    _assert_alike(split, whole)
    _assert_alike(tiled, whole)
    assert _distance(whole["gradients"], without["gradients"]) > 0.3


@pytest.mark.parametrize(
    ("family", "trained"), [("llama", "adapter"), ("gemma3_text", "all"), ("phi3", "adapter")]
)
def test_tiles_and_inputs_in_ram_give_the_same_gradient(family, trained):
    usual, tiled, split = in_one_process(
        _outcomes,
        family,
        trained,
        [{}, {"tiled": True}, {"tiled": True, "offloaded_layers": 1, "token_budget": 50}],
    )

    _assert_alike(tiled, usual)
    _assert_alike(split, usual)


def test_fp8_moves_the_gradient_slightly():
    exact, rounded, dropping, dropping_rounded = in_one_process(
        _outcomes, "llama", "adapter", [{}, {"fp8": True}, {"dropout": 0.5}, {"dropout": 0.5, "fp8": True}]
    )

    assert rounded["scores"] == pytest.approx(exact["scores"], rel=0.05)
    assert 0.01 < _distance(rounded["gradients"], exact["gradients"]) < 0.3
    assert 0.01 < _distance(dropping_rounded["gradients"], dropping["gradients"]) < 0.3


@pytest.mark.parametrize("window", [None, 5])
def test_kernels_that_want_whole_rows_attend_as_the_others_do(window):
    assert in_one_process(_whole_rows_error, window) < 1e-5


def test_a_run_says_what_sharing_saved_and_goes_without_it_if_the_check_fails(tmp_path, tiny_model):
    settings = {"system": SYSTEM, "prompt": "{prompt}", "answer": "{completion}"}
    shared = Job(tmp_path / "shared", tiny_model, **settings).train(_always_share if ON_GPU else None)
    faulty = Job(tmp_path / "faulty", tiny_model, **settings, fp8=not ON_GPU)
    faulty.train(_restart_positions)

    plan = shared.prepared.plan
    saved = 1 - sum(shared.curve("computed_tokens")) / sum(shared.curve("tokens"))
    assert saved == pytest.approx(plan.execution.saved_share)
    assert saved > 0.4
    assert any(f"saves about {saved:.0%} of the tokens" in note.text for note in plan.notes)
    assert "shared prefixes computed once" in shared.engine["reason"]

    assert faulty.engine["name"] == "tuned"
    assert "Shared prefixes are computed for each row" in faulty.notes
    assert ON_GPU or "FP8 is not used: it needs an NVIDIA card" in faulty.notes
    assert faulty.curve("computed_tokens") == faulty.curve("tokens")
    assert faulty.curve() == pytest.approx(shared.curve(), rel=CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_a_run_through_transformers_own_layers_shares_its_prefixes(tmp_path, small_tokenizer, family):
    settings = {"system": SYSTEM, "prompt": "{prompt}", "answer": "{completion}"}
    job = Job(tmp_path, small_tokenizer, family, **settings).train(_always_share if ON_GPU else None)

    assert "shared prefixes computed once" in job.engine["reason"], job.notes
    assert sum(job.curve("computed_tokens")) < 0.6 * sum(job.curve("tokens"))


def test_the_kernel_is_tried_at_every_width_of_head_that_a_family_has():
    tried = in_process(_widths_tried, PACKED)

    assert tried.pop("gemma4") == {32, 64}
    assert all(widths in ({16}, {32}) for widths in tried.values()), tried


def test_in_bf16_the_check_passes_right_sharing_and_catches_wrong_positions():
    families = ["llama", "gemma3_text", "gemma4_text", "gpt_oss", "qwen3_moe"]

    *right, wrong = in_process(_checks_in_bf16, families)

    assert right == [None] * len(families)
    assert wrong.endswith("row by row")


def test_out_of_memory_every_way_to_need_less_is_tried_in_turn(tmp_path):
    tried = in_one_process(_limits_tried, tmp_path)

    assert tried == [
        (3000, 4, False, 0, 32),
        (3000, 4, False, 0, 1),
        (3000, 4, True, 0, 1),
        (3000, 4, True, 1, 1),
        (3000, 4, True, 2, 1),
    ]


def test_the_kernels_check_catches_a_prefix_that_gets_only_one_rows_gradient():
    assert "miscomputes rows that share a prefix" in in_process(_refusal_of_a_lost_gradient)


@pytest.mark.parametrize("fault", [False, True])
def test_a_run_in_fp8_is_checked_and_goes_on_without_it_if_that_fails(tmp_path, tiny_model, fault):
    job = Job(tmp_path, tiny_model, rows=COUNTING[:20], fp8=True)
    job.train(_reverse_fp8_gradients if fault else _let_any_device_have_fp8)

    assert job.engine["name"] == "tuned"
    assert ("multiplied in FP8" in job.engine["reason"]) != fault
    assert ("FP8 is not used, and the run goes on in 16 bits: on this model" in job.notes) == fault
    assert job.curve()[-1] < job.curve()[0]


def _conversations():
    """A system prompt, a history that grows, a preference pair, a repeated row and a stranger: 77 tokens."""
    system, history, chosen, rejected, question, stranger = np.split(
        np.random.default_rng(0).permutation(np.arange(10, 87)), [20, 32, 42, 49, 60]
    )
    parts = [(history, chosen), (question,), (history,), (history, rejected), (question,)]
    return [*(np.concatenate([system, *row]) for row in parts), stranger]


def _distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def _assert_alike(found, expected):
    for name in ("loss", "scores", "gradients", "weighted"):
        assert _distance(found[name], expected[name]) < SAME, name


def _outcomes(family, trained, ways):
    import torch

    from tuneloft.worker.engine import check
    from tuneloft.worker.engine.interface import MemoryLimits, TokenRow
    from tuneloft.worker.engine.packed.engine import PackedEngine, Workload

    _emulate_fp8()
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = _trainable_model(family, trained, dtype).to("cuda" if ON_GPU else "cpu")
    # Trained tokens start inside the shared part.
    rows = [TokenRow(ids, np.arange(len(ids)) > 14 - n) for n, ids in enumerate(_conversations())]
    weighted = [
        row._replace(weights=np.linspace(-1, n, row.trained, dtype="f4")) for n, row in enumerate(rows)
    ]
    outcomes = []
    for way in map(dict, ways):
        sharing = [SharedRows.of(_conversations())] if way.pop("share", False) else []
        workload = Workload([], 50, 6, way.pop("dropout", 0.0), 1.0, 0, False, sharing, way.pop("fp8", False))
        with check.adapters_in_play(model), check.fixed_routing(model, dtype):
            limits = replace(MemoryLimits(256, 0), **way)
            engine = PackedEngine(model, dtype, limits, workload, lambda: torch.ones((), device=model.device))
            outcome = {"scores": torch.cat(engine.log_probabilities(rows)).numpy()}
            outcome["loss"] = engine.accumulate(rows, 0, 100).item()
            outcome["gradients"] = check.sample_gradients(model).cpu().numpy()
            engine.accumulate(weighted, 0, 100)
            outcome["weighted"] = check.sample_gradients(model).cpu().numpy()
        outcomes.append({**outcome, "computed": engine.computed_tokens})
    return outcomes


def _whole_rows_error(window):
    import torch

    from tuneloft.worker.engine.packed import attention
    from tuneloft.worker.engine.packed.shared_keys import SharedKeys

    # Rows of 8 and 7 tokens that share 5, and two spare keys.
    shared = SharedKeys(torch.tensor([*range(8), *range(5), 8, 9, 10, 11]), torch.tensor([0, 8, 15, 17]))
    bounds, inputs = (
        torch.tensor([0, 8, 10, 10]),
        [torch.randn(10, n, 8, requires_grad=True) for n in (4, 2, 2)],
    )
    found, expected = (
        torch.cat([attended, *torch.autograd.grad(attended.square().sum(), inputs)], dim=1)
        for attended in (
            attention.attend_as_whole_rows(*inputs, bounds, 8, 0.3, window, shared),
            attention.attend_row_by_row(*inputs, bounds, 0.3, window, None, shared),
        )
    )
    return (found - expected).abs().max().item()


def _limits_tried(folder):
    import torch

    from tuneloft.errors import TuneloftError
    from tuneloft.protocol.job_folder import JobFolder
    from tuneloft.worker.engine.interface import MemoryLimits
    from tuneloft.worker.engine.supervisor import EngineSupervisor

    tried = []

    def build(limits):
        tried.append(astuple(limits))
        raise torch.OutOfMemoryError

    limits, floor = MemoryLimits(3000, 4), MemoryLimits(3000, 4, True, 2, 1)
    with pytest.raises(TuneloftError, match="Out of memory even with one row"):
        EngineSupervisor(JobFolder(folder), limits, floor, build, None, False).run(print)
    return tried


def _checks_in_bf16(families):
    """Each family's refusal, and then the first one's with a fault."""
    import torch

    from tuneloft.worker.engine import check, shortcut_checks
    from tuneloft.worker.engine.interface import MemoryLimits, TokenRow, UnsuitableError, what_is_shared
    from tuneloft.worker.engine.packed.engine import PackedEngine, Workload

    rows = [TokenRow.all_trained(np.arange(50 * n + 10, 47 * n + 50)) for n in range(3)]
    rows = shortcut_checks.with_shared_prefixes(rows)
    workload = Workload([], 64, 3, 0.0, 1.0, 0, False, [what_is_shared(rows)])

    def refusal(family):
        model = _trainable_model(family, "adapter", torch.bfloat16).to("cuda" if ON_GPU else "cpu")
        scale = partial(torch.ones, (), device=model.device)
        build = partial(PackedEngine, model, torch.bfloat16, MemoryLimits(256, 0), workload, scale)
        try:
            check.checked_engine(model, torch.bfloat16, rows, build)
        except UnsuitableError as error:
            return str(error)

    found = list(map(refusal, families))
    _restart_positions()
    return [*found, refusal(families[0])]


def _always_share():
    """On a GPU a tiny model waits for launches, not for tokens, so the plan would see no gain."""
    from tuneloft.planning import search

    search.WORTH_SHARING = -1


def _restart_positions():
    """As if a row began where its own tokens do. Attention's kernel is still right."""
    from tuneloft.worker.engine.packed import engine as packed

    _always_share()
    pack = packed.pack

    def restarting(*arguments):
        batch = pack(*arguments)
        return replace(batch, positions=np.concatenate([np.arange(n) for n in np.diff(batch.bounds)]))

    packed.pack = restarting


def _widths_tried(families):
    import torch
    from families import tiny_config

    from tuneloft.worker.engine.packed import attention
    from tuneloft.worker.engine.shortcut_checks import check_shared_attention

    attend, tried = attention.attend, {family: set() for family in families}

    def noting(query, *rest):
        tried[family].add(query.shape[2])
        return attend(query, *rest)

    attention.attend = noting
    for family in families:
        model = SimpleNamespace(config=tiny_config(family), device=torch.device("cpu"))
        check_shared_attention(model, torch.float32)
    return tried


def _refusal_of_a_lost_gradient():
    import torch

    from tuneloft.worker.engine.interface import UnsuitableError
    from tuneloft.worker.engine.packed.shared_keys import SharedKeys
    from tuneloft.worker.engine.shortcut_checks import check_shared_attention

    def overwrite(self, gradient, tokens):
        return gradient.new_zeros(2 * tokens, *gradient.shape[1:]).index_copy_(0, self.places, gradient)[
            :tokens
        ]

    model = _trainable_model("mistral", "adapter", torch.float32)
    check_shared_attention(model, torch.float32)
    SharedKeys.collect = overwrite
    with pytest.raises(UnsuitableError) as refusal:
        check_shared_attention(model, torch.float32)
    return str(refusal.value)


def _emulate_fp8():
    """A CPU rounds to 8 bits as a GPU does, but has no product with a scale for each row."""
    import torch

    def scaled_product(left, right, left_scales, right_scales, out_dtype, **_):
        return (left.float() @ right.float() * left_scales * right_scales).to(out_dtype)

    if not ON_GPU:
        torch._scaled_mm = scaled_product


def _let_any_device_have_fp8():
    from tuneloft.planning import planner, search

    _emulate_fp8()
    if not ON_GPU:
        planner.obstacle_to_fp8 = search.obstacle_to_fp8 = lambda *_: None


def _reverse_fp8_gradients():
    """The products stay right, so only comparing the model's gradients can catch this."""
    from tuneloft.worker.engine.packed.projections import Projections

    _let_any_device_have_fp8()
    backward = Projections.backward
    Projections.backward = lambda self, *rest: backward(self, *rest) * (-4 if any(self._in_fp8) else 1)
