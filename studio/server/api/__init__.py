"""The JSON API. Each route parses, calls an operation in `service`, and shows the result."""
