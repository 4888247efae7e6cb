"""Loading a model and its adapter, and running it."""
