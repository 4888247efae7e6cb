"""Decoding's Triton kernels give what torch gives. A CPU interprets them, and compiles them for an H100."""

import os
import subprocess
import sys

import pytest

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))


def run_here(part, **variables):
    """Triton reads its variables when it is imported."""
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, __file__, part], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(line.rsplit(" ", 1) for line in done.stdout.splitlines())


@pytest.mark.slow
def test_each_kernel_gives_what_the_function_that_it_replaces_does():
    errors = run_here("compare", **({} if ON_GPU else {"TRITON_INTERPRET": "1"}))

    assert len(errors) == 9
    assert all(float(error) < (0.01 if ON_GPU else 1e-5) for error in errors.values()), errors


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other test compiles them")
def test_each_kernel_compiles_for_an_h100_within_any_card_s_shared_memory(tmp_path):
    needs = run_here("90", TRITON_CACHE_DIR=str(tmp_path))

    assert len(needs) == 9
    assert max(map(int, needs.values())) <= 64 * 1024


def cases(device, dtype):
    """Each one's name, function and arguments. Inputs are parts of wider rows, as joined layers give them."""
    import torch

    from tuneloft.worker.generate import drawing, paged_cache

    torch.manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    def part(rows, *shape):
        size = torch.Size(shape).numel()
        return random(rows, size + 32)[:, 16 : 16 + size].unflatten(1, shape)

    logits = random(2, 1100, dtype=torch.float32)
    logits[0, :600] = -torch.inf
    yield "sums", drawing.block_log_sums, (logits, logits.new_tensor([[0.5, 0], [3.0, 0]])[:, :1])
    places = torch.tensor([[3, 0], [1, 0]], device=device)
    rule = random(2, 2, 24), random(2, 2, 24), part(2, 4, 48), -random(2, 4).abs().float(), random(2, 4)
    yield (
        "delta",
        paged_cache.recur_in_seats,
        (places[:, 0], random(4, 4, 24, 48, dtype=torch.float32), *rule),
    )

    def attention(positions, pages, heads, key_heads, depth, width, window=None, sinks=False):
        rows = len(positions)
        table = (1 + torch.randperm(rows * pages, device=device)).view(rows, pages)
        context = paged_cache.DecodeContext(
            None, torch.tensor(positions, device=device), None, table, None, None
        )
        new = part(rows, heads, depth), part(rows, key_heads, depth), part(rows, key_heads, width)
        kept = (random(key_heads, (rows * pages + 1) * paged_cache.PAGE, size) for size in (depth, width))
        rest = depth**-0.5, window, 2 + random(heads) if sinks else None
        return paged_cache.attend_to_pages, (*new, *kept, context, *rest)

    yield "unsplit", *attention([0, 16, 79, 5, 33, 64], 5, 12, 2, 128, 128)
    yield "split", *attention([300, 0], 20, 4, 1, 128, 128)
    yield "window", *attention([300, 20], 20, 4, 2, 256, 256, window=70)
    yield "sinks", *attention([0, 30, 47], 3, 16, 2, 64, 64, window=8, sinks=True)
    yield "split sinks", *attention([290], 19, 2, 1, 64, 64, sinks=True)
    yield "heads of 512", *attention([40, 3], 3, 8, 1, 512, 512)
    yield "narrower values", *attention([40, 3], 3, 2, 2, 192, 128)


def compare():
    import torch

    from tuneloft.worker.generate.triton_kernels import REPLACEMENTS

    # The interpreter has no bf16.
    setting = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)

    def outcome(function, arguments):
        """With the arguments, some of which are written to."""
        tensors = [function(*arguments), *arguments]
        return [x.double().clamp(min=-99) for x in tensors if torch.is_tensor(x)]

    for (name, function, theirs), (_, _, ours) in zip(list(cases(*setting)), cases(*setting), strict=True):
        pairs = zip(outcome(REPLACEMENTS[function], ours), outcome(function, theirs), strict=True)
        print(name, torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item())


def compile_for(capability):
    """Prints the shared memory that each case needs."""
    from types import SimpleNamespace

    import torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from tuneloft.worker.generate.triton_kernels import REPLACEMENTS

    target, run, needs = GPUTarget("cuda", capability, 32), JITFunction.run, []
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    JITFunction.run = lambda *given, warmup, **more: needs.append(run(*given, warmup=True, **more))
    for name, function, arguments in cases("cpu", torch.bfloat16 if capability >= 80 else torch.float16):
        needs.clear()
        REPLACEMENTS[function](*arguments)
        print(name, max(kernel.metadata.shared for kernel in needs), flush=True)


def allow_loaded_bounds():
    """The interpreter holds a loaded number in an array of one, which numpy no longer takes for an index."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def with_an_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda number: number.handle.data.item())

    interpreter._patch_lang_tensor = with_an_index


if __name__ == "__main__":
    allow_loaded_bounds()
    compare() if sys.argv[1] == "compare" else compile_for(int(sys.argv[1]))
