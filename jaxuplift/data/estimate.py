"""A number with its uncertainty, and the target that it is a number for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey
from scipy import special

from jaxuplift.data import checks
from jaxuplift.data.labels import positions
from jaxuplift.data.printing import aligned, html_table, html_text, number
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values, xp

# SciPy cannot be traced, so Student's quantile is looked up among these degrees of freedom.
_FREEDOM = np.concatenate([np.arange(1, 8, 0.125), np.arange(8, 32), 2.0 ** np.arange(5, 21)])
_FEW_DEGREES = 10  # of freedom: with fewer, an interval is over 13% wider than the normal one


class _Figures(NamedTuple):
    value: float
    std_error: float
    lower: float
    upper: float
    target: str
    level: float


class Estimate(_Figures):
    """A value, its standard error, its interval, its target and the interval's level.

    The standard error, `lower` and `upper` are infinite when the data cannot bound it.

    `target` says what it is an average over: "all rows" of the outcome table, "trimmed rows"
    (those where the uplift is identified), or rows weighted by the gap, "gap-weighted" or
    "squared-gap-weighted". `share` is the part of the rows that a trimmed target keeps.

    It is a pytree whose leaves are the numbers. They are arrays under `vmap`, and for a statistic
    that is an array.
    """

    degrees_of_freedom: float = np.inf
    share: float = 1.0
    # With one population to spare: the standard error without their own effects, over this one.
    # Otherwise it is 0.
    _if_assigned: float = 0.0
    _bends: float = 0.0  # 1 if it is a return per unit of a dose whose curve shows a bend

    def resting_on(self, degrees_of_freedom: float, if_assigned: float | None = None) -> "Estimate":
        return self._noted(
            self, degrees_of_freedom=float(degrees_of_freedom), _if_assigned=if_assigned or 0.0
        )

    def over(self, share: float) -> "Estimate":
        return self._noted(self, share=float(share))

    def on_a_curve(self, bends: bool) -> "Estimate":
        return self._noted(self, _bends=float(bends))

    def _noted(self, figures: _Figures, **notes: Any) -> "Estimate":
        """These figures, with the attributes that are no part of the tuple."""
        noted = Estimate(*figures)
        vars(noted).update(vars(self), **notes)
        return noted

    def described_target(self) -> str:
        return self.target + f" ({number(100 * self.share, 3)}% of all)" * bool(self.share < 1)

    def _replace(self, **changes: Any) -> "Estimate":
        return self._noted(super()._replace(**changes))

    def has_few_degrees(self) -> bool:
        return bool(self.degrees_of_freedom < _FEW_DEGREES and np.isfinite(self.std_error))

    def is_one_number(self) -> bool:
        """And not an array, a tracer, or whatever `jax.tree.map` has put in its place."""
        is_number = isinstance(self.value, float | int | np.generic | np.ndarray | jax.Array)
        return is_number and not is_traced(self) and not np.ndim(self.value)

    def __repr__(self) -> str:
        if not self.is_one_number():
            return (
                f"Estimate(value={self.value}, std_error={self.std_error}, target={self.target!r})"
            )
        parts = [
            f"standard error {number(self.std_error, 2)}",
            f"{100 * self.level:g}% interval {number(self.lower)} to {number(self.upper)}",
        ]
        if self.has_few_degrees():
            parts.append(f"{self.degrees_of_freedom:.2g} degree(s) of freedom")
        if self.has_few_degrees() and self._if_assigned:
            half = critical_value(self.level) * self._if_assigned * self.std_error
            ends = number(self.value - half), number(self.value + half)
            parts.append(f'{ends[0]} to {ends[1]} with assigned="rows"')
        if self._bends:
            parts.append("an average over the tested doses, whose returns differ: see response")
        return f"{number(self.value)} ({'; '.join(parts)}; target: {self.described_target()})"

    def table(self) -> dict[str, list[Any]]:
        """A row for each value, as columns for a pandas or Polars `DataFrame`."""
        rows = np.size(self.value)
        numbers = {name: np.ravel(getattr(self, name)).tolist() for name in self._fields[:4]}
        return numbers | {"target": [self.target] * rows, "level": [self.level] * rows}

    def _repr_html_(self) -> str:
        return html_table(self.table())

    def unbounded(self) -> "Estimate":
        return self._replace(std_error=np.inf, lower=-np.inf, upper=np.inf)


_NOTES = ("degrees_of_freedom", "share", "_if_assigned", "_bends")


def _flattened_estimate(
    estimate: Estimate,
) -> tuple[list[tuple[GetAttrKey, Any]], tuple[str, float]]:
    names = *estimate._fields[:4], *_NOTES
    return [(GetAttrKey(name), getattr(estimate, name)) for name in names], (
        estimate.target,
        estimate.level,
    )


def _unflattened_estimate(structure: tuple[str, float], leaves: Iterable[Any]) -> Estimate:
    value, std_error, lower, upper, *notes = leaves
    estimate = Estimate(value, std_error, lower, upper, *structure)
    return estimate._noted(estimate, **dict(zip(_NOTES, notes, strict=True)))


jax.tree_util.register_pytree_with_keys(Estimate, _flattened_estimate, _unflattened_estimate)


def traced_estimate(
    ends: tuple[Values, Values, Values, Values], target: str, level: float, freedom: Values
) -> Estimate:
    """From a value, its error and its two ends. Outside a trace, one number becomes a float."""
    leaves = *ends, xp.broadcast_to(freedom, np.shape(ends[0])), 1.0, 0.0, 0.0
    if is_traced(leaves) or np.ndim(ends[0]):
        return _unflattened_estimate((target, level), leaves)
    return _unflattened_estimate((target, level), map(float, leaves))


class Results(dict):
    """Results by treatment, group or term. It is a dict that prints as a table.

    For groups, `p_value` tests whether their uplifts differ.
    """

    def __init__(
        self,
        items: Any = (),
        heading: str = "name",
        p_value: float | None = None,
        correlation: Values | None = None,
    ):
        """`correlation` is that of the estimates. If each has groups, it has an axis for those."""
        super().__init__(items)
        self.heading = heading
        self.p_value = p_value
        self._correlation = correlation
        self._correlated = [*self]

    def difference(self, first: Any, second: Any) -> Any:
        """The first's estimate less the second's, as an `Estimate`, or as one for each group.

        >>> by_sign = ju.average_uplift(key, data, by=lambda x: np.where(x[:, 0] > 0, "+", "-"))
        >>> by_sign.difference("+", "-").lower > 0
        True
        """
        a, b, correlation = self._pair(first, second)
        if isinstance(a, Estimate):
            return difference_of(a, b, correlation)
        differences = map(difference_of, a.values(), b.values(), correlation.T)
        return Results(zip(a, differences, strict=True), a.heading)

    def _pair(self, first: Any, second: Any) -> tuple[Any, Any, Values]:
        """The two results, and their correlation."""
        if self._correlation is None:
            raise ValueError(
                "The covariance of these results is not known. Take differences of those that "
                "average_uplift returns, or of the groups of lift(by=)."
            )
        i, j = positions([first, second], self._correlated)
        if min(i, j) < 0:
            raise ValueError(
                f"There is no {self.heading} {first if i < 0 else second!r} among "
                f"{checks.show(self, 20)}."
            )
        a, b = (self[self._correlated[k]] for k in (i, j))
        return a, b, self._correlation[..., i, j]

    def table(self) -> dict[str, list[Any]]:
        """Every row, as columns for a pandas or Polars `DataFrame`."""
        columns: dict[str, list[Any]] = {}
        for name, result in self.items():
            part = result.table()
            if not part:
                continue
            rows = len(next(iter(part.values())))
            for heading, values in ({self.heading: [name] * rows} | part).items():
                columns.setdefault(heading, []).extend(values)
        return columns

    def _report(self) -> tuple[dict[str, list[Any]], list[str]]:
        """The table of estimates, and the notes below it."""
        columns = self.table()
        notes = [f"The intervals are at {100 * columns.pop('level')[0]:g}%."]
        columns["target"] = [estimate.described_target() for estimate in self.values()]
        notes += [*notes_on_freedom(self.values()), *notes_on_bends(self.values())]
        if self.p_value is not None:
            p_value = number(self.p_value, 2)
            notes.append(f"The test that all groups have the same uplift gives p = {p_value}.")
        return columns, notes

    def _holds_estimates(self) -> bool:
        return bool(self) and all(
            isinstance(result, Estimate) and result.is_one_number() for result in self.values()
        )

    def __repr__(self) -> str:
        if self._holds_estimates():
            columns, notes = self._report()
            return "\n".join([aligned(columns), *notes])
        parts = (f"{self.heading} {name}:\n{result}" for name, result in self.items())
        return "\n\n".join(parts) or "{}"

    def _repr_html_(self) -> str:
        if self._holds_estimates():
            columns, notes = self._report()
            return html_table(columns, *notes)
        return "".join(
            html_text(f"{self.heading} {name}:") + result._repr_html_()
            for name, result in self.items()
        )


def notes_on_bends(estimates: Iterable[Estimate]) -> list[str]:
    note = (
        "The data show a bend, so a return is an average over the tested doses. For that of each "
        "dose, see response."
    )
    return [note] * any(estimate._bends for estimate in estimates)


def notes_on_freedom(estimates: Iterable[Estimate]) -> list[str]:
    """For a table: why its intervals are wide for their standard errors, if they are."""
    few = [estimate for estimate in estimates if estimate.has_few_degrees()]
    if not few:
        return []
    fewest = min(estimate.degrees_of_freedom for estimate in few)
    notes = [f"The intervals rest on as few as {fewest:.2g} degree(s) of freedom."]
    if any(estimate._if_assigned for estimate in few):
        notes.append('If people were put into the populations by lot, pass assigned="rows".')
    return notes


def _flattened(results: Results) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [*results.values(), results.p_value, results._correlation]
    return leaves, (tuple(results), results.heading, tuple(results._correlated))


def _unflattened(structure: tuple[Any, ...], leaves: Iterable[Any]) -> Results:
    names, heading, correlated = structure
    *values, p_value, correlation = leaves
    results = Results(zip(names, values, strict=True), heading, p_value, correlation)
    results._correlated = [*correlated]
    return results


jax.tree_util.register_pytree_node(Results, _flattened, _unflattened)


def difference_of(a: Estimate, b: Estimate, correlation: Values) -> Estimate:
    """Its interval is recovered from the two's own, skewed as they are (Zou and Donner, 2008)."""

    def combined(first: float, second: float) -> Values:
        is_bounded = xp.isfinite(first + second)
        one, other = (xp.where(is_bounded, reach, 0) for reach in (first, second))
        variance = one**2 + other**2 - 2 * correlation * one * other
        return xp.where(is_bounded, xp.sqrt(xp.maximum(variance, 0)), np.inf)

    value = xp.asarray(a.value - b.value)
    lower = value - combined(a.value - a.lower, b.upper - b.value)
    upper = value + combined(a.upper - a.value, b.value - b.lower)
    target = a.target if a.target == b.target else f"{a.target} less {b.target}"
    ends = value, combined(a.std_error, b.std_error), lower, upper
    return traced_estimate(
        ends, target, a.level, xp.minimum(a.degrees_of_freedom, b.degrees_of_freedom)
    )


