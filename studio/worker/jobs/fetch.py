"""The job that fetches llama.cpp."""

from ...models.llama_cpp import LlamaCpp, fetch_llama_cpp
from ...protocol.job_folder import JobFolder
from ...protocol.specs import FetchSpec
from ..reporting import progress_reporter


def run(spec: FetchSpec, folder: JobFolder) -> LlamaCpp:
    return fetch_llama_cpp(progress_reporter(folder))
