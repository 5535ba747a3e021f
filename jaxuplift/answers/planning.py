"""What an experiment will be able to detect, before it is run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.printing import html_table, number
from jaxuplift.data.tables import Data
from jaxuplift.numerics.linalg import as_diagonals, diagonals, dot, normalised, or_one, ratio
from jaxuplift.numerics.solvers import cholesky, unwhiten, whiten
from jaxuplift.numerics.tracing import is_traced

_KINDS = ("flags", "arms", "doses")
_SINGULAR = 1e-4  # of a rate's variance: with less of it to itself, a treatment is not identified


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Each field is one number, or one per treatment. Infinity means that no size is enough."""

    std_error: Array  # of the average uplift
    detectable: Array  # the smallest average uplift that is detected with the stated power
    outcome_rows: Array  # that it takes to detect the expected uplift, if both tables grow alike
    treatment_rows: Array

    def table(self) -> dict[str, list[Any]]:
        """A row per treatment or design, as columns for a pandas or Polars `DataFrame`."""
        return {name: np.ravel(value).tolist() for name, value in vars(self).items()}

    def _repr_html_(self) -> str:
        return html_table(self.table())

    def __repr__(self) -> str:
        if is_traced(self):
            return "Plan(traced)"

        def needs(outcome_rows: float, treatment_rows: float) -> str:
            if np.isinf(outcome_rows):
                return "No number of rows is enough for the expected one"
            others = (
                "exact rates"
                if np.isinf(treatment_rows)
                else f"{treatment_rows:,.0f} treatment rows"
            )
            return f"The expected one takes {outcome_rows:,.0f} outcome rows and {others}"

        return "\n".join(
            f"Standard error {number(error, 2)}: an average uplift of {number(least, 2)} can be "
            f"detected.\n{needs(y, t)}."
            for error, least, y, t in zip(*self.table().values(), strict=True)
        )


def plan(
    outcome_rows: ArrayLike,
    treatment_rows: ArrayLike,
    rates: ArrayLike,
    *,
    uplift: ArrayLike,
    noise: ArrayLike,
    spread: ArrayLike = 0.0,
    shares: ArrayLike | None = None,
    segments: ArrayLike | None = None,
    kind: str = "flags",
    level: ArrayLike = 0.95,
    power: ArrayLike = 0.8,
) -> Plan:
    """The standard error that `average_uplift` will have over all rows, and what follows from it.

    It is pure, so a design can be swept with `vmap`. It is not for panels: to plan a geo test
    from its history, use `design`.

    Args:
        outcome_rows: the number of people in the outcome table.
        treatment_rows: the people behind the counts, or `jnp.inf` for rates that are exact.
        rates: for each population: (populations,), (populations, segments), or (populations,
            segments, treatments).
        uplift: the expected one: a number, or an array that broadcasts to (segments, treatments).
            With one treatment, it may be one per segment.
        noise: the standard deviation of the outcome that features and treatment leave.
        spread: the standard deviation of the populations' own effects.
        shares, segments: the relative sizes of the populations and the segments; even by default.
        kind: "flags", "arms" or "doses", which decides how treatments scatter about their rates.
        level: the coverage of the intervals.
        power: the chance of detecting the smallest detectable uplift.

    Returns:
        A `Plan`.

    >>> design = ju.plan(10_000, 10_000, [0.75, 0.25], uplift=0.5, noise=1.0)
    >>> round(float(design.std_error), 3), round(float(design.detectable), 2)
    (0.042, 0.12)
    """
    if any(
        isinstance(part, Data) or hasattr(part, "columns")
        for part in (outcome_rows, treatment_rows)
    ):
        raise ValueError(
            "plan takes numbers of people, and is not for panels. To plan a geo test from its "
            "history, use design."
        )
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {list(_KINDS)}, not {kind!r}.")
    rates = jnp.asarray(rates, float)
    if not 1 <= np.ndim(rates) <= 3 or len(rates) < 2:
        raise ValueError(
            f"rates needs two or more populations on its first axis, not {rates.shape}."
        )
    checks.within(rates, 0, np.inf if kind == "doses" else 1, "rates", closed=True)
    rows = jnp.asarray([outcome_rows, treatment_rows], float)
    checks.within(jnp.nan_to_num(rows), 0, np.inf, "The rows")
    checks.within(jnp.asarray([noise, spread], float), 0, np.inf, "noise and spread", closed=True)
    checks.within(jnp.asarray([level, power], float), 0, 1, "level and power")
    several = rates.ndim == 3
    rates = rates.reshape(*rates.shape, *[1] * (3 - rates.ndim))
    count, parts, treatments = rates.shape
    shares = normalised(checks.weights(shares, count, "shares"))
    segments = normalised(checks.weights(segments, parts, "segments"))
    uplift = jnp.asarray(checks.numbers(uplift, "uplift"), float)
    uplift = jnp.broadcast_to(uplift if several else uplift.reshape(-1, 1), (parts, treatments))

    dual, identified = jax.vmap(_dual, (1, None), (1, 0))(rates, shares)
    scatter = _scatter(rates, uplift[None], kind)[:, :, None]
    mass = (shares[:, None] * segments[None])[:, :, None]
    average = dot(segments, uplift)
    from_noise = jnp.sum(mass * dual**2, axis=(0, 1)) * noise**2
    from_scatter = jnp.sum(mass * dual**2 * scatter, axis=(0, 1))  # in each of the two tables
    from_segments = dot(segments, (uplift - average[None]) ** 2)
    from_rows = (from_noise + from_segments) / outcome_rows + from_scatter * jnp.sum(1 / rows)
    everywhere = jnp.all(identified | (segments == 0)[:, None], axis=0)
    from_rows = jnp.where(everywhere, from_rows, jnp.inf)
    from_populations = spread**2 * jnp.sum(jnp.sum(mass * dual, axis=1) ** 2, axis=0)
    variance = from_rows + from_populations

    # Student's quantiles to first order, on the degrees of freedom that own effects leave.
    rarity = (from_populations > 0) / max(count - treatments - 1, 1)
    multiple = sum(z + (z**3 + z) * rarity / 4 for z in (ndtri((1 + level) / 2), ndtri(power)))
    room = (average / multiple) ** 2 - from_populations
    growth = jnp.where(room > 0, ratio(from_rows, room), jnp.inf)
    error = jnp.sqrt(variance)
    fields = error, multiple * error, growth * outcome_rows, growth * treatment_rows
    return Plan(*(field if several else field[0] for field in fields))


def _dual(rates: Array, shares: Array) -> tuple[Array, Array]:
    """V⁻¹d for each population in one segment, and whether each treatment is identified there."""
    unit = or_one(rates.max(axis=0))[None]
    rates = rates / unit
    lever = rates - dot(shares, rates)[None]
    variance = dot(lever.T * shares[None], lever)
    floor = _SINGULAR / 10 * diagonals(variance) + 1e-12 * or_one(dot(shares, rates**2))
    factor = cholesky(variance + as_diagonals(floor))
    solver = unwhiten(factor, whiten(factor, jnp.eye(len(factor))))
    return dot(lever, solver) / unit, diagonals(solver) * floor < 0.1


def _scatter(rates: Array, uplift: Array, kind: str) -> Array:
    """The variance of uᵀt about uᵀπ. A dose is taken to be a Poisson count."""
    if kind == "arms":
        return jnp.sum(rates * uplift**2, axis=2) - jnp.sum(rates * uplift, axis=2) ** 2
    return jnp.sum(uplift**2 * rates * (1 if kind == "doses" else 1 - rates), axis=2)
