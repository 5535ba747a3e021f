"""Residual labels for the paper's estimators, and the paper's policy gap."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxuplift.arrays.linalg import (
    dot,
    gram,
    mean,
    normalised,
    ratio,
)
from jaxuplift.arrays.matrices import eigenpairs
from jaxuplift.arrays.tracing import is_transformed
from jaxuplift.arrays.values import Values, local, xp
from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs
from jaxuplift.data.sampling import folds, seed_of
from jaxuplift.data.status import Status, warn
from jaxuplift.data.tables import Annex, SeparateLabels, Table, check_complete
from jaxuplift.learner.problem import FOLDS
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.scaling import Columns, fit_scaler, scaled
from jaxuplift.models.learned import Features, Scaler
from jaxuplift.models.model import Model
from jaxuplift.rates.fitting import anonymous_scaler
from jaxuplift.uplift.baseline import fit_baseline
from jaxuplift.uplift.doubts import warn_of_doubts
from jaxuplift.uplift.leaks import leak_warning, leaks
from jaxuplift.uplift.rows import FEWEST_ROWS, ResidualizedRows, residualized_rows

_SHARE_EFFORT = Effort(kernel_steps=2, max_rules=3)
_GAP_EFFORT = Effort(kernel_steps=6, max_rules=6)
_LEAST_SHARE = 0.1  # of a population's overall share: keeps v(x) away from zero
_LEAST_LEVER = 1e-4  # of the largest variance: a weaker direction of the levers is noise


class _Prepared(NamedTuple):
    table: Table  # with its mean and its share
    scaler: Scaler
    columns: Columns
    fold: Values


def _with_residuals(key: Array, data: SeparateLabels, name: str) -> _Prepared:
    table, rows = local(data.tables()[name]), inputs(data, name)
    scaler = fit_scaler(rows.x, rows.weight) if name == "outcomes" else anonymous_scaler(rows)
    columns, fold = scaled(scaler, rows.x), folds(seed_of(key), data, name, FOLDS)
    first, is_supplied = (
        1.0 * (rows.population == 0),
        table.mean is not None and table.share is None,
    )
    if table.share is None:
        share = regress(columns, first, 1.0, rows.weight, fold, _SHARE_EFFORT).held_out
        overall = mean(first, rows.weight)
        table = table._replace(
            share=xp.clip(share, _LEAST_SHARE * overall, 1 - _LEAST_SHARE * (1 - overall))
        )
    if table.mean is None:
        table = table._replace(mean=fit_baseline(columns, table.label, rows.weight, fold))
    if is_supplied and not is_transformed((key, data)):
        supplied, lever = np.asarray(table.mean, float), (first - table.share)[:, None]
        if leaks(supplied, table.label - supplied, lever, columns, rows.weight, fold):
            warn(leak_warning(f"{name.removesuffix('s')}_mean"))
    return _Prepared(table, scaler, columns, fold)


def residualize(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Replace the paper's labels by residual ones, which carry far less noise.

    Each table is regressed on x alone, out of fold. With ỹ, t̃ and s̃ the residuals of the labels and
    of the population's sign, and v(x) the variance of that sign,

        z = s̃·ỹ / v(x),    w = 2·s̃·t̃ / v(x).

    The result is accepted wherever data is, and with two populations it may hold just one table.
    With more populations or treatments, cells or fitted rates, the lever takes the place of s̃/v.

    >>> ju.residualize(key, data).outcomes.residualized
    True
    """
    check_complete(data, FEWEST_ROWS)
    if not data.is_papers_case:
        rows = residualized_rows(key, data)
        if not is_transformed((key, data)):
            warn_of_doubts(rows, data)
        return dataclasses.replace(_on_lever(rows, data), fitted=data.fitted)

    def complete(name: str, table: Table) -> Table:
        if table.residualized:
            return table
        done = _with_residuals(key, data, name).table
        return table._replace(mean=checks.on_device(done.mean), share=checks.on_device(done.share))

    return dataclasses.replace(data.map(complete), fitted=data.fitted)


def _on_lever(rows: ResidualizedRows, data: SeparateLabels) -> SeparateLabels:
    lever = rows.lever.value
    scale = ratio(1.0, xp.sqrt(mean(lever**2, rows.weight)))[None]
    values, vectors = eigenpairs(gram(lever * scale, normalised(rows.weight), lever * scale))
    sizes = xp.sqrt(xp.where(values > _LEAST_LEVER * values[-1], values, 0))
    whitened = rows.corrected().along((dot(ratio(vectors, sizes[None]), vectors.T) * scale)[None])
    lever, contrast, response = map(checks.on_device, (lever, whitened.lever, whitened.response()))

    def annexed(name: str, annex: Annex) -> Annex:
        levers = annex._replace(lever=lever, contrast=contrast, response=response)
        return levers if name == "outcomes" else annex

    baseline = checks.on_device(local(data.outcome_table().label) - rows.label)
    data = data.map(lambda name, t: t._replace(mean=baseline) if name == "outcomes" else t)
    return data.map_annexes(annexed)


def fit_gap(key: Array, data: SeparateLabels) -> Model:
    """A model of the policy gap π_0(x) - π_1(x), from the treatment table alone.

    `predict` and `save` take it. Population 0 is the first of `data.encoding.populations`.

    >>> gap = ju.predict(ju.fit_gap(key, data), draw.x_test)
    >>> bool(0.4 < gap.mean() < 0.6)
    True
    """
    check_complete(data, FEWEST_ROWS)
    if data.treatments is None:
        raise ValueError("The policy gap needs the treatment table, which the data lack.")
    if not data.is_papers_case:
        raise ValueError("fit_gap takes rows of two populations and one treatment. Use fit_rates.")
    table, scaler, columns, fold = _with_residuals(key, data, "treatments")
    label, sign, _ = table.residuals()
    fitted = regress(columns, label, sign / 2, table.mass, fold, _GAP_EFFORT).regression
    status = xp.where(xp.isfinite(fitted.alpha()).all(), Status.OK, Status.SINGULAR)
    limit = xp.asarray(np.inf if data.encoding.kind == "doses" else 1.0)
    return checks.tree_on_device(
        Model(Features(scaler, fitted.terms), fitted.alpha(), status, data.encoding, limit)
    )
