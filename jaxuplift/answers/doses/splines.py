"""A curve h with h(0) = 0, whose marginal return is linear between knots.

Its coefficients are the marginal returns at the knots, so it is concave exactly when they fall.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.labels import Label
from jaxuplift.data.printing import number
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.numerics.linalg import module_of
from jaxuplift.numerics.values import Values

KNOTS = 20  # enough to round a corner off by about 1% of the curve
_FEWEST_DOSES = 3  # two give only a line
_SAME_DOSE = 0.2  # doses within this part of each other count as one
_REFERENCE = 0.9  # the quantile of the doses at which a curve's size is taken


def value_basis(knots: Any, doses: Any) -> Any:
    """h(doses) per unit of each coefficient, on a last axis. Past the last knot it is a line."""
    xp = module_of(knots, doses)
    passed, width = _passed(knots, doses)
    of_right = width * passed**2 / 2
    of_left = width * passed - of_right
    beyond = xp.maximum(doses - knots[-1], 0)[..., None]
    return xp.concatenate([of_left, beyond], -1) + xp.concatenate([0 * beyond, of_right], -1)


def slope_basis(knots: Any, doses: Any) -> Any:
    """The same for the marginal return."""
    xp = module_of(knots, doses)
    passed, _ = _passed(knots, doses)
    ones = xp.ones((*doses.shape, 1), passed.dtype)
    return xp.concatenate([ones, passed], -1) - xp.concatenate([passed, 0 * ones], -1)


def _passed(knots: Any, doses: Any) -> tuple[Any, Any]:
    """The part of each span between knots that lies below each dose, and the spans' widths."""
    knots = knots.reshape(*[1] * doses.ndim, -1)
    width = knots[..., 1:] - knots[..., :-1]
    return ((doses[..., None] - knots[..., :-1]) / width).clip(0, 1), width


class Splines(NamedTuple):
    """Those of all the treatments. Each one's doses are in units of its `reference`."""

    knots: np.ndarray  # (treatments, knots)
    reference: np.ndarray  # (treatments,): a dose that is high, but well measured

    def values(self, doses: Any) -> np.ndarray:
        """From rows by treatments, rows by the coefficients of one treatment after another."""
        return self._each(value_basis, doses)

    def slopes(self, doses: Any) -> np.ndarray:
        return self._each(slope_basis, doses) / np.repeat(self.reference, KNOTS)

    def _each(self, basis: Any, doses: Any) -> np.ndarray:
        relative = np.asarray(doses, float) / self.reference
        return np.hstack([*map(basis, self.knots, relative.T)])


def splines_for(doses: Values, names: Sequence[Label], *, of_people: bool = False) -> Splines:
    """From the doses that were given, as rows by treatments.

    The knots are even in the logarithm above half the median dose, and even in the dose below it.
    They end at the largest dose. Among people that is the mean of the highest few, as it would
    otherwise rest on one person, and give their dose away.
    """
    knots = []
    references = []
    for name, column in zip(names, np.asarray(doses, float).T, strict=True):
        if column.min() < 0:
            raise ValueError(f"A curve starts at no dose, but some of {name!r} are negative.")
        require_three(column, f"{name!r} takes")
        given = np.sort(column[column > 0])
        largest = given[-MIN_GROUP:].mean() if of_people else given[-1]
        usual = min(np.median(given), largest) / 2
        reference = min(np.quantile(given, _REFERENCE), largest)
        knots.append(usual * np.expm1(np.linspace(0, np.log1p(largest / usual), KNOTS)) / reference)
        references.append(reference)
    return Splines(np.array(knots), np.array(references))


def require_three(doses: Values, subject: str) -> None:
    left = np.unique(doses)
    levels: list[str] = []
    while len(left) and len(levels) < _FEWEST_DOSES:
        levels.append(number(left[0], 3))
        left = left[left > left[0] * (1 + _SAME_DOSE)]
    if len(levels) < _FEWEST_DOSES:
        raise ValueError(
            f"A curve needs at least three distinct doses, of which one may be 0, but {subject} "
            f"only about {' and '.join(levels)}. Test several levels, as design(tiers=) does. For "
            "the return at one level, see lift."
        )
