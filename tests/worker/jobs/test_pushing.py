"""Pushing with the real Hub client, to a Hub on loopback."""

import json
import subprocess
import sys

import pytest
from hub_server import READER, WRITER, Refusal, serve_hub

from tuneloft.files import bytes_in
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.results import REPORT_FILE, ExportReport
from tuneloft.protocol.specs import PushSpec

FILES = {
    "README.md": b"---\ntags: [tuneloft]\n---\n# Adapter\n",
    "adapter_config.json": b'{"base_model_name_or_path": "/home/ada/models/base", "revision": null}',
    "adapter_model.safetensors": bytes(range(256)) * 100,
}


@pytest.fixture
def hub():
    with serve_hub() as hub:
        yield hub


def pushed(hub):
    return hub.repositories["ada/model"].files if hub.repositories else {}


@pytest.fixture
def export(tmp_path):
    folder = JobFolder(tmp_path / "export")
    folder.result.mkdir(parents=True)
    for name, content in FILES.items():
        (folder.result / name).write_bytes(content)
    report = ExportReport(format="adapter", verified=True, checks=[], size_bytes=bytes_in(folder.result))
    (folder.path / REPORT_FILE).write_text(report.model_dump_json())
    return folder


@pytest.fixture
def push(hub, export, tmp_path):
    def push(repo="ada/model", token=WRITER, **options):
        folder = JobFolder(tmp_path / "push")
        folder.write_spec(PushSpec(export=export.path, repo=repo, **options))
        with folder.log.open("w") as log:
            command = [sys.executable, "-m", "tuneloft.worker", folder.path]
            subprocess.run(command, env=hub.environment(tmp_path, token), stdout=log, stderr=log)
        written = [path.read_bytes() for path in folder.path.iterdir()]
        assert not any(WRITER.encode() in content for content in (*written, *pushed(hub).values()))
        return list(folder.read())[-1][0].data

    return push


def test_a_push_is_private_and_whole_and_names_no_local_path(hub, push):
    assert push() == {"result": {"url": f"{hub.address}/ada/model", "private": True}}

    assert hub.repositories["ada/model"].private is True
    assert json.loads(pushed(hub)["adapter_config.json"])["base_model_name_or_path"] == "base"
    assert pushed(hub) == FILES | {"adapter_config.json": pushed(hub)["adapter_config.json"]}


def test_a_push_is_public_only_when_asked(hub, push):
    assert push(private=False)["result"]["private"] is hub.repositories["ada/model"].private is False


@pytest.mark.parametrize(
    ("existing", "token", "cause"),
    [
        ({"files": {}}, WRITER, "is public"),
        ({"files": {"model.safetensors": b""}, "private": True}, WRITER, "of another model"),
        ({"files": {}, "private": True}, READER, "write access"),
        (None, READER, "write access"),
        (None, "hf_revoked", "does not accept the token"),
    ],
)
def test_nothing_is_sent_to_the_wrong_repository(hub, push, existing, token, cause):
    if existing:
        hub.add("ada/model", **existing)

    ending = push(token=token)

    assert cause in ending["message"]
    assert ending["bad_input"]
    assert not hub.large_files
    assert "README.md" not in pushed(hub)


def test_a_token_that_the_hub_quotes_is_not_repeated(hub, push):
    hub.outage = Refusal(400, f"Bad header: Bearer {WRITER}")

    assert "Bearer [token]" in push()["message"]


def fail_a_check(export):
    report = export.path / REPORT_FILE
    report.write_text(report.read_text().replace('"verified":true', '"verified":false'))


def lose_a_file(export):
    (export.result / "adapter_model.safetensors").unlink()


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        (fail_a_check, {}, "passed its checks"),
        (lose_a_file, {}, "have changed"),
        (None, {"repo": "ada/../model"}, "not a repository name"),
        (None, {"token": ""}, "needs a Hub token"),
    ],
)
def test_a_push_that_cannot_be_right_never_reaches_the_hub(hub, export, push, damage, options, cause):
    if damage:
        damage(export)

    assert cause in push(**options)["message"]
    assert hub.requests == []
