"""The `tuneloft` command: a module for each group of commands."""
