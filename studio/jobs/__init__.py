"""The queue: starts workers and follows what they report."""
