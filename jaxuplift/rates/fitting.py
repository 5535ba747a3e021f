"""The treatment side, reduced to rates: all that the outcome side needs to know of it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuplift.arrays.groups import group_lines, group_sums
from jaxuplift.arrays.linalg import dot, mean, normalised, ratio
from jaxuplift.arrays.matrices import orthonormal
from jaxuplift.arrays.tracing import is_traced
from jaxuplift.arrays.values import Values, as_columns, local, xp
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import Inputs, counted_by_population, inputs
from jaxuplift.data.printing import aligned
from jaxuplift.data.sampling import folds
from jaxuplift.data.tables import RowRates, SeparateLabels
from jaxuplift.learner.problem import FOLDS
from jaxuplift.learner.scaling import fit_scaler
from jaxuplift.models.learned import Scaler
from jaxuplift.rates.cells import fit_cell_rates
from jaxuplift.rates.columns import scaled_columns
from jaxuplift.rates.curves import Fitted, fit_curves, fit_design
from jaxuplift.rates.errors import (
    Influence,
    cell_errors,
    cell_noise,
    fitted_contrast,
    row_errors,
    row_noise,
    well_measured,
)
from jaxuplift.rates.saved import (
    CellRates,
    Curves,
    FirstStage,
    RateErrors,
    Support,
    cell_rates_at,
    curves_at,
)
from jaxuplift.rates.strength import Contrast, Noise, is_identified, strength
from jaxuplift.rates.support import fit_support, is_supported

MIN_GROUP = 20  # rows: the rates hold no value that fewer stand behind
PRINTED_POPULATIONS = 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Rates:
    """The result of `fit_rates`. Pass it in place of the treatment table, or print it."""

    model: Curves | CellRates
    errors: RateErrors
    support: Support | None
    first_stage: FirstStage
    encoding: Encoding = dataclasses.field(metadata={"static": True})

    def table(self) -> dict[str, list[Any]]:
        """Each population's rates, as columns for a pandas or Polars `DataFrame`."""
        stage, names = jax.device_get(self.first_stage), self.encoding.treatments
        columns: dict[str, list[Any]] = {"population": [*self.encoding.populations]}
        columns["rows"] = stage.rows.astype(float).tolist()
        for name, rate, error in zip(names, stage.rate.T, stage.std_error.T, strict=True):
            prefix = f"{name} " * (len(names) > 1)
            columns |= {f"{prefix}rate": rate.tolist(), f"{prefix}std_error": error.tolist()}
        return columns

    def __repr__(self) -> str:
        if is_traced(self):
            return "Rates(traced)"
        strengths = zip(
            self.encoding.treatments, np.asarray(self.first_stage.strength), strict=True
        )
        lines = [
            f"The rates of {name} differ by {z:,.1f} standard errors"
            + ("." if is_identified(z) else ", so its uplift is not identified.")
            for name, z in strengths
        ]
        return "\n".join([*lines, aligned(self.table(), PRINTED_POPULATIONS)])


def anonymous_scaler(rows: Inputs) -> Scaler:
    """A scaler that may be sent. It ignores weights, by which one row could decide a knot."""
    return fit_scaler(rows.x, 1.0 * (rows.weight > 0), MIN_GROUP)


