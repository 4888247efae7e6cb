"""`python -m tuneloft.worker.jobs.self_test cpu|cuda CHECK...` computes things with known answers.

It prints one JSON line for each check as it ends, so that a crash in a GPU library loses only the rest.
"""

import json
import sys

import torch


def matrix_product(device: str) -> None:
    left, right = torch.randn(2, 256, 256).unbind()
    # A GPU trains in 16 bits, with other kernels than those for 32.
    dtype = torch.float32 if device == "cpu" else torch.float16
    product = left.to(device, dtype) @ right.to(device, dtype)
    _compare(product, left.double() @ right.double(), tolerance=0.01)


def four_bit(device: str) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(256, 256)
    packed, state = quantize_4bit(weights.to(device, torch.float16), quant_type="nf4")
    # NF4 itself loses about 9% of normally distributed weights.
    _compare(dequantize_4bit(packed, state), weights, tolerance=0.12)


def triton(device: str) -> None:
    from triton.runtime import driver

    # The first use builds Triton's bridge to the driver, with the C compiler and Python's headers.
    driver.active.get_current_target()


def _compare(result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((result.cpu().double() - expected).norm() / expected.norm())
    if not error <= tolerance:  # so that NaN fails too
        raise ArithmeticError(f"the result is off by {error:.0%}")


def main(device: str, names: list[str]) -> None:
    torch.manual_seed(0)
    checks = {check.__name__: check for check in (matrix_product, four_bit, triton)}
    for name in names:
        error = None
        try:
            checks[name](device)
        except Exception as failure:
            error = str(failure).strip().partition("\n")[0] or type(failure).__name__
        print(json.dumps({"check": name, "error": error}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
