"""Running sums down a ranking, in which ties are pooled so that row order does not matter."""

from typing import Any

from jaxuplift.arrays.linalg import module_of


def sums_from_the_top(score: Any, mass: Any) -> tuple[Any, Any]:
    """For each row, the mass of the rows that score higher, and of those that score no lower."""
    module = module_of(score, mass)
    order = module.argsort(-score)
    running = module.pad(module.cumsum(mass[order]), (1, 0))
    above, through = (
        running[module.searchsorted(-score[order], -score, side)] for side in ("left", "right")
    )
    return above, through
