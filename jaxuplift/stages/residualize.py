"""Residual labels for the paper's estimators.

With two populations and one treatment, each table is residualized on its own, which `summarize`
and streams rely on. Any other data get the lever of `fit` in place of the population's sign.
"""

import dataclasses

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.encoding import check_agree
from jaxuplift.data.inputs import inputs
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.data.sampling import FOLDS, folds, seed_of
from jaxuplift.data.status import Status
from jaxuplift.data.tables import SeparateLabels, Table, check_complete
from jaxuplift.learner.columns import Columns, scaled
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.minimax.learned import Features, Scaler
from jaxuplift.minimax.loss import LossRows
from jaxuplift.minimax.model import Model, check_model, predict_rows
from jaxuplift.minimax.scaling import fit_scaler
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import Values, local, xp
from jaxuplift.stages.baseline import fit_baseline
from jaxuplift.stages.doubts import warn_of_doubts
from jaxuplift.stages.fit import refuse_gradient, residualized_outcomes
from jaxuplift.stages.leaks import refuse_leak
from jaxuplift.stages.rows import FEWEST_ROWS

_SHARE_EFFORT = Effort(kernel_steps=2, max_rules=3)
_GAP_EFFORT = Effort(kernel_steps=6, max_rules=6)
_LEAST_SHARE = 0.1  # of a population's overall share: keeps v(x) away from zero


def residualize(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Replace the paper's labels by residual ones, which carry far less noise.

    Each table is regressed on x alone, out of fold. With ỹ, t̃ and s̃ the residuals of the labels and
    of the population's sign, and v(x) the variance of that sign,

        z = s̃·ỹ / v(x),    w = 2·s̃·t̃ / v(x).

    The result is accepted wherever data is, and with two populations it may hold just one table.
    With more populations or treatments, cells or fitted rates, the lever takes the place of s̃/v.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.

    Returns:
        The same data, with residual labels attached.

    >>> ju.residualize(key, data).outcomes.residualized
    True
    """
    check_complete(data, FEWEST_ROWS)
    if data.is_papers_case:
        return with_residual_labels(key, data)
    residualized = residualized_outcomes(key, data)
    if not is_transformed((key, data)):
        warn_of_doubts(residualized, data)
    outcomes = residualized.on_lever(data.outcome_table())
    return dataclasses.replace(data, outcomes=outcomes, lever_checksum=data.treatment_checksum())


def _with_residuals(
    key: Array, data: SeparateLabels, name: str
) -> tuple[Table, Scaler, Columns, Values]:
    """The table with its mean and its share, and the scaler, columns and folds that gave them."""
    refuse_gradient(data)
    table = local(data.table_of(name))
    rows = inputs(data, name)
    scaler = fit_scaler(rows.x, rows.weight, 1 if name == "outcomes" else MIN_GROUP)
    columns = scaled(scaler, rows.x)
    fold = folds(seed_of(key), data, name, FOLDS)
    first = 1.0 * (rows.population == 0)
    share = table.share
    given = table.mean
    if share is None:
        share = regress(columns, first, 1.0, rows.weight, fold, _SHARE_EFFORT).held_out
        overall = mean(first, rows.weight)
        share = xp.clip(share, _LEAST_SHARE * overall, 1 - _LEAST_SHARE * (1 - overall))
    if given is None:
        _, given = fit_baseline(columns, table.label, rows.weight, fold)
    elif table.share is None and not is_transformed((key, data)):
        supplied = f"{name.removesuffix('s')}_mean", np.asarray(given, float), table.label - given
        refuse_leak(*supplied, (first - share)[:, None], (columns, rows.weight, fold))
    return table._replace(mean=given, share=share), scaler, columns, fold


def with_residual_labels(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Each table with its mean and its share, given x."""

    def complete(name: str, table: Table) -> Table:
        if table.residualized:
            return table
        done = _with_residuals(key, data, name)[0]
        return table._replace(mean=checks.on_device(done.mean), share=checks.on_device(done.share))

    return dataclasses.replace(data.map(complete), fitted=data.fitted)


def gap_loss_rows(key: Array, data: SeparateLabels, gap: Model | None) -> LossRows:
    """The outcome rows, whose lever is s̃·Δ/2."""
    outcomes = with_residual_labels(key, dataclasses.replace(data, treatments=None))
    table = local(outcomes.table_of("outcomes"))
    if gap is not None:
        check_model(gap)
        check_agree(gap.encoding, data.encoding, labels=True)
        table = table._replace(gap=predict_rows(gap, table.x)[:, 0])
    if table.gap is None:
        raise ValueError("A summary of the outcomes needs gap=, the treatment table's fit_gap.")
    return LossRows(table.x, table.residuals()[0], table.lever()[:, None], table.mass)


def fit_gap(key: Array, data: SeparateLabels) -> Model:
    """A model of the policy gap π_0(x) - π_1(x), from the treatment table alone.

    `predict` and `save` take it. Population 0 is the first of `data.encoding.populations`.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.

    Returns:
        A `Model` of the gap.

    >>> gap = ju.predict(ju.fit_gap(key, data), draw.x_test)
    >>> bool(0.4 < gap.mean() < 0.6)
    True
    """
    check_complete(data, FEWEST_ROWS)
    if data.treatments is None:
        raise ValueError("The policy gap needs the treatment table, which the data lack.")
    if not data.is_papers_case:
        raise ValueError(
            "fit_gap takes rows of two populations and one treatment, with no strata. "
            "Use fit_rates."
        )
    table, scaler, columns, fold = _with_residuals(key, data, "treatments")
    label, sign, _ = table.residuals()
    fitted = regress(columns, label, sign / 2, table.mass, fold, _GAP_EFFORT).regression
    status = xp.where(xp.isfinite(fitted.alpha()).all(), Status.OK, Status.SINGULAR)
    limit = xp.asarray(np.inf if data.encoding.kind == "doses" else 1.0)
    return checks.tree_on_device(
        Model(Features(scaler, fitted.terms), fitted.alpha(), status, data.encoding, limit)
    )
