"""The prepare job against a Hub on loopback: downloads, gated models, refusals, and no Hub at all."""

import subprocess
import sys
import time

import pytest
from hub_server import FINE_GRAINED, NOT_LET_IN, READER, Refusal, etag, serve_hub

from tuneloft.data.importing import import_file
from tuneloft.errors import InputError
from tuneloft.models.snapshots import find_model
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import PrepareSpec
from tuneloft.recipe import Recipe

pytestmark = pytest.mark.slow
WEIGHTS = "model.safetensors"


@pytest.fixture
def hub():
    with serve_hub() as hub:
        yield hub


@pytest.fixture
def repository(hub, tiny_model):
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    return hub.add("org/gated", files, gated=True, tags=["base_model:quantized:org/original"])


@pytest.fixture
def start(tmp_path, hub, repository):
    (tmp_path / "rows.csv").write_text("question,answer\nOne?,Yes\nTwo?,No\n")
    import_file(tmp_path / "rows.csv", tmp_path / "table")

    def start(model="org/gated", token=READER, for_training=True, job="job", **settings):
        folder = JobFolder(tmp_path / job)
        recipe = Recipe(model=model, dataset="rows.csv", **settings)
        folder.write_spec(PrepareSpec(recipe=recipe, table=tmp_path / "table", for_training=for_training))
        folder.events.unlink(missing_ok=True)
        command = [sys.executable, "-m", "tuneloft.worker", folder.path]
        return folder, subprocess.Popen(command, env=hub.environment(tmp_path, token))

    return start


@pytest.fixture
def prepare(start):
    def run(**settings):
        folder, worker = start(**settings)
        worker.wait()
        return [event.data for event, _ in folder.read()]

    return run


def partial_files(tmp_path, repository):
    """Of the weights: the small files come and go before them."""
    return list(tmp_path.glob(f"hub/**/{etag(repository.files[WEIGHTS])}*.incomplete"))


def wait_for_the_download(folder, worker):
    while not any(event.data.get("stage") == "Downloading org/gated" for event, _ in folder.read()):
        assert worker.poll() is None
        time.sleep(0.05)


def test_weights_come_only_for_a_run_that_fits_and_are_then_used_without_the_hub(prepare, hub, repository):
    assert prepare(for_training=False)[-1]["result"]["model"]["commit"] == repository.head
    assert "without your memory limit" in prepare(memory_limit_gb=0.1)[-1]["message"]
    assert hub.downloads(WEIGHTS) == 0

    online = prepare()[-1]["result"]
    assert hub.downloads(WEIGHTS) == 1

    offline = prepare(token="hf_revoked")[-1]["result"]
    hub.outage = Refusal(503, "Service Unavailable")
    assert prepare()[-1]["result"]["model"] == offline["model"]
    assert offline["model"] == online["model"]
    assert "Hub was not reached" in offline["plan"]["notes"][-1]["text"]


@pytest.mark.parametrize(
    ("token", "advice"),
    [
        ("", "Accept its licence at http://127.0.0.1"),
        (NOT_LET_IN, "this token's account has not been let in"),
        (FINE_GRAINED, "this fine-grained token may not read gated repositories"),
        ("hf_revoked", "The Hub does not accept the token"),
    ],
)
def test_a_refusal_names_its_own_cause(prepare, token, advice):
    ending = prepare(token=token)[-1]

    assert ending["bad_input"]
    assert advice in ending["message"]
    assert "connection" not in ending["message"]


def test_a_token_that_loses_its_right_before_the_weights_come_is_not_blamed_on_the_connection(prepare):
    prepare(for_training=False)

    assert "fine-grained token" in prepare(token=FINE_GRAINED)[-1]["message"]


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (Refusal(403, "Access to this resource is disabled."), "The Hub has disabled org/gated"),
        (Refusal(403, "Blocked"), "no proxy blocks the Hub"),
        (Refusal(429, "Too Many Requests"), "a Hub token raises the limit"),
        (Refusal(500, "Internal Error"), "(status 500), and it has not been downloaded before"),
    ],
)
def test_the_hubs_other_answers_are_told_apart(prepare, hub, refusal, advice):
    hub.outage = refusal

    assert advice in prepare()[-1]["message"]


def test_a_stopped_download_leaves_no_partial_file(tmp_path, start, hub, repository):
    hub.flowing.clear()
    folder, worker = start()
    wait_for_the_download(folder, worker)
    while not partial_files(tmp_path, repository):
        time.sleep(0.05)

    worker.terminate()
    worker.wait()

    *_, (progress, _), (ending, _) = folder.read()
    assert (progress.data["total"], ending.kind) == (len(repository.files[WEIGHTS]), "stopped")
    assert partial_files(tmp_path, repository) == []


def test_the_next_download_removes_what_a_killed_one_left_and_not_what_another_is_writing(
    tmp_path, start, hub, repository
):
    hub.flowing.clear()
    _, killed = start()
    while not (left := partial_files(tmp_path, repository)):
        time.sleep(0.05)
    killed.kill()
    killed.wait()
    _, first = start()
    while not (written := set(partial_files(tmp_path, repository)) - set(left)):
        time.sleep(0.05)
    folder, second = start(job="second")
    wait_for_the_download(folder, second)

    assert set(partial_files(tmp_path, repository)) == written
    hub.flowing.set()
    assert (first.wait(), second.wait()) == (0, 0)


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"model-Q4_K_M.gguf": b"GGUF"}, "is in GGUF"),
        (
            {"config.json": b'{"quantization_config": {"quant_method": "awq"}}', "model.safetensors": b"0"},
            "AWQ",
        ),
    ],
)
def test_a_repo_that_cannot_be_trained_is_refused_with_its_original(prepare, hub, repository, files, advice):
    repository.commit(files)
    ending = prepare()[-1]

    assert ending["bad_input"]
    assert advice in ending["message"]
    assert "the model that it was made from, org/original" in ending["message"]
    assert hub.downloads(WEIGHTS) == 0


def test_an_encoder_is_refused_even_if_its_config_names_no_class(prepare, hub, repository):
    repository.files["config.json"] = b'{"model_type": "bert"}'

    assert "a bert encoder" in prepare()[-1]["message"]
    assert hub.downloads(WEIGHTS) == 0


@pytest.mark.parametrize("token", ["", READER])
def test_an_unknown_id_says_to_check_the_spelling(prepare, token):
    assert "Check the spelling" in prepare(model="org/misspelt", token=token)[-1]["message"]


def test_a_path_that_is_no_model_is_refused_without_asking_the_hub(tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        find_model(str(tmp_path))
    with pytest.raises(InputError, match="There is no folder"):
        find_model(str(tmp_path / ("missing" * 100)))
