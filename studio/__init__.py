"""Tuneloft: a local web studio for fine-tuning language models."""

__version__ = "0.1.0"
