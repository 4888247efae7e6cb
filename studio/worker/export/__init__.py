"""Merging, converting and checking what is downloaded."""
