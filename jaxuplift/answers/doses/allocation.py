"""`allocate`: a budget as amounts by region and channel."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.answers.doses.budgets import Limits, best_amounts
from jaxuplift.answers.doses.curves import Response, band
from jaxuplift.answers.doses.response import sizes_by_label
from jaxuplift.answers.effects.readout import Readout, as_amount
from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate, traced_estimate
from jaxuplift.data.labels import Label, beyond, positions, unused
from jaxuplift.data.printing import number
from jaxuplift.numerics.tracing import is_traced

_STATIC = {"static": True}
_ROUNDED = 1e-4  # of an amount, by which a bound may seem to be missed in float32
_DIGITS = 6  # that a sum in float32 has right, so that 5,000,000 is not shown as 4,999,999
_PRINTED_REGIONS = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Allocation:
    """The result of `allocate`. Print it for a report.

    Attributes:
        amounts: regions by treatments, in the order of `regions` and `treatments`.
        gain: the outcome that they are expected to add, against spending nothing.
        marginal: the return on the last unit that is spent.
        unspent: what is left of the budget. `reason` says why.
    """

    amounts: Array
    gain: Estimate
    marginal: Array
    unspent: Array
    is_full: Array
    regions: tuple[Label, ...] = dataclasses.field(metadata=_STATIC)
    treatments: tuple[Label, ...] = dataclasses.field(metadata=_STATIC)
    outcome: Label = dataclasses.field(metadata=_STATIC)

    @property
    def reason(self) -> str:
        """Why a part of the budget is unspent, or an empty text if none is."""
        if not self.unspent:
            return ""
        if self.is_full:
            return "every channel is at its upper bound, or at the largest dose that was tested"
        return f"more would return no more than {number(self.marginal, 3)} for each unit"

    def table(self) -> dict[str, list[Any]]:
        """A row for each region, with a column of amounts for each treatment."""
        if self.amounts.ndim > 2:
            raise ValueError("These are several budgets. Read .amounts, or allocate one of them.")
        columns = dict(
            zip(map(str, self.treatments), np.asarray(self.amounts).T.tolist(), strict=True)
        )
        return {unused("region", columns): [*self.regions]} | columns

    def _readout(self) -> Readout:
        amounts = np.asarray(self.amounts, float)
        totals = [number(float(f"{total:.{_DIGITS}g}")) for total in amounts.sum(axis=0)]
        if len(totals) > 1:
            totals = [*map("{} on {}".format, totals, self.treatments)]
        gain = as_amount(self.gain)
        heading = (
            f"Spend {', '.join(totals)}. That is expected to add {gain.value} to {self.outcome} "
            f"({100 * self.gain.level:g}% interval: {gain.interval})."
        )
        shown = {name: values[:_PRINTED_REGIONS] for name, values in self.table().items()}
        more = len(self.regions) - _PRINTED_REGIONS
        notes = [f"... and {more:,} more regions, in .table()."] * (more > 0)
        if self.unspent:
            notes.append(f"{number(self.unspent)} is left unspent: {self.reason}.")
        else:
            notes.append(f"The last unit returns {number(self.marginal, 3)}.")
        return Readout([heading], shown, notes)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.amounts) != 2:
            return f"Allocation(gain={self.gain})"
        return self._readout().text()

    def _repr_html_(self) -> str:
        return self._readout().html()


def allocate(
    curve: Response | Mapping[Any, Response],
    sizes: Any,
    budget: ArrayLike | None = None,
    *,
    bounds: Mapping[Any, tuple[Any, Any]] | None = None,
    min_return: ArrayLike = 0.0,
    periods: float = 1,
) -> Allocation:
    """Divide a budget among regions and channels, so that it adds the most outcome.

    No region gets a dose above the largest that was tested. It is pure, so a sweep over `budget`
    or `min_return` is a `vmap`. There, a budget below the lower bounds is exceeded, not refused.

    Args:
        curve: the result of `response`.
        sizes: each region's size by its label, in the unit of the curve's `per`. They need not be
            the regions of the test.
        budget: the most to spend in all. Without one, it spends down to `min_return`.
        bounds: for any treatment, the least and the most to spend on it, or None for no bound. A
            number is for all regions together, and a dict by region is for each of those.
        min_return: the marginal return below which nothing more is spent, such as one over the
            profit margin.
        periods: how many of the panel's periods the budget is for. It is spread evenly over them.

    Returns:
        An `Allocation`, with a `.table()` of amounts and the expected `.gain`.

    >>> import pandas as pd
    >>> geo = ju.scenarios.DOSES["tiers"].draw(0)
    >>> report = ju.cells(pd.DataFrame(geo.treatments), **geo.cells)
    >>> tiers = ju.from_frames(pd.DataFrame(geo.outcomes), report, **geo.roles)
    >>> curve = ju.response(key, tiers, per=geo.per)
    >>> table = ju.allocate(curve, {"north": 100, "south": 300}, budget=800).table()
    >>> table["region"], np.round(table["spend"]).tolist()
    (['north', 'south'], [200.0, 600.0])
    """
    curves = _curves_of(curve)
    regions, size = sizes_by_label(sizes, "sizes")
    checks.within(periods, 0, np.inf, "periods")
    checks.within(min_return, 0, np.inf, "min_return", closed=True)
    if budget is not None:
        checks.within(budget, 0, np.inf, "budget", closed=True)
    elif not is_traced(min_return) and not np.any(min_return):
        raise ValueError("Give a budget, or with min_return= the return down to which to spend.")
    if np.ndim(0 if budget is None else budget) or np.ndim(min_return):
        raise ValueError("budget and min_return are one number each. To try several, use jax.vmap.")
    size = periods * size
    names = tuple(one.treatment for one in curves)
    wanted = _bounds_of(bounds or {}, names, regions)
    if not is_traced((curves, wanted)):
        _check_bounds(wanted, curves, size, budget)

    given = size, wanted, np.inf if budget is None else budget, min_return
    *fields, ends = _allocated(curves, *jax.tree.map(checks.on_device, given))
    amounts, marginal, unspent, is_full = fields
    gain = traced_estimate(ends, "these amounts", curves[0].level, np.array(np.inf))
    return Allocation(
        amounts, gain, marginal, unspent, is_full, tuple(regions), names, curves[0].outcome
    )


@jax.jit
def _allocated(
    curves: list[Response], sizes: Array, wanted: Limits, budget: Array, min_return: Array
) -> tuple[Any, ...]:
    knots, slopes, draws, is_bounded = (
        jnp.stack([getattr(curve, name) for curve in curves])
        for name in ("knots", "slopes", "draws", "is_bounded")
    )
    tested = knots[:, -1:] * sizes[None]
    limits = wanted._replace(
        least=jnp.minimum(wanted.least, tested), most=jnp.minimum(wanted.most, tested)
    )
    # A channel whose curve is not identified gets only what its bounds ask for.
    best = best_amounts(
        knots, slopes * is_bounded[:, None], draws, sizes, limits, budget, min_return
    )
    is_known = jnp.all(is_bounded | ~best.amounts.any(axis=1))
    ends = band(best.gain, best.gain_draws, is_known, curves[0].level)
    return best.amounts.T, best.marginal, best.unspent, best.is_full, ends


def _curves_of(curve: Any) -> list[Response]:
    curves = [*curve.values()] if isinstance(curve, Mapping) else [curve]
    if not curves or not all(isinstance(one, Response) for one in curves):
        raise ValueError(f"allocate takes the result of response, not {type(curve).__name__}.")
    if len({one.treatment for one in curves}) < len(curves):
        raise ValueError("Two of the curves are of treatments with the same name. Rename one.")
    return curves


def _bounds_of(bounds: Any, names: tuple[Label, ...], regions: list[Label]) -> Limits:
    if not isinstance(bounds, Mapping) or (unknown := beyond([*bounds], names)):
        given = checks.show(unknown) if isinstance(bounds, Mapping) else type(bounds).__name__
        raise ValueError(
            f"bounds= takes a dict by treatment, of {checks.show(names)}, and not {given}. To "
            "bound regions, write {treatment: ({region: least}, {region: most})}."
        )
    by_region = np.zeros((2, len(names), len(regions))) + np.reshape([0, np.inf], (2, 1, 1))
    in_all: list[list[Any]] = [[0.0] * len(names), [np.inf] * len(names)]
    for j, (name, pair) in zip(positions(bounds, names), bounds.items(), strict=True):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"The bounds of {name!r} must be a pair: the least, and the most.")
        for side, end in enumerate(pair):
            if isinstance(end, Mapping) or hasattr(end, "iloc"):
                ends = dict(end)
                if unknown := beyond([*ends], regions):
                    raise ValueError(
                        f"bounds= has region(s) that sizes lacks: {checks.show(unknown)}."
                    )
                by_region[side, j, positions(ends, regions)] = [*ends.values()]
            elif end is not None:
                in_all[side][j] = end
    stack = jnp.array if is_traced(in_all) else np.array
    return Limits(*cast(Any, (*by_region, *stack(in_all, float))))


def _check_bounds(wanted: Limits, curves: list[Response], sizes: np.ndarray, budget: Any) -> None:
    needed = 0.0
    for j, curve in enumerate(curves):
        least, most, least_in_all, most_in_all = (np.asarray(part)[j] for part in wanted)
        name = repr(curve.treatment)
        if not (np.all((least >= 0) & (least <= most)) and 0 <= least_in_all <= most_in_all):
            raise ValueError(f"The bounds of {name} must have 0 <= the least <= the most.")
        largest = float(np.asarray(curve.knots)[-1])
        tested = (1 + _ROUNDED) * largest * sizes
        if np.any(least > tested) or least_in_all > tested.sum():
            raise ValueError(
                f"The lower bound of {name} needs a dose above {number(largest, 3)}, which is the "
                "largest that was tested. Lower it, or pass the budget's length as periods=."
            )
        if least.sum() > most_in_all or least_in_all > np.minimum(most, tested).sum():
            raise ValueError(f"The bounds of {name} by region contradict those of its total.")
        needed += max(least.sum(), least_in_all)
    if budget is not None and not is_traced(budget) and needed > (1 + _ROUNDED) * budget:
        raise ValueError(
            f"The lower bounds need {number(needed)} in all, which is more than the budget of "
            f"{number(budget)}."
        )
