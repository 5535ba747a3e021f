"""The result of `response`: a curve with its band."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.answers.doses.splines import slope_basis, value_basis
from jaxuplift.answers.effects.readout import Readout, as_ratio, p_in_words
from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate, traced_estimate
from jaxuplift.data.labels import Label
from jaxuplift.data.printing import number
from jaxuplift.numerics.linalg import dot, module_of, or_one
from jaxuplift.numerics.settings import own_settings
from jaxuplift.numerics.tracing import is_traced

_STATIC = {"static": True}
_ROUNDED = 1e-4  # a dose that is this part above the largest is the largest
_SHOWN_DOSES = np.array([0.125, 0.25, 0.5, 0.75, 1])  # of the largest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Response:
    """What each dose adds to the outcome. Both are per unit of `per`, and on a panel per period.

    Attributes:
        knots: the doses between which the marginal return is linear, from 0 to the largest tested.
        slopes: the marginal return at each.
        draws: those of the curves that the data allow. Treatments that were fitted together have
            matching rows.
        points: the measurements, as rows of a dose, the added outcome and its standard error.
        p_value: that of the test for a bend, against a straight line.
        is_concave: whether it rises and bends down, as it does unless the data refute that.
        is_bounded: whether the doses differ by more than noise. If not, the band is unbounded.
        target: whose dose it is: a person's, a region's, or the mean of a population.
    """

    knots: Array
    slopes: Array
    draws: Array
    points: Array
    p_value: Array
    is_concave: Array
    is_bounded: Array
    treatment: Label = dataclasses.field(metadata=_STATIC)
    outcome: Label = dataclasses.field(metadata=_STATIC)
    target: str = dataclasses.field(metadata=_STATIC)
    level: float = dataclasses.field(metadata=_STATIC)

    def at(self, doses: Any) -> Estimate:
        """The added outcome at these doses. Beyond the largest tested, its band is unbounded."""
        return self._estimate(value_basis, doses)

    def marginal(self, doses: Any) -> Estimate:
        """The return on one more unit, at these doses."""
        return self._estimate(slope_basis, doses)

    def _estimate(self, basis: Callable[..., Any], doses: Any) -> Estimate:
        doses = checks.non_negative(checks.numbers(doses, "doses")[..., None], "doses")[..., 0]
        with own_settings():
            ends = _ends(basis, self, checks.on_device(doses))
        return traced_estimate(ends, self.target, self.level, np.array(np.inf))

    def table(self) -> dict[str, list[Any]]:
        """The curve and its marginal return at each knot, as columns for a `DataFrame`."""
        doses = np.asarray(self.knots)
        columns = {"dose": doses.tolist()}
        for name, estimate in ("added", self.at(doses)), ("marginal", self.marginal(doses)):
            names = name, f"{name}_lower", f"{name}_upper"
            ends = estimate.value, estimate.lower, estimate.upper
            columns |= {n: np.asarray(end).tolist() for n, end in zip(names, ends, strict=True)}
        return columns

    def _readout(self) -> Readout:
        doses = float(self.knots[-1]) * _SHOWN_DOSES
        columns = {
            f"{self.treatment} ": [number(dose, 3) for dose in doses],
            f"added {self.outcome}": [str(as_ratio(self.at(dose))) for dose in doses],
            "marginal return": [str(as_ratio(self.marginal(dose))) for dose in doses],
        }
        notes = [
            f"The intervals in brackets are at {100 * self.level:g}%. No higher dose was tested.",
            f"The test for a bend gives {p_in_words(float(self.p_value))}.",
        ]
        if not self.is_concave:
            notes.append("The data refute a curve that always rises and bends down.")
        heading = f"Response of {self.outcome} to {self.treatment}, as a curve in {self.target}"
        return Readout([heading], columns, notes)

    def __repr__(self) -> str:
        return "Response(traced)" if is_traced(self) else self._readout().text()

    def _repr_html_(self) -> str:
        return self._readout().html()


@functools.partial(jax.jit, static_argnums=0)
def _ends(basis: Callable[..., Array], curve: Response, doses: Array) -> tuple[Array, ...]:
    weights = basis(curve.knots, doses)
    is_known = curve.is_bounded & (doses <= curve.knots[-1] * (1 + _ROUNDED))
    return band(dot(weights, curve.slopes), dot(weights, curve.draws.T), is_known, curve.level)


def band(value: Array, draws: Array, is_known: Array, level: float) -> tuple[Array, ...]:
    """A value, its standard error and its interval, from draws on the last axis."""
    lower, upper = jnp.quantile(draws, jnp.array([1 - level, 1 + level]) / 2, axis=-1)
    unit = or_one(jnp.abs(draws).max(axis=-1))  # the squares may be beyond float32
    return (
        value,
        jnp.where(is_known, unit * jnp.std(draws / unit[..., None], axis=-1), jnp.inf),
        jnp.where(is_known, jnp.minimum(lower, value), -jnp.inf),
        jnp.where(is_known, jnp.maximum(upper, value), jnp.inf),
    )


def falling(slopes: Any, knots: Any) -> Any:
    """The nearest marginal returns that never rise: isotonic regression, by its min-max formula."""
    xp = module_of(slopes, knots)
    edges = xp.concatenate([knots[:1], (knots[1:] + knots[:-1]) / 2, knots[-1:]])
    areas = xp.concatenate([0 * slopes[:1], xp.cumsum(slopes * (edges[1:] - edges[:-1]))])
    # From the knot of the row through that of the column.
    spans = edges[None, 1:] - edges[:-1, None]
    means = (areas[None, 1:] - areas[:-1, None]) / xp.where(spans > 0, spans, 1)
    reaches = np.triu(np.ones(spans.shape, bool))
    highest = xp.where(reaches[None], means[:, None], -np.inf).max(axis=2)
    return xp.where(reaches, highest, np.inf).min(axis=0)


def check_curve(curve: Response) -> None:
    """Refuse a curve from a file whose parts do not fit together."""
    knots = np.asarray(curve.knots)
    shapes = [np.shape(part) for part in (curve.p_value, curve.is_concave, curve.is_bounded)]
    fits = knots.shape == np.shape(curve.slopes) == np.shape(curve.draws)[1:] and knots.ndim == 1
    fits = fits and np.shape(curve.points)[1:] == (3,) and not any(shapes)
    if not (fits and len(knots) > 1 and knots[0] == 0 and np.all(np.diff(knots) > 0)):
        raise ValueError("it is damaged: the parts of its curve do not fit together.")
    checks.within(curve.level, 0, 1, "Its level")
