"""Alembic migrations for the studio's database."""
