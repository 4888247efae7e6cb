"""A text of any length is tokenised in little memory, to the ids that it has as a whole."""

import json
import random
import subprocess
import sys

import pytest
from data_helpers import load_tokenizer, save
from studio_process import environment_for

from tuneloft.data.audit.report import finding_rows
from tuneloft.data.importing import import_file
from tuneloft.data.tokens.codec import Codec
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.results import Prepared
from tuneloft.protocol.specs import PrepareSpec
from tuneloft.recipe import Recipe

JAPANESE = [chr(code) for code in (*range(0x3041, 0x3094), *range(0x4E00, 0x5200))]
# A child's peak starts at its parent's size, so a small process starts the worker.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "tuneloft.worker", sys.argv[1]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_a_text_read_in_chunks_has_the_ids_of_the_whole(smol):
    words = ["the", " heron", "\n\n", "   ", "2048", "🍑", "é", "'s", *JAPANESE[:5]]
    text, tokenizer = "".join(random.Random(0).choices(words, k=100_000)), load_tokenizer(smol)
    chunks = list(Codec(tokenizer).chunks(text))
    assert len(chunks) > 3
    assert "".join(stretch for stretch, _ in chunks) == text
    assert [id for _, ids in chunks for id in ids] == tokenizer.encode(text)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has another unit")
def test_a_row_of_eight_million_characters_is_audited_in_under_600_mb(smol, tmp_path):
    long = "".join(random.Random(0).choices(JAPANESE, k=7_900_000))
    rows = [{"prompt": long, "completion": "はい"}, {"prompt": "Hello", "completion": "Good day"}]
    import_file(
        save(tmp_path, "rows.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)),
        tmp_path / "table",
    )
    folder = JobFolder(tmp_path / "job")
    folder.path.mkdir()
    recipe = Recipe(model=str(smol), dataset="rows.jsonl")
    folder.write_spec(PrepareSpec(recipe=recipe, table=tmp_path / "table", for_training=False))

    command = [sys.executable, "-c", MEASURE, folder.path]
    kilobytes = int(subprocess.check_output(command, env=environment_for(tmp_path / "home")).split()[-1])

    assert kilobytes * 1024 < 600e6
    audit = Prepared.model_validate_json(folder.prepared.read_bytes()).audit
    assert (audit.train_rows, [row.row for row in finding_rows(folder.data, "lost")]) == (1, [1])
    assert audit.longest > 7_900_000
    assert any("Shorten such rows" in note for note in audit.notes)
