"""Which rows a run takes and holds out: `max_rows`, `mix`, passages, and a clone's inheritance."""

import pytest
from data_helpers import exchange, table_of

from tuneloft.data.audit.report import view_row
from tuneloft.data.examples.mapper import Mapper
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.split import Survey, held_out_prompts, trained_prompts
from tuneloft.errors import InputError
from tuneloft.protocol.specs import TrainedRows
from tuneloft.recipe import Recipe, RecipeError, parse_recipe
from tuneloft.recipe.yaml_files import locate_files
from tuneloft.server.pages.recipe_form import problems_in, to_form, to_recipe

OWN = [{"question": f"Own {n}?", "answer": "low" if n < 50 else "high"} for n in range(100)]
GENERAL = [{"quote": f"Saying {n}", "author": f"Author {n}"} for n in range(60)]
QUOTES = {"dataset": GENERAL, "prompt": "{quote}", "answer": "By {author}"}


def recipe(**settings):
    return Recipe(model="model", dataset="rows", **{"holdout": 0.2, **settings})


def held_out(table, inherited=(), **settings):
    """The held-out rows' cells, and the split."""
    survey = Survey(Mapper(table, Mapping.from_recipe(recipe(**settings))))
    split = survey.split(recipe(**settings), inherited)
    return [table.cells(row) for row, key in survey if key in split.held_out and split.takes(row)], split


def questions(rows):
    return {row["question"] for row in rows}


def test_max_rows_draws_from_the_whole_of_a_sorted_file_and_says_so(prepare):
    prepared = prepare(OWN, max_rows=30, holdout=0.2)
    audit = prepared.audit
    assert (audit.train_rows, audit.held_out_rows, audit.skipped_rows) == (24, 6, 70)
    assert set(prepared.trained_texts()) == {"low<|im_end|>", "high<|im_end|>"}
    assert "`max_rows` takes 30 of the 100 usable rows, drawn at random." in audit.notes
    reasons = {view_row(prepared.folder, row).reason for row in range(1, 101)}
    assert reasons == {None, "It is not among the rows that `max_rows` takes."}
    assert prepare(OWN, max_rows=100).audit.notes == prepare(OWN).audit.notes


def test_mixed_rows_make_their_share_of_training_and_are_never_held_out(prepare):
    alone, mixed = prepare(OWN, holdout=0.2), prepare(OWN, holdout=0.2, mix=[QUOTES | {"share": 0.2}])
    assert mixed.trained_texts()[:80] == alone.trained_texts()
    added = mixed.trained_texts()[80:]
    assert len(set(added)) == 20 and all(text.startswith("By Author") for text in added)
    assert mixed.held_out_examples() == alone.held_out_examples()
    assert "Mixed dataset 1 adds 20 of its 60 usable rows to 80 of your own." in mixed.audit.notes


def test_a_mix_that_is_too_small_or_leaks_says_so_and_has_findings_of_its_own(prepare):
    copies = [exchange(row["question"], "other") for row in OWN] + [exchange("Empty?", "")]
    prepared = prepare(OWN, holdout=0.2, mix=[{"dataset": copies, "share": 0.6}])
    assert prepared.audit.train_rows == 160
    assert (
        "Mixed dataset 1 adds 80 of its 100 usable rows to 80 of your own. A share of 0.6 would take 120, "
        "and no row is repeated. It has 20 with a held-out prompt, which are left out."
    ) in prepared.audit.notes
    assert prepared.found() == {"mix1_unusable": [101]}
    assert prepared.audit.findings[0].title == "Rows with nothing to learn (mixed dataset 1)"


def test_a_mix_never_trains_on_the_evaluation_prompts(prepare):
    prepared = prepare(OWN[:10], evaluation=OWN[10:12], mix=[{"dataset": OWN[10:13], "share": 0.5}])
    assert (prepared.audit.train_rows, prepared.audit.held_out_rows) == (11, 2)
    assert "Own 12?" in prepared.texts()[-1]


