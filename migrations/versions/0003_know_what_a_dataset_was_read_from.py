"""Keep a Hub dataset's commit, and mark the datasets that may hold another file's rows."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# 0.1.0 took a file's id at once and read its rows later. If the file was overwritten in between and added
# again, two ids have one path and the same rows.
MARK_TWINS = """
WITH imported AS (
    SELECT id, source, json_extract("table", '$.checksum') AS checksum
    FROM dataset WHERE NOT from_hub AND json_valid("table")
)
UPDATE dataset SET caveat = :caveat WHERE id IN (
    SELECT one.id FROM imported one JOIN imported other USING (source, checksum) WHERE one.id != other.id
)
"""
CAVEAT = (
    "Two versions of this file were added, and both gave the same rows: it may have been overwritten before "
    "an older Tuneloft read it. Check the rows, or add the file again, which gives a new dataset."
)


def upgrade():
    op.add_column("dataset", sa.Column("hub_revision", sa.String(), nullable=True))
    op.add_column("dataset", sa.Column("caveat", sa.String(), nullable=True))
    op.execute(sa.text(MARK_TWINS).bindparams(caveat=CAVEAT))
