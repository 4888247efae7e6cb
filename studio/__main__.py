"""`python -m tuneloft` is the `tuneloft` command."""

from .cli.program import main

main()
