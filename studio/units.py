"""Sizes and times in words, the same on pages and in the terminal."""

GIB = 2**30


def size(byte_count: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if byte_count >= 2**power:
            units = byte_count / 2**power
            return f"{units:.{0 if units >= 100 else 1}f} {unit}"
    return f"{max(byte_count / 1024, 1):.0f} KiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 60:
        return f"{minutes} min"
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes / 60 / 24:.0f} days"
