"""Numbers and tables as text or HTML, and the progress bar."""

import html
import math
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from jaxuplift.numerics.tracing import is_transformed

LINE_WIDTH = 90
_DISPLAYED_ROWS = 60  # in a notebook, as in pandas
_NO_FORMULAS = 'class="tex2jax_ignore mathjax_ignore"'  # or else $5 to $9 is set as one
_AS_GOOD_AS_EXACT = 1e4  # standard errors from zero. Exact rates have a stand-in above this
_PLAIN_RANGE = (1e-6, 1e15)  # beyond it, a run of zeros is harder to read than an exponent


def number(value: Any, digits: int = 4) -> str:
    """So many significant digits, but never fewer than the whole part has: 12,050 or 0.0123."""
    value = float(value)
    if not _PLAIN_RANGE[0] <= abs(value) < _PLAIN_RANGE[1]:
        return f"{value + 0:.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def figures(values: Any, digits: int, fewest_decimals: int = 0, sign: str = "") -> list[str]:
    """A few numbers with the same decimals, which give the largest so many significant digits."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0)
    if largest and not _PLAIN_RANGE[0] <= largest < _PLAIN_RANGE[1]:
        return [f"{value:{sign}.{digits}g}" for value in values]
    decimals = max(fewest_decimals, digits - 1 - math.floor(math.log10(largest)) if largest else 0)
    return [f"{value:{sign}z,.{decimals}f}" for value in values]


def gap_line(gap: Any, strength: Any) -> str:
    size = f"{number(gap, 2)} (root mean square)"
    if strength >= _AS_GOOD_AS_EXACT:
        return f"  policy gap: {size}, with next to no noise"
    return f"  policy gap: {size}, {strength:,.1f} standard errors from zero"


def _written(columns: Mapping[str, Sequence[Any]], most: int | None) -> tuple[list[Any], list[str]]:
    """Each column's name and texts, with whether they are numbers, and any note of the rest."""
    written = []
    for name, values in columns.items():
        numeric = all(isinstance(value, float) for value in values)
        cells = [number(value) if numeric else str(value) for value in values[:most]]
        written.append(([name, *cells], numeric))
    left = 0 if most is None else len(next(iter(columns.values()), ())) - most
    return written, [f"... and {left:,} more"] * (left > 0)


def aligned(columns: Mapping[str, Sequence[Any]], most: int | None = None) -> str:
    """A table under its column names, with numbers flush right and text flush left."""

    def padded(cells: list[str], numeric: bool) -> list[str]:
        width = max(map(len, cells))
        return [cell.rjust(width) if numeric else cell.ljust(width) for cell in cells]

    written, rest = _written(columns, most)
    lines = zip(*(padded(*column) for column in written), strict=True)
    return "\n".join([*("  ".join(line).rstrip() for line in lines), *rest])


def html_table(columns: Mapping[str, Sequence[Any]], *notes: str) -> str:
    """The same for a notebook, with notes below it."""
    written, rest = _written(columns, _DISPLAYED_ROWS)

    def row(i: int, tag: str) -> str:
        cells = (
            f'<{tag} style="text-align: {"right" if numeric else "left"}">'
            f"{html.escape(texts[i])}</{tag}>"
            for texts, numeric in written
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(row(i, "td") for i in range(1, len(written[0][0]) if written else 0))
    table = f"<table {_NO_FORMULAS}><thead>{row(0, 'th')}</thead><tbody>{body}</tbody></table>"
    return table + html_text(*rest, *notes)


def html_text(*paragraphs: str) -> str:
    return "".join(f"<p {_NO_FORMULAS}>{html.escape(text.strip())}</p>" for text in paragraphs)


class _Bar(tqdm):
    """tqdm's own would start a thread, and its lock would fix multiprocessing's start method."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def progress_bar(shown: bool, name: str, **options: Any) -> tqdm:
    # A notebook's output is no terminal, but somebody is watching it.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    watched = hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())
    shown = shown and watched and not is_transformed(())
    return _Bar(desc=name, disable=not shown, delay=5, leave=False, **options)
