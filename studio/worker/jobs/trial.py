"""A trial: a recipe's rewards, or else its graders, on answers to one row. Only sampling loads torch."""

import secrets

from ...data.examples.mapper import Example, Mapper
from ...data.examples.mapping import Mapping
from ...data.table import TableFolder
from ...data.tokens.tokenizer import set_up_tokenizer
from ...errors import InputError
from ...grading.catalog import check_rewards
from ...grading.graders import GradedPrompt, score_texts
from ...grading.scorer import Scorer, weighted_sum
from ...protocol.job_folder import JobFolder
from ...protocol.rewards import ScoredText, TrialReport
from ...protocol.specs import TrialSpec
from ...recipe import Recipe
from ..reporting import announce

# Rows that are searched for an answer, when the chosen one has none.
ROWS_SEARCHED = 1000
# Graders rank nothing, so a few answers show enough.
GRADED_SAMPLES = 2


def run(spec: TrialSpec, folder: JobFolder) -> TrialReport:
    recipe = spec.recipe
    tried, example, notes = recipe.rewards or recipe.graders, _example_at(spec), list[str]()
    table = TableFolder(spec.table)
    cells = dict.fromkeys(table.table.columns) | (table.cells(example.row) or {})
    question = GradedPrompt.of_example(example.row, example.data, cells)
    ids: list[list[int]] | None
    if spec.kind == "sample":
        if "text" in example.data:
            raise InputError("Plain text has no prompt to answer. Type a text to try the graders on.")
        from ..generate.trial_samples import write_samples

        if not recipe.rewards:
            spec = spec.model_copy(
                update={
                    "recipe": recipe.model_copy(update={"num_generations": GRADED_SAMPLES, "graders": []})
                }
            )
        asked = Example(example.row, example.data | {"messages": question.messages})
        texts, ids, notes = write_samples(spec, asked, folder)
    else:
        # Training strips what the model writes.
        texts = [text.strip() for text in spec.texts]
        ids = _ids_if_read(recipe, texts)

    announce(folder, "Scoring")
    with Scorer(tried, "reward" if recipe.rewards else "grader") as scorer:
        graded = score_texts(scorer, [question] * len(texts), texts, ids, seed=secrets.randbits(32))
    scored = []
    for text, scores in zip(texts, graded, strict=True):
        values = {name: score.value for name, score in scores.items()}
        reasons = {name: score.reason for name, score in scores.items() if score.reason}
        total = weighted_sum(tried, values)
        scored.append(ScoredText(text=text, rewards=values, reward=total, reasons=reasons))
    if spec.kind == "sample" and recipe.rewards and len({one.reward for one in scored}) == 1:
        notes.append(
            "Every sample scored the same, so this prompt would teach nothing. Add a reward that gives part "
            "marks, raise the temperature, or start from a stronger model."
        )
    return TrialReport(
        row=question.row,
        messages=question.messages,
        answer=question.reference or None,
        texts=scored,
        notes=notes,
        printed=scorer.printed(),
    )


def _example_at(spec: TrialSpec) -> Example:
    mapper = Mapper(TableFolder(spec.table), Mapping.from_recipe(spec.recipe))
    chosen, count, has_answers = None, 0, False
    for count, example in enumerate((item for item in mapper if isinstance(item, Example)), start=1):
        has_answers = has_answers or example.data.get("answer", "") is not None
        if count == spec.position + 1:
            chosen = example
        if chosen and (has_answers or count >= ROWS_SEARCHED):
            break
    if chosen is None:
        advice = "Choose an earlier one." if count else "Check the prompt template."
        raise InputError(f"The data has {count:,} usable rows, too few for this choice of row. {advice}")
    if spec.recipe.rewards:
        check_rewards(spec.recipe.rewards, has_answers)
    return chosen


def _ids_if_read(recipe: Recipe, texts: list[str]) -> list[list[int]] | None:
    """The tokenizer takes seconds to load, and few functions look at the ids."""
    if not any("completion_ids" in (reward.code or "") for reward in recipe.rewards or recipe.graders):
        return None
    from ...models.snapshots import find_model

    folder = find_model(recipe.model, recipe.revision).snapshot.path
    tokenizer = set_up_tokenizer(folder, recipe, is_chat=True, has_reasoning=False).tokenizer
    return [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts]