def by_treatment(names: Any, results: list[Any], correlation: Values | None = None) -> Any:
    """The one result, or for several treatments a mapping by their names."""
    if len(results) == 1:
        return results[0]
    return Results(zip(names, results, strict=True), "treatment", correlation=correlation)


def critical_value(level: float, freedom: Any = np.inf) -> Any:
    """Student's quantile for a two-sided interval."""
    checks.within(level, 0, 1, "level")
    return special.stdtrit(freedom, (1 + float(level)) / 2)


def traced_critical_value(level: float, freedom: Values) -> Values:
    """The same, for degrees of freedom that may be traced."""
    known = _FREEDOM.copy()  # JAX would keep the array itself at the precision of its first use
    return xp.interp(xp.minimum(freedom, known[-1]), known, critical_value(level, known))


def ratio_estimate(
    top: float, bottom: float, covariance: np.ndarray, target: str, level: float, freedom: float
) -> Estimate:
    """Fieller's interval: every θ at which `top - θ·bottom` is not significantly far from 0."""
    if bottom == 0:
        return Estimate(np.nan, np.inf, -np.inf, np.inf, target, level)
    value = float(top / bottom)
    if freedom < 1:
        return Estimate(value, np.inf, -np.inf, np.inf, target, level)
    critical = critical_value(level, freedom) ** 2
    # The quadratic is written about the estimate, where it does not cancel.
    at_value = max(np.array([1, -value]) @ covariance @ np.array([1, -value]), 0)
    curvature = bottom**2 - critical * covariance[1, 1]
    slope = critical * (value * covariance[1, 1] - covariance[0, 1])
    lower = -np.inf
    upper = np.inf
    if curvature > 0:
        half = np.sqrt(slope**2 + curvature * critical * at_value)
        lower, upper = (value + (slope + side * half) / curvature for side in (-1, 1))
    error = np.sqrt(at_value) / abs(bottom) if curvature > 0 else np.inf
    estimate = Estimate(value, float(error), float(lower), float(upper), target, level)
    return estimate.resting_on(freedom)
