"""A file audited by itself, with no run: what `data show --model` prints."""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import IO, Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from ...errors import InputError, TuneloftError
from ...files import typed_path
from ...models.formats import read_json
from ...models.snapshots import find_model
from ...recipe import Recipe
from ..examples.mapper import Mapper
from ..examples.mapping import Mapping
from ..examples.previews import write_json
from ..importing import import_file
from ..prepare import prepare_data
from ..records import Records
from ..table import TableFolder
from .report import RowView, load_audit


class AuditedFile:
    def __init__(self, mapper: Mapper, prepared: Path) -> None:
        self.mapper, self.audit, self._prepared = mapper, load_audit(prepared), prepared

    def rendered(self) -> Iterator[dict[str, Any]]:
        """Each sequence that is in a token file: all of its text, and the part that is trained."""
        for number, record in Records(self._prepared / "views" / "dataset"):
            view = RowView(row=number, **record)
            is_prompt = not any(span.kind == "trained" for spans in view.sequences for span in spans)
            for spans in view.sequences if view.use != "skipped" else ():
                kept = [span for span in spans if span.kind != "cut"]
                # Whatever follows the last trained token is not stored.
                while kept and kept[-1].kind != "trained" and not is_prompt:
                    kept.pop()
                if kept:
                    trained = "".join(span.text for span in kept if span.kind == "trained")
                    yield {"row": number, "text": "".join(span.text for span in kept), "trained": trained}

    def findings(self) -> Iterator[dict[str, Any]]:
        for finding in self.audit.findings:
            records = Records(self._prepared / "findings" / finding.key)
            yield {"text": finding.text, "rows": [number for number, _ in records.lines()]}

    def write_document(self, out: IO[str]) -> None:
        write_json(
            self.mapper, out, notes=self.audit.notes, rendered=self.rendered(), findings=self.findings()
        )


@contextmanager
def audit_file(file: Path, recipe: Recipe) -> Iterator[AuditedFile]:
    """No weights are read or downloaded, so a folder with only a tokenizer will do."""
    with tempfile.TemporaryDirectory(prefix="tuneloft-") as scratch:
        table = Path(scratch, "table")
        import_file(file, table, is_local=True)
        mapper = Mapper(TableFolder(table), Mapping.from_recipe(recipe))
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as apart:
                prepared = apart.submit(_prepare, recipe, table, Path(scratch, "cache")).result()
        except BrokenExecutor:
            raise TuneloftError("The audit was cut off. Close other programs, and try again.") from None
        yield AuditedFile(mapper, prepared)


def _prepare(recipe: Recipe, table: Path, cache: Path) -> Path:
    """In a process of its own, where transformers can take torch for missing. That saves seconds."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    disable_progress_bars()
    model = typed_path(recipe.model)
    try:
        if not os.path.isfile(model / "tokenizer.json"):  # noqa: PTH113 (Path.is_file raises for a long name)
            model = find_model(recipe.model).snapshot.path
        config = read_json(model / "config.json")
        context = (config.get("text_config") or config).get("max_position_embeddings")
        return prepare_data(recipe, table, None, model, context, cache, may_be_empty=True)
    except InputError as error:
        # Its subclasses take other arguments, and so do not survive pickling.
        raise InputError(str(error)) from None
