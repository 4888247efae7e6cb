"""The try and sample jobs: a recipe's rewards on a few answers to one row. Only sampling loads torch."""

import secrets

from ..data.examples import Example, Mapper
from ..data.mapping import Mapping
from ..data.table import TableFolder
from ..data.tokenizer import set_up_tokenizer
from ..errors import InputError
from ..job_folder import JobFolder, TrySpec
from ..recipe import Recipe
from ..rewards.catalog import check_rewards
from ..rewards.scorer import Scorer, weighted_sum
from ..trial import ScoredText, TrialReport
from .reporting import announce

# Rows that are searched for an answer, when the chosen one has none.
ROWS_SEARCHED = 1000


def run(spec: TrySpec, folder: JobFolder) -> TrialReport:
    recipe = spec.recipe
    example = _example_at(spec)
    request, notes = example.data, list[str]()
    ids: list[list[int]] | None
    if spec.kind == "sample":
        from .trial_samples import write_samples

        texts, ids, notes = write_samples(spec, example, folder)
    else:
        # Training strips what the model writes.
        texts = [text.strip() for text in spec.texts]
        ids = _ids_if_read(recipe, texts)

    announce(folder, "Scoring")
    columns = {**request["columns"], "answer": request["answer"]}
    with Scorer(recipe.rewards) as scorer:
        judged = scorer.judge(
            [request["messages"]] * len(texts),
            texts,
            ids,
            {name: [value] * len(texts) for name, value in columns.items()},
            seed=secrets.randbits(32),
        )
    scored = []
    for place, text in enumerate(texts):
        values = {name: scores[place].value for name, scores in judged.items()}
        reasons = {name: reason for name, scores in judged.items() if (reason := scores[place].reason)}
        total = weighted_sum(recipe.rewards, values)
        scored.append(ScoredText(text=text, rewards=values, reward=total, reasons=reasons))
    if spec.kind == "sample" and len({one.reward for one in scored}) == 1:
        notes.append(
            "Every sample scored the same, so this prompt would teach nothing. Add a reward that gives part "
            "marks, raise the temperature, or start from a stronger model."
        )
    return TrialReport(
        row=example.row, messages=request["messages"], answer=request["answer"], texts=scored, notes=notes
    )


def _example_at(spec: TrySpec) -> Example:
    mapper = Mapper(TableFolder(spec.table), Mapping.from_recipe(spec.recipe))
    chosen, count, has_answers = None, 0, False
    for count, example in enumerate((item for item in mapper if isinstance(item, Example)), start=1):
        has_answers = has_answers or example.data["answer"] is not None
        if count == spec.position + 1:
            chosen = example
        if chosen and (has_answers or count >= ROWS_SEARCHED):
            break
    if chosen is None:
        advice = "Choose an earlier one." if count else "Check the prompt template."
        raise InputError(f"The data has {count:,} usable rows, too few for this choice of row. {advice}")
    check_rewards(spec.recipe.rewards, has_answers)
    return chosen


def _ids_if_read(recipe: Recipe, texts: list[str]) -> list[list[int]] | None:
    """The tokenizer takes seconds to load, and few functions look at the ids."""
    if not any("completion_ids" in (reward.code or "") for reward in recipe.rewards):
        return None
    from ..models import find_model

    folder = find_model(recipe.model, recipe.revision).snapshot.path
    tokenizer = set_up_tokenizer(folder, recipe, is_chat=True, has_reasoning=False).tokenizer
    return [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts]
