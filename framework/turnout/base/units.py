"""Quantities as people read them."""


def size(count: float) -> str:
    """Bytes, to three or four figures."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.{0 if unit == 'B' or count >= 100 else 1 if count >= 10 else 2}f} {unit}"
        count /= 1024
    return f"{count:,.2f} TiB"
