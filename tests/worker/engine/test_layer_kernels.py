"""Our Triton kernels give the values and gradients of torch's functions. A CPU uses the interpreter."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))


@pytest.mark.slow
def test_each_kernel_is_right_and_the_check_catches_one_that_is_not():
    pytest.importorskip("triton")
    environment = os.environ | ({} if ON_GPU else {"TRITON_INTERPRET": "1"})

    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    errors, rounding, refusal = json.loads(done.stdout)
    assert len(errors) == 11
    assert all(error < (0.02 if ON_GPU else 1e-5) for error in errors.values()), errors
    assert 0.01 < rounding < 0.08
    assert "silu_gate miscomputes" in refusal


def _measure():
    import torch

    from tuneloft.worker.engine.interface import UnsuitableError
    from tuneloft.worker.engine.packed import fp8, kernels, layer_kernels
    from tuneloft.worker.engine.shortcut_checks import check_kernels, kernel_error

    torch.manual_seed(0)
    # The interpreter has no bf16.
    device, dtype = (torch.device("cuda"), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)

    def fixed(*shape):
        return torch.randn(*shape, device=device, dtype=dtype)

    def trained(*shape):
        return fixed(*shape).requires_grad_()

    def keys(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)

    # Widths that fill no block, and inputs that are parts of one product, as Phi-3's are.
    heads, gates = trained(3, 14, 48).split([10, 4], dim=1), trained(3, 4200).chunk(2, dim=1)
    whole, partial = ([fixed(3, 1, half).float() for _ in range(2)] for half in (24, 7))
    targets = torch.tensor([0, 8999, 5], device=device)
    calls = {
        "add": (kernels.add_and_norm, trained(3, 80), trained(3, 80), fixed(80), 1e-6, 0.0, dtype),
        "norm": (kernels.norm, trained(3, 80), fixed(80), 1e-6, 1.0, torch.float32),
        "trained norm": (kernels.norm, trained(3, 80), trained(80), 1e-6, 1.0, dtype),
        "rotation": (kernels.rotate, *heads, *whole),
        "partial rotation": (kernels.rotate, *heads, *partial),
        "normed rotation": (kernels.norm_and_rotate, *heads, *whole, (fixed(48), fixed(48)), 1e-6, 1.0),
        "silu": (kernels.silu_gate, *gates),
        "gelu": (kernels.gelu_gate, *gates),
        "dropout": (kernels.drop, fixed(3, 2100), keys(3, 1), keys(2100), torch.tensor(0.3, device=device)),
        "loss": (kernels.cross_entropy, trained(3, 9000), targets, 1.0, None),
        "capped scores": (kernels.log_probabilities, trained(3, 9000), targets, 0.7, 3.0, 2.0),
    }
    run = layer_kernels.LayerKernels()
    errors = {name: kernel_error(run, function, arguments) for name, (function, *arguments) in calls.items()}
    values, scales = run(fp8.round_rows, x := fixed(3, 80))
    rounding = ((values.float() * scales - x).norm() / x.norm()).item()

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 100, "num_attention_heads": 4}
    config = SimpleNamespace(**sizes, num_key_value_heads=2, rope_parameters={}, model_type="qwen3")
    check_kernels(config, device, dtype, run)
    layer_kernels.REPLACEMENTS[kernels.silu_gate] = layer_kernels.REPLACEMENTS[kernels.gelu_gate]
    with pytest.raises(UnsuitableError) as refusal:
        check_kernels(config, device, dtype, run)
    return errors, rounding, str(refusal.value)


if __name__ == "__main__":
    print(json.dumps(_measure()))
