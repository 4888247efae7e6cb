"""The record: SQLite tables and the files beside them."""
