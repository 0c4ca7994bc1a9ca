"""Arithmetic on counts."""

import math


def divisors(number: int) -> list[int]:
    """All of them, rising."""
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def portion(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive pieces of `range(total)` that differ by at most one, the longer ones first."""
    size, longer = divmod(total, parts)
    return range(index * size + min(index, longer), (index + 1) * size + min(index + 1, longer))
