"""Tuneloft: a local web studio for fine-tuning language models."""

from . import _moved as _moved

__version__ = "0.1.0"
