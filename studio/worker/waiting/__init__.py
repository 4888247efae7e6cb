"""A worker that is started before its job is known."""
