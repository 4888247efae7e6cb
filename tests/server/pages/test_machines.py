"""GPUs and clusters on the pages. Slurm is real, on loopback; the cards and the workers are stand-ins."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import stand_ins
from browsing import finish_scripted, go_on, press, start_scripted
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from studio_process import StudioProcess

from tuneloft.hardware.device import Device
from tuneloft.home import Home
from tuneloft.queue import devices
from tuneloft.server.app import create_app
from tuneloft.store.database import Store

LOCAL_SLURM = Path(__file__).parents[3] / "scripts" / "local-slurm"
GIB = 2**30


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a line of shell where Slurm is set up, and gives its output."""
    if not shutil.which("sbatch") and "TEST_TOOLS" not in os.environ:
        pytest.skip("needs slurm-wlm and munge")
    folder = tmp_path_factory.mktemp("slurm")

    def run(line):
        return subprocess.check_output(line, shell=True, env=os.environ | run.setting, cwd=folder, text=True)

    run.setting = {"SLURM_CONF": str(folder / "slurm.conf")}
    with subprocess.Popen([LOCAL_SLURM, folder], stdout=subprocess.PIPE, text=True) as daemons:
        try:
            assert "ready" in daemons.stdout.readline()
            yield run
        finally:
            daemons.terminate()


@pytest.fixture(scope="module")
def studio(slurm, tmp_path_factory):
    with StudioProcess(
        tmp_path_factory.mktemp("home"), command=stand_ins.COMMAND, environment=slurm.setting
    ) as studio:
        yield studio


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_slurm_job_is_set_up_cancelled_requeued_and_followed_to_its_end(page, studio, slurm):
    def take_the_cluster():
        return slurm("sbatch --parsable --partition=urgent --nodes=2 --exclusive --wrap='sleep 600'")

    page.goto(f"/runs/{finish_scripted(studio, {'hold_at': 7})}")
    press(page, "Clone")
    page.get_by_text("Several GPUs, or a cluster").click()
    expect(page.get_by_label("Partition")).to_be_hidden()
    page.get_by_label("Target", exact=True).select_option("slurm")
    page.get_by_label("Partition").fill("main")
    expect(page.get_by_label("Volume claim")).to_be_hidden()
    page.get_by_text("Advanced").click()
    page.fill("#max_steps", "10")
    go_on(page, "review")
    rival = take_the_cluster()
    press(page, "Start training")
    state = page.locator("#cluster .badge")
    expect(state).to_contain_text("PENDING")

    press(page, "Stop")
    expect(page).to_have_title(re.compile("^Stopped"))
    slurm(f"scancel {rival}")
    assert "CANCELLED" in slurm("squeue --noheader --states=all --partition=main --format=%T")
    press(page, "Resume")
    expect(page).to_have_title(re.compile("^70%"))
    expect(state).to_contain_text("RUNNING")

    rival = take_the_cluster()
    expect(state).to_contain_text("PENDING")
    slurm(f"scancel {rival}")
    expect(page.locator("[data-chart=loss] .reading")).to_have_text("Step 10: loss 0.1")
    expect(page).to_have_title(re.compile("^Finished"))
    expect(page.locator("#log")).to_contain_text("Training from step 7")


@pytest.mark.slow
def test_the_page_has_the_command_that_submits_a_job_by_hand(page, studio, slurm):
    page.goto(f"/runs/{start_scripted(studio, cluster={'target': 'slurm', 'by_hand': True})}")
    slurm(page.locator("#command").text_content())
    expect(page).to_have_title(re.compile("^Finished"))


def test_each_card_shows_its_memory_and_load_afresh(tmp_path, monkeypatch):
    sizes = {"total_bytes": 80 * GIB, "free_bytes": 20 * GIB}
    nvidia = Device(kind="cuda", name="H100", index=0, capability=(9, 0), busy_percent=93, **sizes)
    amd = Device(kind="rocm", name="Radeon 8060S", index=0, architecture="gfx1151", shares_ram=True, **sizes)
    monkeypatch.setattr(devices.detect, "gpus", lambda: [nvidia, amd])
    monkeypatch.setattr(devices, "pool", lambda: {"0": nvidia})
    home = Home(tmp_path, tmp_path / "jobs")
    headers = {"Authorization": f"Bearer {home.access_token()}"}
    client = TestClient(create_app(Store(home)), "http://localhost", headers=headers)

    first, second, _ = client.get("/hardware").text.split("<section")[1:]
    assert all(words in first for words in ("GPU 0: H100", "9.0", "60.0 GiB of 80.0 GiB", "93%", "Free for"))
    assert all(words in second for words in ("gfx1151", "shared with the CPU", "does not use this card"))
    nvidia.free_bytes = 70 * GIB
    assert "10.0 GiB of 80.0 GiB" in client.get("/hardware").text
