"""What a verdict warns of, whatever it concludes."""

from math import exp

from ...grading.conclusion import Comparisons, conclude
from ...grading.intervals import RESAMPLES, SHARES, compare
from ...protocol.verdict import FEWEST_ROWS

__all__ = ["FEWEST_ROWS", "RESAMPLES", "SHARES", "compare", "conclude", "perplexity", "warnings_about"]


def warnings_about(comparisons: Comparisons) -> list[str]:
    found = []
    if (general := comparisons["general_loss"]).change == "worse":
        found.append(
            f"The model has forgotten some general text: its perplexity there rose from "
            f"{perplexity(general.base):,.1f} to {perplexity(general.tuned):,.1f}. If it must do other work "
            "too, train for fewer steps or at a lower learning rate."
        )
    if (stops := comparisons.get("stops")) and stops.change == "worse":
        found.append(
            f"Only {stops.show(stops.tuned)} of its answers stop by themselves, against "
            f"{stops.show(stops.base)} of the base model's. Check that training rows are not cut off."
        )
    return found


def perplexity(loss: float) -> float:
    # JSON has no infinity.
    return exp(min(loss, 700))
