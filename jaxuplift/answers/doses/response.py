"""`response`: from the data to each treatment's curve."""

import itertools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from jax import Array
from scipy import optimize

from jaxuplift.answers.doses.curves import Response
from jaxuplift.answers.doses.evidence import (
    Evidence,
    Pilot,
    Points,
    bend_p_value,
    pilot,
    refuse_together,
)
from jaxuplift.answers.doses.posterior import CurveProblem, posterior_draws
from jaxuplift.answers.doses.shapes import hinges, shapes
from jaxuplift.answers.doses.splines import Splines, value_basis
from jaxuplift.answers.scores.means import check_request
from jaxuplift.data import checks
from jaxuplift.data.estimate import by_treatment
from jaxuplift.data.labels import Label, beyond, label_of, positions
from jaxuplift.data.sampling import host_generator
from jaxuplift.data.tables import Data, check_complete
from jaxuplift.numerics.linalg import or_one

# The ends of a 95% band then vary with the key by a twelfth of a standard error, or by a quarter in
# a long tail.
_DRAWS = 1000
# Of the draws, the part that must show a dip or an upward bend. There are many places to look.
_REFUTED = 0.995
_MOST_POINTS = 12


def response(key: Array, data: Data, *, per: Any = None, level: float = 0.95) -> Any:
    """The outcome that each dose adds, and the return on one more unit, as a `Response`.

    The curve rises and bends down, unless the data refute that. From treatment rows it is a curve
    in a person's dose, from a report or on a panel in a region's, and from a rates file in a
    population's mean dose. The curves of several treatments are taken to add up.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`, with at least three distinct doses.
        per: for outcomes and doses that are totals, each region's size by its label, such as its
            households. The curve is then per unit of that. By default it is per outcome row.
        level: the coverage of the bands.

    Returns:
        A `Response`, with `.at(doses)` and `.marginal(doses)`. With several treatments, a dict of
        those.

    >>> import pandas as pd
    >>> geo = ju.scenarios.DOSES["tiers"].draw(0)
    >>> spend = ju.cells(pd.DataFrame(geo.treatments), **geo.cells)
    >>> tiers = ju.from_frames(pd.DataFrame(geo.outcomes), spend, **geo.roles)
    >>> curve = ju.response(key, tiers, per=geo.per)
    >>> curve.marginal(0.5).value > curve.marginal(3).upper
    True
    """
    check_request("response", key, data, None, level)
    check_complete(data.sample)
    names = data.encoding.treatments
    sizes = None if per is None else _sizes_of(per, data.encoding.populations)
    evidence = data.sample.design.dose_evidence(key, data, sizes)
    refuse_together(evidence, names)

    draws, chances = _draws(key, evidence.tempered())
    splines = evidence.splines
    is_concave = [*map(_may_be_concave, splines.knots, draws.swapaxes(0, 1))]
    means = draws.mean(axis=0)
    slopes = np.array([*map(_nearest_concave, splines.knots, draws.swapaxes(0, 1))])
    slopes = np.where(np.array(is_concave)[:, None], slopes, means)
    points = evidence.points(slopes.ravel())
    spreads = np.flatnonzero(chances).tolist()
    strength = np.linalg.norm(evidence.lines(0), axis=0)

    def curve(j: int) -> Response:
        reference = splines.reference[j]
        p_values = [bend_p_value(evidence, j, slopes, spread) for spread in spreads]
        arrays = (
            splines.knots[j] * reference,
            slopes[j] / reference,
            draws[:, j] / reference,
            _binned(points, j, splines, slopes[j]),
            np.asarray(chances[spreads] @ p_values),
            np.asarray(is_concave[j]),
            np.asarray(evidence.is_identified[j] and strength[j] > 0),
        )
        fields = *arrays, names[j], evidence.outcome, evidence.target, float(level)
        return checks.tree_on_device(Response(*cast(Any, fields)))

    return by_treatment(names, [*map(curve, range(len(names)))])


def _sizes_of(per: Any, regions: tuple[Label, ...]) -> np.ndarray:
    labels, sizes = sizes_by_label(per, "per")
    position = positions(regions, labels)
    if np.any(position < 0):
        raise ValueError(
            f"per= has no size for the region(s) {checks.show(beyond(regions, labels))}."
        )
    return sizes[position]


