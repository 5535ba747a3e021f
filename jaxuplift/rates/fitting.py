"""The treatment side, reduced to rates: all that the outcome side needs to know of it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import counted_by_population, inputs, population_columns
from jaxuplift.data.printing import aligned, html_table, html_text
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.learner.columns import fit_columns
from jaxuplift.minimax.learned import Scaler
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import diagonals, ratio
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values, as_columns, local, xp
from jaxuplift.rates.cells import fit_cell_rates
from jaxuplift.rates.curves import Fitted, fit_curves, fit_design, mix_of
from jaxuplift.rates.errors import Influence, cell_covariances, cell_errors, row_errors
from jaxuplift.rates.layout import NO_INFLATION, layout_of
from jaxuplift.rates.saved import (
    CellRates,
    Curves,
    Design,
    FirstStage,
    PanelRates,
    RateErrors,
    Support,
    Units,
)
from jaxuplift.rates.support import fit_support
from jaxuplift.rates.units import fit_units, units_of

PRINTED_POPULATIONS = 20


class KnownRates(NamedTuple):
    """The user gives the rates at each row, so only their errors need a design."""

    scaler: Scaler
    design: Design


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Rates:
    """The result of `fit_rates`. Pass it in place of the treatment table, or print it."""

    model: Curves | CellRates | PanelRates | KnownRates
    errors: RateErrors
    support: Support | None
    first_stage: FirstStage
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    units: Units | None = None
    # Why a file of these would expose a person, if it would. `save` then refuses.
    exposure: str = dataclasses.field(default="", metadata={"static": True})

    def owners(self) -> Values:
        """The population of each group of the errors."""
        if self.units is not None:
            return self.units.keys[:, 0]
        if isinstance(self.model, CellRates):
            return self.model.population
        return xp.arange(len(self.encoding.populations))

    def table(self) -> dict[str, list[Any]]:
        """Each population's rates, as columns for a pandas or Polars `DataFrame`."""
        stage, names = jax.device_get(self.first_stage), self.encoding.treatments
        columns: dict[str, list[Any]] = {"population": [*self.encoding.populations]}
        columns["rows"] = stage.rows.astype(float).tolist()
        for name, rate, error in zip(names, stage.rate.T, stage.std_error.T, strict=True):
            prefix = f"{name} " * (len(names) > 1)
            columns |= {f"{prefix}rate": rate.tolist(), f"{prefix}std_error": error.tolist()}
        return columns

    def _strengths(self) -> list[str]:
        strengths = np.asarray(self.first_stage.strength)
        return [
            f"The rates of {name} differ by {z:,.1f} standard errors"
            + ("." if is_identified(z) else ", so its uplift is not identified.")
            for name, z in zip(self.encoding.treatments, strengths, strict=True)
        ]

    def __repr__(self) -> str:
        if is_traced(self):
            return "Rates(traced)"
        return "\n".join([*self._strengths(), aligned(self.table(), PRINTED_POPULATIONS)])

    def _repr_html_(self) -> str:
        return html_text(*self._strengths()) + html_table(self.table())


def learn_rates(seed: Values, data: SeparateLabels) -> tuple[Rates, Influence | None]:
    """The rates of a treatment table of rows or cells, unless it is a panel's."""
    rows, count = inputs(data, "treatments"), len(data.encoding.populations)
    if data.has_cells:
        return _from_cells(rows, data), None
    rows, known = counted_by_population(rows, count), local(data.table_of("treatments").known)
    table, clusters = data.table_of("treatments"), data.clusters * (not data.nested)
    scaler, columns = fit_columns(rows.x, rows.weight, population_columns(rows, count), MIN_GROUP)
    layout, net = layout_of(rows, data.encoding, data.units), rows
    model: Curves | KnownRates
    if known is None:
        supplied = None if table.mean is None or table.residualized else as_columns(table.mean)
        fold = folds(seed, data, "treatments", FOLDS)
        model, net, fitted, layout = fit_curves(
            scaler, columns, rows, local(supplied), fold, layout
        )
    else:
        model = KnownRates(scaler, fit_design(columns, rows, known.centre, count, layout.groups()))
        design = model.design(columns.z, known.centre)
        fitted = Fitted(known, design, leverage=0 * known.own, freedom=0 * known.own[0])
    inflation = layout.inflation().times(fitted.inflation) if known is None else NO_INFLATION
    deviations = None
    if data.units is not None:
        keys = local(data.units)
        deviations, fitted = fit_units(keys[:, 0], model.design, net, fitted, layout)
    by_unit = net._replace(population=layout.unit)
    errors, clustering, influence, noise = row_errors(
        by_unit, fitted, layout.units, clusters, inflation
    )
    units = None
    if data.units is not None:
        counts = group_sums(rows.weight, layout.unit, layout.units)
        units = units_of(Units(keys, counts, noise, deviations), fitted, layout)
    scatter = (rows.label - mix_of(rows, count).overall[rows.population]) ** 2
    sizes = group_sums(local(table.weight) > 0, rows.population, count)
    summary = _summary(rows, fitted, clustering * scatter, sizes)
    support = fit_support(rows, count) if known is None else None
    return Rates(model, errors, support, summary, data.encoding, units), influence


def _from_cells(cells: Table, data: SeparateLabels) -> Rates:
    people, count = local(data.table_of("treatments").weight), len(data.encoding.populations)
    variance = as_columns(xp.asarray(data.table_of("treatments").noise, float))
    _, columns = fit_columns(cells.x, cells.weight, population_columns(cells, count))
    layout = layout_of(cells, data.encoding, None).with_prior(cells.label, of_cells=True)
    net = cells._replace(label=cells.label - layout.effects(cells.label))
    model, fitted = fit_cell_rates(columns, net, variance, count, layout.absorbed())
    covariance = cell_covariances(cells.label, variance, people, data.encoding.kind == "arms")
    errors = cell_errors(net, fitted, covariance, count)
    sizes = group_sums(people, cells.population, count)
    summary = _summary(cells, fitted, diagonals(covariance), sizes)
    units = None
    if cells.strata is not None:
        noise = fitted.leverage**2 * diagonals(covariance)
        keys = xp.column_stack([cells.population, cells.strata])
        by_cell = layout._replace(unit=xp.arange(len(keys)), units=len(keys))
        units = units_of(Units(keys, people, noise, None), fitted, by_cell)
    return Rates(model, errors, None, summary, data.encoding, units)


def _summary(rows: Table, fitted: Fitted, variance: Values, sizes: Values) -> FirstStage:
    """Each population's means. Only `fit_rates` fills in the strength: `fit` measures its own."""
    totals = group_sums(rows.weight, rows.population, len(sizes))
    part = ratio(rows.weight, totals[rows.population])[:, None]
    rate, square, shrunk = (
        group_sums(part * values, rows.population, len(sizes))
        for values in (rows.label, part * variance, fitted.rates.own)
    )
    return FirstStage(sizes, rate, xp.sqrt(square), shrunk, strength=0 * rate[0])
