"""Write the migration that takes the newest revision to the tables as they are now."""

import sys
import tempfile
from pathlib import Path

from alembic import command, config
from sqlalchemy import create_engine

from ..store import tables  # noqa: F401

folder = Path(__file__).parent
settings = config.Config()
settings.set_main_option("script_location", str(folder))
with tempfile.TemporaryDirectory() as scratch, create_engine(f"sqlite:///{scratch}/db").begin() as connection:
    settings.attributes["connection"] = connection
    command.upgrade(settings, "head")
    # Revisions are numbered, so that the newest is known without loading Alembic.
    number = len(list(folder.glob("versions/[0-9]*.py"))) + 1
    command.revision(settings, message=sys.argv[1], autogenerate=True, rev_id=f"{number:04}")
