"""The job that fetches llama.cpp."""

from ..job_folder import FetchSpec, JobFolder
from ..llama_cpp import LlamaCpp, fetch_llama_cpp
from .reporting import progress_reporter


def run(spec: FetchSpec, folder: JobFolder) -> LlamaCpp:
    return fetch_llama_cpp(progress_reporter(folder))
