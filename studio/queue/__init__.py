"""Starts workers, and follows what they report. Start at `dispatcher.py`."""