def learn_rates(seed: Values, data: SeparateLabels) -> tuple[Rates, Influence | None]:
    """The rates of the data's treatment table, whether it holds rows or cells."""
    rows, annex = inputs(data, "treatments"), local(data.annex("treatments"))
    table, count = local(data.tables()["treatments"]), len(data.encoding.populations)
    rows = rows if data.has_cells else counted_by_population(rows, count)
    influence, support = None, None
    scaler = fit_scaler(rows.x, rows.weight) if data.has_cells else anonymous_scaler(rows)
    scaler, columns, described = scaled_columns(rows, scaler, count)
    fixed = orthonormal(
        xp.asarray(columns.z[:, : len(described)] * described[None], float), rows.weight
    )
    model: Curves | CellRates
    if data.has_cells:
        variance = xp.asarray(as_columns(annex.noise), float)
        model, fitted = fit_cell_rates(columns, rows, variance, count)
        noise = cell_noise(rows.label, variance, table.weight, data.encoding.kind == "arms")
        errors = cell_errors(rows, fitted, noise, well_measured(rows, fitted, noise, fixed, count))
    else:
        if annex.known is None:
            is_guided = table.mean is not None and not table.residualized
            guide = as_columns(table.mean) if is_guided else rows.label
            fold = folds(seed, data, "treatments", FOLDS)
            model, fitted = fit_curves(scaler, columns, rows, guide, fold, count)
        else:
            centre = annex.known.centre
            model = Curves(scaler, fit_design(columns, rows, centre, count))
            design, none = model.design(columns.z, centre), 0 * centre
            fitted = Fitted(annex.known, design, none, none[0], None)
        clusters = 0 if data.nested else data.clusters
        noise = row_noise(rows, fitted, clusters)
        measured = well_measured(rows, fitted, noise, fixed, count)
        errors, pulls = row_errors(rows, fitted, noise, measured)
        influence = pulls if clusters else None
        support = fit_support(rows, count) if annex.known is None else None
    sizes = group_sums(table.weight if data.has_cells else table.weight > 0, rows.population, count)
    stage = _first_stage(rows, fitted, noise, sizes)
    return Rates(model, errors, support, stage, data.encoding), influence


def _first_stage(rows: Inputs, fitted: Fitted, noise: Noise, sizes: Values) -> FirstStage:
    count, treatments = len(sizes), rows.label.shape[1]
    totals = group_sums(rows.weight, rows.population, count)
    part = ratio(rows.weight, totals[rows.population])[:, None]

    def means(values: Values) -> Values:
        return group_sums(part * values, rows.population, count)

    # The fitted lever finds policies that cross. The plain means are sharper when they do not.
    residual, present = rows.label - fitted.rates.centre, xp.sum(sizes > 0)
    residual = residual - mean(residual, rows.weight)[None]
    leverage = (part - normalised(rows.weight)[:, None]) * xp.ones((1, treatments))
    plain = Contrast(
        means(residual)[rows.population], leverage, (present - 1.0) * xp.ones(treatments)
    )
    z = xp.maximum(
        strength(plain, residual, rows.weight, noise),
        strength(fitted_contrast(fitted), residual, rows.weight, noise),
    )
    rate = means(rows.label)
    scatter = noise
    if fitted.posterior is not None:
        scatter = noise._replace(root=rows.label - rate[rows.population])
    error = xp.sqrt(means(part * scatter.along(np.eye(treatments))))
    return FirstStage(sizes, rate, error, means(fitted.rates.own), z)


class RatesAtRows(NamedTuple):
    """The rates at the outcome rows."""

    rates: RowRates
    covered: Values  # whether the treatment side has data there
    design: Values  # with `group`, what the errors of the rates are functions of
    group: Values
    step: Values  # (rows, treatments)

    def apart(self) -> Values:
        return self.rates.own - self.rates.centre

    def calibrated(self, calibration: Values) -> Values:
        return dot(self.apart(), calibration.T)


def reach(rates: Rates, data: SeparateLabels, rows: Inputs) -> RatesAtRows:
    annex, shared = local(data.annex("outcomes")), data.encoding.shared_columns()
    x = rows.x if shared == [*range(rows.x.shape[1])] else rows.x[:, np.array(shared, int)]
    covered = xp.ones(len(x), bool) if annex.cell is None else annex.cell >= 0
    shares = normalised(
        group_sums(rows.weight * covered, rows.population, len(data.encoding.populations))
    )
    if isinstance(rates.model, CellRates):
        group, design = xp.maximum(annex.cell, 0), xp.ones((len(x), 1))
        found = cell_rates_at(rates.model, group, shares)
    else:
        group = rows.population
        found, design = curves_at(rates.model, x, group, shares, annex.known)
    if rates.support is not None:
        covered = covered & is_supported(rates.support, x, rows.population, rows.weight)
    return RatesAtRows(
        found, covered, design, group, group_lines(rates.errors.step, (design, group))
    )
