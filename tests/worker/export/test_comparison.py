"""The one rule that every format's outputs are held to."""

import numpy as np
import pytest

from tuneloft.worker.export.comparison import compare

MATCHES, DIFFERS = "Matches the trained model", "Differs from the base model"


@pytest.mark.parametrize(
    ("quantisation", "change", "share", "noise", "failures"),
    [
        ("f16", 2.0, 1, 0.4, []),
        ("f16", 2.0, 1, 0.6, [MATCHES]),
        ("f16", 2.0, 0, 0, [MATCHES, DIFFERS]),
        ("f16", 0.2, 0.4, 0, [DIFFERS]),
        ("f16", 0.14, 0, 0, []),
        ("Q8_0", 0.2, 0, 0, [DIFFERS]),
        ("Q4_K_M", 0.6, 1, 0.9, []),
        ("Q4_K_M", 0.6, 0, 0.9, [DIFFERS]),
        ("Q4_K_M", 0.4, 0, 0.9, []),
        ("f16", 2.0, 1, np.nan, [MATCHES, DIFFERS]),
    ],
)
def test_an_export_must_lie_at_the_trained_model_but_for_rounding(
    quantisation, change, share, noise, failures
):
    base = np.full((4, 8), -5.0)
    exported = base + share * change + noise * np.resize([1, -1], base.shape)

    checks = compare(exported, base + change, base, quantisation)

    assert [check.name for check in checks if not check.passed] == failures


@pytest.mark.parametrize(
    ("share", "noise", "routing_gap", "failures"),
    [
        (1, 0.23, 0, [MATCHES]),
        (1, 0.23, 0.2, []),
        (1, 0.5, 0.2, [MATCHES]),
        (0, 0.2, 0.2, [MATCHES, DIFFERS]),
    ],
)
def test_a_mixture_of_experts_may_be_as_far_off_as_rounding_moves_it(share, noise, routing_gap, failures):
    base = np.full((4, 8), -5.0)
    exported = base + share * 0.6 + noise * np.resize([1, -1], base.shape)

    checks = compare(exported, base + 0.6, base, routing_gap=routing_gap)

    assert [check.name for check in checks if not check.passed] == failures
