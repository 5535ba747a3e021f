"""A quick look for a bend, for the answers that take a dose to act in a straight line."""

import numpy as np
from scipy import special

from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import mean, ratio, unit_columns
from jaxuplift.stages.own_effects import OwnEffects

_CHANCE = 0.01  # a note that is printed unasked must seldom be there by chance
_ALIKE = 0.05  # of the doses' size: a bow that is smaller means that there was one dose


def bow(doses: np.ndarray, weight: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """What a line in the doses, and any other columns, leave of a saturating curve in them."""
    curve = ratio(doses, np.abs(doses) + mean(np.abs(doses), weight))
    root = np.sqrt(weight)
    lines = unit_columns(np.column_stack([doses, *others]), weight)
    left = curve - lines @ np.linalg.lstsq(root[:, None] * lines, root * curve)[0]
    return left * (weight @ left**2 > _ALIKE**2 * (weight @ curve**2))


def is_clear(value: float, std_error: float, freedom: float) -> bool:
    return bool(value and 2 * special.stdtr(freedom, -abs(ratio(value, std_error))) < _CHANCE)


def populations_bend(effects: OwnEffects, rates: np.ndarray) -> list[bool]:
    """Whether the populations' misfits follow a bow in each rate, beyond their scatter."""
    weight = ratio(1.0, np.asarray(effects.variance + (effects.variance > 0) * effects.spread))
    freedom = float(effects.freedom) - 1
    if freedom < 1 or not weight.any():
        return [False] * rates.shape[1]
    misfit = np.asarray(effects.misfit)
    bends = []
    for doses in rates.T:
        direction = bow(doses, weight, np.ones(len(doses)), *rates.T)
        along = ratio(weight @ (direction * misfit), np.sqrt(weight @ direction**2))
        scatter = max(weight @ misfit**2 - along**2, 0) / freedom
        bends.append(is_clear(along, np.sqrt(scatter) + ROUNDING, freedom))
    return bends
