"""Arithmetic on counts."""

import math


def divisors(number: int) -> list[int]:
    """All of them, rising."""
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})
