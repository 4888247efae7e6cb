"""Tuneloft: a local web studio for fine-tuning language models."""

from . import _moved as _moved
from .client import Studio as Studio
from .client import StudioRun as StudioRun

__version__ = "0.1.0"
