"""Which of a dataset's rows a run takes, and which of those it holds out."""

import hashlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ..protocol.specs import Progress, TrainedRows
from ..recipe import Recipe
from .examples.mapper import Example, Mapper
from .examples.mapping import Mapping, MappingError
from .examples.messages import has_reasoning
from .images.marks import images_of
from .importing import no_progress
from .table import Row, Skip, TableFolder, cell_text
from .tokens.codec import is_long

# Rows that share a value in this column, such as questions about one passage, stay on one side.
PASSAGE_COLUMN = "source_passage"
# With fewer examples than this, a share that rounds to nothing holds nothing out.
_ENOUGH_TO_SPARE_ONE = 10


@dataclass
class Split:
    # The prompts of the rows that are taken, with how often each occurs, and those that are held out.
    prompts: Counter[int]
    held_out: set[int]
    # The numbers of the rows that are taken. None for all.
    taken: set[int] | None = None
    notes: list[str] = field(default_factory=list)

    def takes(self, row: int) -> bool:
        return self.taken is None or row in self.taken

    @property
    def trained(self) -> set[int]:
        return self.prompts.keys() - self.held_out


class Survey:
    """One pass over a table, which keeps only each usable row's number and its prompt's key."""

    def __init__(self, mapper: Mapper, progress: Progress = no_progress) -> None:
        self.rows, self.prompts = array("q"), array("Q")
        self.skip_reasons: Counter[str] = Counter()
        self.has_reasoning = False
        # By each image's id, the prompts of the rows that show it.
        self.images: dict[str, list[int]] = defaultdict(list)
        # Leads from a prompt, through those that share a passage or an image with it, to one for them all.
        self._joined: dict[int, int] = {}
        first_about: dict[str, int] = {}
        table = mapper.table.table
        for done, row in enumerate(mapper.table.with_unreadable(), 1):
            progress("Checking rows", done, table.source_rows)
            item = mapper.read(row) if isinstance(row, Row) else row
            if isinstance(item, Skip):
                self.skip_reasons[item.reason] += 1
                continue
            self.rows.append(item.row)
            self.prompts.append(prompt := prompt_key(item))
            turns = item.data.get("messages") or item.data.get("chosen", ())
            self.has_reasoning = self.has_reasoning or any(map(has_reasoning, turns))
            for image in images_of(turns) if table.images else ():
                self.images[image.id].append(prompt)
                self._join(prompt, self.images[image.id][0])
            if isinstance(row, Row) and (passage := cell_text(row.cells.get(PASSAGE_COLUMN))):
                self._join(prompt, first_about.setdefault(passage, prompt))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.rows, self.prompts, strict=True)

    def showing(self, images: Iterable[str]) -> set[int]:
        """The prompts of the rows that show any of these."""
        return {prompt for id in images for prompt in self.images.get(id, ())}

    def images_with(self, prompts: set[int]) -> set[str]:
        return {id for id, own in self.images.items() if not prompts.isdisjoint(own)}

    def _join(self, one: int, other: int) -> None:
        low, high = sorted((self._group(one), self._group(other)))
        if low != high:
            self._joined[high] = low

    def _group(self, prompt: int) -> int:
        while prompt in self._joined:
            prompt = self._joined[prompt]
        return prompt

    def split(self, recipe: Recipe, inherited: Collection[int] = ()) -> Split:
        """`inherited` are the prompts that the run which this one was cloned from held out."""
        still_here = set(inherited).intersection(self.prompts)
        groups = set(map(self._group, still_here))
        inherited_rows = sum(self._group(prompt) in groups for prompt in self.prompts)
        size = min(len(self.rows), recipe.max_rows or len(self.rows))
        # Other data altogether, or hardly more than those rows.
        if len(still_here) * 2 < len(inherited) or inherited_rows * 3 > size * 2:
            groups = set()
        taken = self._sample(size, recipe.seed, groups)
        prompts = Counter(prompt for row, prompt in self if taken is None or row in taken)

        notes = []
        if taken is not None:
            notes.append(f"`max_rows` takes {size:,} of the {len(self.rows):,} usable rows, drawn at random.")
        if inherited:
            notes.append(_inheritance(len(inherited), len(still_here), is_kept=bool(groups)))
        if not groups:
            share = 0 if recipe.eval_dataset else recipe.holdout
            groups = choose_held_out(Counter(map(self._group, prompts.elements())), share, recipe.seed)
        return Split(prompts, {prompt for prompt in prompts if self._group(prompt) in groups}, taken, notes)

    def _sample(self, size: int, seed: int, first: set[int]) -> set[int] | None:
        """Not the first rows: files are often sorted by their label."""
        if size == len(self.rows):
            return None
        order = sorted(
            (self._group(prompt) not in first, random_rank(seed, row), row) for row, prompt in self
        )
        return {row for *_, row in order[:size]}


def fingerprint(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def prompt_key(example: Example) -> int:
    """Equal for examples that open with the same request, whatever its case or spacing."""
    if "text" in example.data:
        prompt = example.data["text"]
    else:
        messages = example.data.get("messages") or example.data["prompt"]
        prompt = next((turn for turn in messages if turn["role"] == "user"), messages[0])["content"]
    if is_long(prompt):
        # Folding it would take a dozen times its size.
        return fingerprint(prompt)
    return fingerprint(" ".join(prompt.casefold().split()))


def choose_held_out(prompts: Counter[int], share: float, seed: int) -> set[int]:
    """Whole groups of equal prompts, so none is on both sides. Neither model nor order of rows matters."""
    total = prompts.total()
    room = max(round(total * share), int(share > 0 and total >= _ENOUGH_TO_SPARE_ONE))
    chosen: set[int] = set()
    for key in sorted(prompts, key=lambda key: fingerprint(f"{seed} {key}")) if room else ():
        if prompts[key] <= room:
            chosen.add(key)
            room -= prompts[key]
    return chosen


def random_rank(seed: int, row: int) -> int:
    """A row's place in a random order, which other rows' coming and going does not change."""
    return fingerprint(f"{seed} row {row}")


def _inheritance(before: int, still_here: int, is_kept: bool) -> str:
    if not is_kept:
        return (
            f"The run that this was cloned from held out {before:,} prompts, and {still_here:,} of them "
            "are in this data. They cannot serve here, so held-out rows are chosen anew."
        )
    same = "The held-out prompts are those of the run that this was cloned from, so the two can be compared."
    gone = f" Of its {before:,}, this data no longer has {before - still_here:,}."
    return same + gone * (still_here < before)


def _split_of(run: TrainedRows, table: TableFolder) -> tuple[Survey, Split]:
    survey = Survey(Mapper(table, Mapping.from_recipe(run.recipe)))
    return survey, survey.split(run.recipe, run.inherited)


def trained_prompts(run: TrainedRows, table: TableFolder) -> set[int]:
    """Of a run's own dataset."""
    return _split_of(run, table)[1].trained


def held_out_prompts(run: TrainedRows, table: TableFolder, clone: Recipe) -> list[int]:
    """A run's, as its clone's templates word them."""
    survey, split = _split_of(run, table)
    try:
        mapper = Mapper(table, Mapping.from_recipe(clone))
    except MappingError:
        return sorted(split.held_out)
    rows = (row for row, prompt in survey if prompt in split.held_out and split.takes(row))
    examples = (mapper.read(table.row(row)) for row in rows)
    return sorted({prompt_key(one) for one in examples if isinstance(one, Example)} or split.held_out)
