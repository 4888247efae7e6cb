"""`Scorer.score`, which is `judge` without the reasons, and the tables that `MEASURES` joins."""

from typing import Any

from ..grading import scorer
from ..protocol.verdict import MEASURES, MeasureName, Verdict

TITLES = {name: measure.title for name, measure in MEASURES.items()}
ABOUT = {name: measure.about for name, measure in MEASURES.items()}
LEAST_DIFFERENCE = {name: measure.least for name, measure in MEASURES.items()}
PHRASES = {name: measure.phrase for name, measure in MEASURES.items() if measure.phrase}


def about_measure(name: MeasureName) -> str:
    return ABOUT[name]


def grounds(verdict: Verdict) -> str:
    """Its sentence, for where the headline already stands."""
    rest = verdict.sentence.removeprefix(f"{verdict.headline}: ")
    return rest[:1].upper() + rest[1:]


class Scorer(scorer.Scorer):
    def score(
        self, prompts: Any, completions: Any, completion_ids: Any, columns: Any, seed: int
    ) -> dict[str, list[float | None]]:
        judged = self.judge(prompts, completions, completion_ids, columns, seed)
        return {name: [one.value for one in scores] for name, scores in judged.items()}
