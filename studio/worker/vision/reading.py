"""Before the first step: a job's source of images, and the features of those that it will meet."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...data.images.marks import ImageSpan
from ...data.images.store import IMAGES, ImageStore
from ...protocol.job_folder import JobFolder
from ...recipe import Recipe
from ...units import GIB
from ..distributed import ranks
from ..model.memory import free_memory, out_of_memory_means
from ..reporting import progress_reporter, warn
from .feature_files import FeatureFiles
from .source import ImageSource, load_image_processor

STAGE = "Reading the images"


@contextmanager
def images_in(data: Path, recipe: Recipe, folder: JobFolder) -> Iterator[ImageSource | None]:
    """Those of a prepared folder, if it has any. Their features are removed on the way out."""
    if not (data / IMAGES).is_dir():
        yield None
        return
    kept = FeatureFiles(
        folder.path / "features",
        0 if recipe.train_vision else int(recipe.image_cache_gb * GIB),
        partial(warn, folder),
    )
    try:
        yield ImageSource(ImageStore(data / IMAGES).open, load_image_processor(data / "tokenizer"), kept)
    finally:
        kept.discard()


def read_once(
    source: ImageSource, model: Any, dtype: torch.dtype, spans: Iterable[ImageSpan], folder: JobFolder
) -> None:
    """In large groups, and with each rank taking its share. What has no room is read at each use."""
    distinct, report = list({span.id: span for span in spans}.values()), progress_reporter(folder)
    with out_of_memory_means(
        "The vision tower ran out of memory. Clone the run with a lower max_image_size."
    ):
        own = distinct[ranks.own() :: ranks.count()]
        kept = source.keep(model, dtype, own, lambda done, total: report(STAGE, done, total))
    print(f"The features of {sum(ranks.gather(kept)):,} of {len(distinct):,} images are kept.", flush=True)
    free_memory()
