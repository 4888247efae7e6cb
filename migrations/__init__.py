"""Alembic migrations, applied whenever the database is opened.

After changing `studio/store/tables.py`, run `python -m tuneloft.migrations "What changed"`,
and read the file that it writes.
"""
