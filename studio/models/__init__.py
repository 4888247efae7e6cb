"""Base models: the suggested list, finding one, and its shape."""
