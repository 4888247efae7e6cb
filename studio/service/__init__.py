"""The operations that pages, routes and commands call."""