def sizes_by_label(sizes: Any, name: str) -> tuple[list[Label], np.ndarray]:
    """The labels of a dict or a Series, and its values, which must be positive."""
    if not (isinstance(sizes, Mapping) or (hasattr(sizes, "iloc") and np.ndim(sizes) == 1)):
        raise ValueError(
            f"{name} must be a dict or a pandas Series of each region's size, by label."
        )
    labels = [*map(label_of, sizes.keys())]
    if len({*labels}) < len(labels):
        raise ValueError(f"{name} lists a region twice. Give one size for each.")
    given = [*sizes.values()] if isinstance(sizes, Mapping) else sizes.to_numpy(na_value=np.nan)
    try:
        values = np.array(given, float).reshape(len(labels))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold one number for each region: {error}.") from error
    if not labels or np.any(is_bad := ~(np.isfinite(values) & (values > 0))):
        faulty = checks.show(labels[r] for r in np.flatnonzero(is_bad)) if labels else "all"
        raise ValueError(f"In {name}, the size is missing, zero or negative for {faulty}.")
    return labels, values


def _draws(key: Array, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Draws by treatments by knots, and the chance of each spread of own effects."""
    splines = evidence.splines
    shape = splines.knots.shape
    middle = len(evidence.design) // 2
    wide = pilot(splines, evidence.design[middle], evidence.measured[middle])
    size = _curve_sizes(splines, wide)
    chains = 1 if len(size) == 1 else _DRAWS
    noise = host_generator(key).normal(size=(chains, len(wide.mean)))
    start = (wide.mean + noise @ wide.root.T).reshape(chains, *shape) / size[:, None]

    # As many measurements as coefficients, whatever the data: there is then one program to compile.
    missing = (0, splines.knots.size - evidence.measured.shape[1])
    design = np.pad(evidence.design, ((0, 0), missing, (0, 0)))
    usual = [*map(shapes, splines.knots)]
    problem = CurveProblem(
        *checks.tree_on_device(
            (
                design.reshape(*design.shape[:2], *shape) * size[:, None],
                np.pad(evidence.measured, ((0, 0), missing)),
                np.maximum(evidence.log_weight - evidence.log_weight.max(), -1e30),
                np.array([one.slopes for one in usual]),
                usual[0].prior,
                np.array([*map(hinges, splines.knots)]),
            )
        )
    )
    draws, chances = posterior_draws(key, problem, checks.on_device(start), _DRAWS)
    return np.asarray(draws, float) * size[:, None], np.asarray(chances, float)


def _curve_sizes(splines: Splines, wide: Pilot) -> np.ndarray:
    """Each curve's largest value up to its reference dose, with its standard error there."""
    roots = wide.root.reshape(*splines.knots.shape, -1)
    sizes = []
    for knots, slopes, root in zip(
        splines.knots, wide.mean.reshape(len(roots), -1), roots, strict=True
    ):
        basis = value_basis(knots, np.minimum(knots, 1))
        sizes.append(np.hypot(np.abs(basis @ slopes).max(), np.linalg.norm(basis[-1] @ root)))
    return np.array(sizes)


def _may_be_concave(knots: np.ndarray, draws: np.ndarray) -> bool:
    """Unless nearly all draws fall between some two doses, or pass below some chord."""
    values = value_basis(knots, knots) @ draws.T
    falls = values[:, None] > values[None]
    ends = [0, *range(len(knots) - 1, 0, -2)[::-1]]  # every other knot, with the first and the last
    first, middle, last = np.array([*itertools.combinations(ends, 3)]).T
    part = ((knots[middle] - knots[first]) / (knots[last] - knots[first]))[:, None]
    sags = values[middle] < (1 - part) * values[first] + part * values[last]
    return bool(max(np.triu(falls.mean(axis=2)).max(), sags.mean(axis=1).max()) < _REFUTED)


def _nearest_concave(knots: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The slopes of the rising, concave curve that is nearest to the draws' mean.

    Each dose counts by its precision, or a thin tail of high doses would bend all the rest.
    """
    basis = value_basis(knots, np.union1d(knots[1:], (knots[1:] + knots[:-1]) / 2))
    values = basis @ draws.T
    weighted = basis / or_one(values.std(axis=1))[:, None]
    from_drops = np.triu(np.ones((len(knots), len(knots))))
    drops = optimize.lsq_linear(
        weighted @ from_drops, weighted @ draws.mean(axis=0), (0, np.inf), method="bvls"
    ).x
    return from_drops @ drops.clip(0)


def _binned(points: Points, treatment: int, splines: Splines, slopes: np.ndarray) -> np.ndarray:
    """Means by precision of the points with like doses, with the other treatments taken out."""
    knots = splines.knots[treatment]
    reference = splines.reference[treatment]
    doses = points.doses[:, treatment]
    place = np.interp(doses / reference, knots, np.linspace(0, _MOST_POINTS - 1, len(knots)))
    bins = np.unique(place.round(), return_inverse=True)[1]
    precision = points.std_error**-2
    total, dose, misfit = (np.bincount(bins, precision * v) for v in (1, doses, points.misfit))
    on_curve = value_basis(knots, dose / total / reference) @ slopes
    return np.column_stack([dose / total, on_curve + misfit / total, total**-0.5])
