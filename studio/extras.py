"""The packages that are installed only on request. install.sh has the same list."""


def how_to_install(extra: str) -> str:
    return f"Quit the studio and run `install.sh --with {extra}` to add it."
