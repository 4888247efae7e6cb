"""The import job in its own process, the Hub through a local stand-in, and what each module may import."""

import io
import json
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import CASES, exchange, table_of
from hub_server import FINE_GRAINED, READER, serve_hub
from pictures import mark, picture, zipped

from tuneloft.data.table import TableFolder
from tuneloft.home import Home
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import ImportSpec

CARD = """---
configs:
- config_name: chat
  data_files: [{split: train, path: chat.parquet}]
- config_name: codes
  data_files: [{split: train, path: codes-*.csv}, {split: test, path: test.csv}]
- config_name: ten
  data_files: [{split: train, path: ten-*.csv}, {split: test, path: test.csv}]
---
"""
CHATS = [exchange("Hi", "Hello"), exchange("Bye", "So long")]


def hub_files():
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(CHATS), parquet)
    return {
        "README.md": CARD.encode(),
        "chat.parquet": parquet.getvalue(),
        "codes-1.csv": b"q,a\nPad 7,007\n",
        "codes-2.csv": b"q,a\nNothing?,None\n",
        "test.csv": b"q,a\nHalf?,0.50\n",
        "ten-1.csv": b"q,a\n" + b"".join(b"Q,%d\n" % n for n in range(1, 7)),
        "ten-2.csv": b"q,a\n" + b"".join(b"Q,%d\n" % n for n in range(7, 11)),
    }


@pytest.fixture
def hub():
    with serve_hub() as hub:
        hub.add("org/open", hub_files())
        hub.add("org/gated", hub_files(), gated=True)
        yield hub


@pytest.fixture
def environment(hub, tmp_path):
    return hub.environment(tmp_path)


def run_import(tmp_path, environment, **source):
    folder = JobFolder(tmp_path / "job")
    folder.write_spec(ImportSpec(table=tmp_path / "table", **source))
    subprocess.run([sys.executable, "-m", "tuneloft.worker", folder.path], env=environment, check=False)
    return [event for event, _ in folder.read()]


def run_python(script, *arguments, environment=None):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def test_the_import_job_reports_progress_and_can_be_run_again(tmp_path, environment):
    left_by_a_kill = tmp_path / ".table.0123abcd.partial"
    left_by_a_kill.mkdir()
    events = run_import(tmp_path, environment, file=CASES / "instructions_sheet.xlsx")
    assert (events[0].kind, events[-1].kind) == ("progress", "finished")
    assert events[-1].data["result"]["rows"] == 4
    assert not left_by_a_kill.exists()
    assert run_import(tmp_path, environment, file=tmp_path / "deleted.xlsx")[-1].data == events[-1].data


def test_a_gated_dataset_is_read_with_the_saved_token(tmp_path, environment):
    (tmp_path / "home").mkdir()
    Home(tmp_path / "home", tmp_path).save_hub_token(READER)
    events = run_import(tmp_path, environment, hub_id="org/gated", hub_config="chat")
    assert events[-1].kind == "finished", events[-1].data
    assert [row.cells for row in TableFolder(tmp_path / "table")] == CHATS


