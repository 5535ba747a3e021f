"""Residual labels and the policy gap, each fitted without the fold of the row that uses it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import TABLES, SeparateLabels, Table, check_complete
from jaxuplift.core.linalg import mean
from jaxuplift.core.model import Model
from jaxuplift.core.sampling import folds, pad, round_size
from jaxuplift.core.status import Status, status_unless
from jaxuplift.nuisances.ratios import density_ratio
from jaxuplift.nuisances.regression import (
    FOLDS,
    KERNEL_ROWS,
    Effort,
    Regression,
    out_of_fold,
    regress,
)
from jaxuplift.nuisances.rules import RULES

FEWEST_ROWS = FOLDS  # in each of the four samples
STAGES = 6  # how often `cross_fit` reports progress

# The uplift gets the most, because an error in a mean or a share only adds a little noise.
EFFORT = {
    "share": Effort(2, 3),
    "mean": Effort(5, 5),
    "gap": Effort(6, 6),
    "uplift": Effort(8, RULES),
}
MORE_CENTERS = 160  # for the uplift on a long table, whose error would otherwise stop falling


class CrossFit(NamedTuple):
    """Both tables with `mean`, `share` and `gap` filled in. They may end in rows of no weight."""

    outcomes: Table
    treatments: Table
    outcome_folds: Array
    treatment_folds: Array
    transport: Array  # ρ: the outcome table's density over the treatment table's, at its rows


def padded(data: SeparateLabels) -> SeparateLabels:
    """Pad the tables to round sizes, and to the same one if that wastes little."""
    sizes = {name: round_size(len(table.x)) for name, table in data.tables().items()}
    largest = max(sizes.values())
    shared = largest <= min(KERNEL_ROWS, 2 * min(sizes.values()) + 4096)
    return data.map(lambda name, table: pad(table, largest if shared else sizes[name]))


def _folds(key: Array, name: str, table: Table, clusters: int) -> Array:
    return folds(
        key, TABLES.index(name), table._replace(mean=None, share=None, gap=None), FOLDS, clusters
    )


@compiled()
def _problem(table: Table) -> dict[str, tuple[Array, Array]]:
    """The label and multiplier of each regression that the table is ready for."""
    ones = jnp.ones_like(table.label)
    problems = {"share": ((table.sign + 1) / 2, ones), "mean": (table.label, ones)}
    if table.residualized:
        label, sign, _ = table.residuals()
        problems["gap"] = label, sign / 2
        if table.gap is not None:
            problems["uplift"] = label, table.lever()
    return problems


def regression(what: str, table: Table, fold: Array) -> Regression:
    """Fit the table's "share" or "mean", or from their residuals the "gap", then the "uplift"."""
    effort = EFFORT[what]
    if what == "uplift" and len(table.x) > KERNEL_ROWS:
        effort = effort._replace(centers=MORE_CENTERS)
    return regress(table.x, *_problem(table)[what], table.mass, fold, effort)


@compiled()
def _bounded_share(share: Array, table: Table) -> Array:
    """Keep v(x) away from zero, at ten times less than the overall share on either side."""
    overall = mean((table.sign + 1) / 2, table.mass)
    return jnp.clip(share, overall / 10, 1 - (1 - overall) / 10)


def _residualized(table: Table, fold: Array, tick: Callable[[], Any] = lambda: None) -> Table:
    fitted = {}
    for what in ("share", "mean"):
        if getattr(table, what) is None:
            fitted[what] = out_of_fold(regression(what, table, fold), table.x, fold)
        tick()
    if "share" in fitted:
        fitted["share"] = _bounded_share(fitted["share"], table)
    return table._replace(**fitted)


def residualize(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Replace the paper's labels by residual ones, which carry far less noise.

    Each table is regressed on x alone, out of fold. With ỹ, t̃ and s̃ the residuals of the labels and
    of the population's sign, and v(x) the variance of that sign,

        z = s̃·ỹ / v(x),    w = 2·s̃·t̃ / v(x).

    The result is accepted wherever data is. It may hold just one table.

    >>> ju.residualize(key, data).outcomes.residualized
    True
    """
    check_complete(data, FEWEST_ROWS)

    def complete(name: str, table: Table) -> Table:
        done = _residualized(table, _folds(key, name, table, data.clusters))
        original = data.tables()[name]
        mean, share = (field[: len(original.x)] for field in (done.mean, done.share))  # type: ignore[index]
        return original._replace(mean=mean, share=share)

    return padded(data).map(complete)


def fit_gap(key: Array, data: SeparateLabels) -> Model:
    """A model of the policy gap π_0(x) - π_1(x), from the treatment table alone.

    `predict` and `save` take it. Population 0 is the first of `data.encoding.populations`.

    >>> gap = ju.predict(ju.fit_gap(key, data), draw.x_test)
    >>> bool(0.4 < gap.mean() < 0.6)
    True
    """
    check_complete(data, FEWEST_ROWS)
    table = padded(data).treatments
    if table is None:
        raise ValueError("The policy gap needs the treatment table, which the data lack.")
    fold = _folds(key, "treatments", table, data.clusters)
    fitted = regression("gap", _residualized(table, fold), fold)
    alpha = fitted.coefficients.mean(axis=0)
    status = status_unless(jnp.isfinite(alpha).all(), Status.SINGULAR)
    return Model(fitted.features, alpha, status, data.encoding, limit=jnp.ones(()))


def cross_fit(key: Array, data: SeparateLabels, tick: Callable[[], Any] = lambda: None) -> CrossFit:
    """Estimate every nuisance that the data do not carry yet, calling `tick` after each."""
    check_complete(data, FEWEST_ROWS)
    tables = padded(data).both()
    fold = [_folds(key, n, table, data.clusters) for n, table in zip(TABLES, tables, strict=True)]
    outcomes, treatments = (_residualized(*job, tick) for job in zip(tables, fold, strict=True))
    if outcomes.gap is None or treatments.gap is None:
        gap = regression("gap", treatments, fold[1])
        outcomes, treatments = (
            table._replace(gap=_gap_at(gap, table, rows, table is outcomes and not data.clusters))
            for table, rows in zip((outcomes, treatments), fold, strict=True)
        )
    tick()
    transport = density_ratio(treatments.x, treatments.mass, outcomes.x, outcomes.mass)
    tick()
    return CrossFit(outcomes, treatments, fold[0], fold[1], transport)


def _gap_at(gap: Regression, table: Table, fold: Array, independent: bool) -> Array:
    """Rows that had no part in the fit can use the mean of every fold's."""
    return jnp.clip(out_of_fold(gap.averaged() if independent else gap, table.x, fold), -1, 1)