def test_a_mix_whose_columns_are_unknown_is_named(prepare):
    with pytest.raises(InputError, match='In mixed dataset 1: The columns "quote", "author"'):
        prepare(OWN, mix=[{"dataset": GENERAL, "share": 0.2}])


@pytest.mark.parametrize(
    ("mix", "problem"),
    [
        ([{"dataset": "a", "share": 0.6}, {"dataset": "b", "share": 0.4}], "Keep their sum under 1"),
        ([{"dataset": "a"}], "share: This is required. Its part of the training rows"),
        ([{"dataset": "a", "share": 0.1, "promt": "x"}], "Did you mean prompt?"),
        (["a.jsonl"], "Give each entry with its keys"),
    ],
)
def test_a_wrong_mix_is_explained(mix, problem):
    with pytest.raises(RecipeError) as refusal:
        parse_recipe({"model": "model", "dataset": "rows", "mix": mix})
    assert problem in refusal.value.problems["mix"]


def test_a_mix_survives_the_form_and_is_found_beside_its_recipe(tmp_path):
    mixed = recipe(mix=[{"dataset": "more.csv", "share": 0.25, "prompt": 'Say:\n"{a}"'}], max_rows=9)
    form = to_form(mixed.model_dump())
    assert to_recipe(form) == mixed
    assert "on one line" in problems_in(form | {"mix": "{dataset: a"})["mix"]
    (tmp_path / "more.csv").touch()
    assert locate_files(mixed, tmp_path / "recipe.yaml").mix[0].dataset == str(tmp_path / "more.csv")


@pytest.mark.parametrize("seed", range(5))
def test_no_passage_and_no_prompt_is_on_both_sides(tmp_path, seed):
    rows = [row | {"source_passage": f"manual.pdf #{n // 4}"} for n, row in enumerate(OWN)]
    rows += [OWN[n] | {"source_passage": f"manual.pdf #{n // 4 + 1}"} for n in (0, 16, 32, 48)]
    held, _ = held_out(table_of(tmp_path, rows), seed=seed)
    trained = [row for row in rows if row not in held]
    assert len(held) >= 16
    for column in ("source_passage", "question"):
        assert not {row[column] for row in held} & {row[column] for row in trained}


@pytest.mark.parametrize("settings", [{}, {"max_rows": 50}])
def test_a_clone_holds_out_what_its_parent_did_whatever_was_added_excluded_or_reworded(tmp_path, settings):
    before = table_of(tmp_path, OWN)
    held, _ = held_out(before, **settings)
    gone = held[0]["question"]
    mended = [row | {"answer": "mended"} for row in OWN if row["question"] != gone]
    after = table_of(tmp_path, [{"question": f"New {n}?", "answer": "new"} for n in range(60)] + mended)
    assert questions(held_out(after, **settings)[0]) != questions(held) - {gone}

    reworded = {"prompt": "Tell me: {question}", "answer": "{answer}", **settings}
    parent = TrainedRows(recipe=recipe(**settings), table=before.path)
    inherited = held_out_prompts(parent, before, recipe(**reworded))
    again, split = held_out(after, inherited, **reworded)
    assert questions(again) == questions(held) - {gone}
    assert split.notes[-1].endswith(f"Of its {len(held)}, this data no longer has 1.")
    clone = TrainedRows(recipe=recipe(**reworded), table=after.path, inherited=inherited)
    assert trained_prompts(clone, after) == split.trained
    assert set(held_out_prompts(clone, after, clone.recipe)) == split.held_out


def test_a_clone_on_other_data_or_on_the_held_out_rows_alone_chooses_anew(tmp_path):
    held, split = held_out(table_of(tmp_path, OWN))
    for rows in ([{"question": f"Other {n}?", "answer": "x"} for n in range(20)], held):
        again, own = held_out(table_of(tmp_path, rows), split.held_out)
        assert len(again) == 4
        assert own.notes[0].endswith("held-out rows are chosen anew.")
