"""Whether an export's log-probabilities are the trained model's, whichever library ran it."""

import numpy as np
from numpy.typing import NDArray

from ...protocol.results import Check
from ...protocol.specs import Quantisation

# Gaps are mean differences in log-probability. Rounding to each format explains this much,
ROUNDING_GAP: dict[Quantisation, float] = {
    "f16": 0.15,
    "bf16": 0.15,
    "Q8_0": 0.3,
    "Q6_K": 0.5,
    "Q5_K_M": 0.75,
    "Q4_K_M": 1.0,
}
# or this share of what training changed,
SHARE_OF_CHANGE = 0.25
# or this multiple of what rounding was seen to do to a mixture of experts.
ROUTING_MARGIN = 2

MATCHES, DIFFERS = "Matches the trained model", "Differs from the base model"
WITH_IMAGES = "Matches it on rows with images"

LogProbabilities = NDArray[np.float64]


def compare(
    exported: LogProbabilities,
    trained: LogProbabilities,
    base: LogProbabilities,
    quantisation: Quantisation = "f16",
    routing_gap: float = 0.0,
) -> list[Check]:
    """Of the same tokens under each model. An adapter or a merged model has 16 bits too."""
    gap, change = np.abs(exported - trained).mean(), np.abs(trained - base).mean()
    allowed = max(ROUNDING_GAP[quantisation], SHARE_OF_CHANGE * change, ROUTING_MARGIN * routing_gap)
    matches = Check(
        name=MATCHES,
        passed=bool(gap <= allowed),
        detail=f"Log-probabilities differ by {gap:.3f} on average; the limit is {allowed:.3f}.",
    )
    # Merging in 16 bits can round a small change away. Quantising only adds noise, which hides less.
    if change <= max(ROUNDING_GAP["f16"], ROUNDING_GAP[quantisation] / 2, ROUTING_MARGIN * routing_gap):
        passed = True
        detail = f"Training moved log-probabilities by {change:.3f}, too little to tell the two models apart."
    else:
        # Noise points every way, so along the line from base to trained it mostly cancels out.
        share = np.vdot(exported - base, trained - base) / np.vdot(trained - base, trained - base)
        passed = bool(share > 0.5)
        detail = f"It lies {share:.0%} of the way from the base to the trained model."
    return [matches, Check(name=DIFFERS, passed=passed, detail=detail)]
