"""Arguments and options that several groups of commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
RecipeFile = Annotated[Path, Argument(metavar="RECIPE.yaml", help="What to train, and on what.")]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's id or name.")]
RunNames = Annotated[list[str], Argument(metavar="RUN...", help="Runs' ids or names.")]
Step = Annotated[int | None, Option(min=0, max=2**53, help="Use the checkpoint kept at this step.")]
