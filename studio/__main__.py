"""`python -m tuneloft` is the `tuneloft` command."""

from .cli import main

main()
