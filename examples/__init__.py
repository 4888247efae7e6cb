"""Recipes that the wizard offers as presets. Each starts with two comments: a title, then a summary."""