HUB_SCRIPT = """
import json, os, pathlib, sys
sys.modules["torch"] = None
from tuneloft.data import limits
from tuneloft.data.importing import import_hub
from tuneloft.data.table import TableFolder
from tuneloft.errors import InputError

results = {}
for name, (source, settings) in json.loads(sys.argv[2]).items():
    folder = pathlib.Path(sys.argv[1], str(len(results)))
    os.environ["HF_TOKEN"] = settings.get("token", "")
    limits.MAX_UPLOAD_BYTES = settings.get("limit", 2**30)
    try:
        import_hub(*source, folder, revision=settings.get("revision"))
        assert all(path.is_file() for path in folder.iterdir())
        results[name] = {row.number: row.cells.get("a", row.cells) for row in TableFolder(folder)}
    except InputError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


def places(first, last):
    return {str(n): str(n) for n in range(first, last + 1)}


SLICES = {
    "train[:3]": places(1, 3),
    "train[4:8]": places(5, 8),
    "train[8:]": places(9, 10),
    "train[:1000]": places(1, 10),
    "train[-2:]": places(9, 10),
    "train[:-7]": places(1, 3),
    "train[20%:50%]": places(3, 5),
    "train[:2] + test": {**places(1, 2), "3": "0.50"},
}
REFUSALS = {
    ("org/open", "codes", "dev", ""): "`dataset_split` to one of: train, test",
    ("org/open", None, None, ""): "'chat', 'codes', 'ten'.*`dataset_config`",
    ("org/open", "ten", "train[50:]", ""): "has no rows in train",
    ("org/open", "ten", "train[5]", ""): "Write it like train, train",
    ("org/open", "ten", "train[:200%]", ""): "Write it like train, train",
    ("org/gated", "ten", None, ""): "Accept its terms",
    ("org/gated", "ten", None, FINE_GRAINED): "may not read gated repositories",
    ("org/open", "ten", None, "hf_revoked"): "does not accept the token",
    ("org/absent", None, None, ""): "Check the spelling",
}


def test_hub_configs_splits_slices_commits_and_refusals(tmp_path, hub, environment):
    repository = hub.add("org/mended", {"train.csv": b"q,a\nQ,old\n"})
    first = repository.head
    repository.commit({"train.csv": b"q,a\nQ,new\n"})
    hub.add("org/large", {"train.csv": b"q,a\n" + b"Q,A\n" * 500})
    cases = {
        "train": (("org/open", "codes", None), {}),
        "test": (("org/open", "codes", "test"), {}),
        "parquet": (("org/open", "chat", "train[1:]"), {}),
        "old": (("org/mended", None, None), {"revision": first}),
        "new": (("org/mended", None, None), {"revision": repository.head}),
        "too large": (("org/large", None, None), {"limit": 1000}),
        "its start": (("org/large", None, "train[:2]"), {"limit": 1000}),
        **{split: (("org/open", "ten", split), {}) for split in SLICES},
        **{str(case): (case[:3], {"token": case[3]}) for case in REFUSALS},
    }

    results = run_python(HUB_SCRIPT, tmp_path, json.dumps(cases), environment=environment)

    assert (results["train"], results["test"]) == ({"1": "007", "2": "None"}, {"1": "0.50"})
    assert results["parquet"] == {"2": CHATS[1]}
    assert (results["old"], results["new"]) == ({"1": "old"}, {"1": "new"})
    assert "a split such as train[:100000]" in results["too large"]
    assert results["its start"] == {"1": "A", "2": "A"}
    assert {split: results[split] for split in SLICES} == SLICES
    for case, words in REFUSALS.items():
        assert re.search(words, str(results[str(case)]), re.DOTALL), case


HUB_IMAGES_SCRIPT = """
import json, pathlib, sys
sys.modules["torch"] = None
from tuneloft.data.examples.mapper import Mapper, Mapping
from tuneloft.data.importing import import_hub
from tuneloft.data.table import TableFolder

results = {}
for name in sys.argv[2:]:
    import_hub(f"org/{name}", None, None, folder := pathlib.Path(sys.argv[1], name))
    rows = Mapper(TableFolder(folder), Mapping(prompt="?"))
    results[name] = [getattr(r, "reason", 0) or [t["content"] for t in r.data["messages"]] for r in rows]
print(json.dumps(results))
"""


def test_hub_images_in_parquet_in_folders_and_in_a_zip(tmp_path, hub, environment):
    cat, dog, parquet = picture(1), picture(2), io.BytesIO()
    (secret := tmp_path / "secret.png").write_bytes(picture(3))
    images = [
        {"bytes": cat, "path": None},
        {"bytes": dog, "path": None},
        {"bytes": None, "path": str(secret)},
    ]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"image": images, "label": [0, 1, 1]}, metadata=metadata), parquet)
    files = {"cat/1.png": cat, "dog/2.png": dog}
    named = "file_name,label\ncat/1.png,cat\ndog/2.png,dog\n"
    hub.add("org/parquet", {"train.parquet": parquet.getvalue()})
    hub.add("org/folders", files)
    hub.add("org/zip", {"train.zip": zipped(files | {"metadata.csv": named})})

    results = run_python(HUB_IMAGES_SCRIPT, tmp_path, "parquet", "folders", "zip", environment=environment)

    assert "lies outside the upload" in results["parquet"].pop()
    assert list(results.values()) == [[[mark(cat) + "?", "cat"], [mark(dog) + "?", "dog"]]] * 3


LIGHT_SCRIPT = """
import json, pathlib, sys
from tuneloft.data import importing, limits, samples, table
from tuneloft.data.audit import report
from tuneloft.data.examples import mapping, previews
previews.preview(table.TableFolder(pathlib.Path(sys.argv[1])), mapping.Mapping())
heavy = {"numpy", "pyarrow", "openpyxl", "datasets", "tokenizers", "transformers", "torch"}
print(json.dumps(sorted(heavy & sys.modules.keys())))
"""


def test_what_the_server_uses_imports_nothing_heavy(tmp_path):
    assert run_python(LIGHT_SCRIPT, table_of(tmp_path, CHATS).path) == []
