"""Numbers and tables as people write them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

LINE_WIDTH = 90
_PLAIN_RANGE = (1e-6, 1e15)  # beyond it, a run of zeros is harder to read than an exponent


def number(value: Any, digits: int = 4) -> str:
    """So many significant digits, but never fewer than the whole part has: 12,050 or 0.0123."""
    value = float(value)
    if not _PLAIN_RANGE[0] <= abs(value) < _PLAIN_RANGE[1]:
        return f"{value + 0:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def gap_line(gap: Any, strength: Any) -> str:
    size = f"{number(gap, 2)} (root mean square)"
    return f"  policy gap: {size}, {strength:,.1f} standard errors from zero"


def aligned(columns: Mapping[str, Sequence[Any]], most: int | None = None) -> str:
    """A table under its column names, with numbers flush right and text flush left."""

    def column(name: str, values: Sequence[Any]) -> list[str]:
        numeric = all(isinstance(value, float) for value in values)
        cells = [name.replace("_", " "), *(number(v) if numeric else str(v) for v in values[:most])]
        width = max(map(len, cells))
        return [cell.rjust(width) if numeric else cell.ljust(width) for cell in cells]

    lines = zip(*(column(*item) for item in columns.items()), strict=True)
    rows = len(next(iter(columns.values())))
    rest = [f"... and {rows - most:,} more"] if most is not None and rows > most else []
    return "\n".join([*("  ".join(line).rstrip() for line in lines), *rest])
