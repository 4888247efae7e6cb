"""A teacher writes a dataset: what it is asked, how, and what is kept of its replies."""
