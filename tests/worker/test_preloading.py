"""The fork server hides a failed import, and each job of the suite then takes 20 s longer."""

import sys

import pytest
from worker_jobs import ON_GPU, in_process


def loaded_modules():
    return set(sys.modules)


@pytest.mark.skipif(ON_GPU, reason="CUDA does not survive a fork")
def test_jobs_start_with_the_libraries_loaded():
    assert {"tests.support.preloaded", "unsloth", "tuneloft.worker.jobs.train"} <= in_process(loaded_modules)
