"""The Python API. Importing it loads next to nothing: the rest waits for the first `Studio()`."""

from .studio import Studio, StudioRun

__all__ = ["Studio", "StudioRun"]
