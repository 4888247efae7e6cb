"""The Triton kernel for heads of 512 gives what torch gives row by row. A CPU runs it in the interpreter."""

import os
import subprocess
import sys

import pytest

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))


@pytest.mark.slow
def test_outputs_and_gradients_are_those_of_separate_rows():
    pytest.importorskip("triton")
    environment = os.environ | ({} if ON_GPU else {"TRITON_INTERPRET": "1"})

    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    errors = [float(error) for error in done.stdout.split()]
    assert len(errors) == 8
    assert all(error < (0.02 if ON_GPU else 1e-5) for error in errors), errors


def _errors(window):
    import torch

    from tuneloft.worker.engine.packed.attention import attend_row_by_row
    from tuneloft.worker.engine.packed.wide_attention import WideAttention

    torch.manual_seed(0)
    # The interpreter has no bf16.
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    # Rows that start inside a block, one of a single token, and a last block that is not full.
    bounds = torch.tensor([0, 70, 71, 165, 165], dtype=torch.int32, device=device)
    *inputs, gradient = (torch.randn(165, heads, 512, device=device, dtype=dtype) for heads in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in inputs]
    found, expected = (
        [attended, *torch.autograd.grad(attended, inputs, gradient)]
        for attended in (
            attend(*inputs, bounds, 0.05, window) for attend in (WideAttention.apply, attend_row_by_row)
        )
    )
    return [((a - b).float().norm() / b.float().norm()).item() for a, b in zip(found, expected, strict=True)]


if __name__ == "__main__":
    print(*_errors(None), *_errors(20))
