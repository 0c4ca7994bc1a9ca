"""Quantities as people read them."""


def size(count: float) -> str:
    """Bytes, to three or four figures."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.{0 if unit == 'B' or count >= 100 else 1 if count >= 10 else 2}f} {unit}"
        count /= 1024
    return f"{count:,.2f} TiB"


def rounded(count: float) -> str:
    """To three digits, as papers give tokens and parameters: 124M, 2.5B."""
    count = float(f"{count:.3g}")
    power = min(4, (len(f"{abs(count):.0f}") - 1) // 3)
    return f"{count / 1000**power:g}{('', 'K', 'M', 'B', 'T')[power]}"


def scientific(count: float) -> str:
    """To three digits, as papers give FLOPs: 3.14e23."""
    digits, power = f"{count:.2e}".split("e")
    return f"{float(digits):g}e{int(power)}" if count else "0"
