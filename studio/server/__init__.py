"""Pages, the JSON API and event streams."""
