"""A file may come from another party, so its arrays are checked like any input.

Compiled code trusts its indices, and one that is out of range reads other memory.
"""

from typing import Any, cast

import jax
import numpy as np

from jaxuplift.minimax.learned import Features, Rules, Scaler, Terms
from jaxuplift.stages.rates.result import KnownRates, Rates
from jaxuplift.stages.rates.saved import (
    CellRates,
    Curves,
    Function,
    Mix,
    PanelRates,
    Support,
    Units,
    curves_at,
)


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(f"it is damaged: {fault}.")


def _shapes(part: Any, **shapes: tuple[int, ...]) -> None:
    for name, wanted in shapes.items():
        actual = np.shape(getattr(part, name))
        _require(actual == wanted, f"{name} has the shape {actual}, and not {wanted}")


def _indices(part: Any, name: str, limit: int) -> None:
    index = np.asarray(getattr(part, name))
    inside = index.dtype.kind in "iu" and np.all((index >= 0) & (index < limit))
    _require(inside, f"{name} has an index that is not among 0 to {limit - 1}")


def check_learned(value: Any) -> None:
    """Every learned basis anywhere in the value."""
    for part in jax.tree.leaves(value, lambda part: isinstance(part, Features | Terms | Rules)):
        _require(not isinstance(part, Rules), "it holds rules without their columns")
        if isinstance(part, Features):
            _check_terms(part.terms, _width(part.scaler))
        elif isinstance(part, Terms):
            _check_terms(part, part.kernel.slopes.shape[-1])


def _width(scaler: Scaler) -> int:
    _shapes(scaler, values=scaler.knots.shape)
    return scaler.knots.shape[-1]


def _check_terms(terms: Terms, width: int) -> None:
    kernel, rules = terms
    _require(kernel.slopes.shape[-1] == width, "a basis has other columns than its scaler")
    _require(rules.tables.shape[-1] > 0, "a table of rules is empty")
    _shapes(rules, columns=rules.tables.shape[:-1])
    _indices(rules, "columns", width)


def check_rates(rates: Rates) -> None:
    encoding = rates.encoding
    errors = rates.errors
    count = len(encoding.populations)
    treatments = len(encoding.treatments)
    width = len(encoding.shared_columns())
    by_population = (count, treatments)
    is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(rates))
    _require(is_finite, "a number is not finite")
    _shapes(rates.first_stage, rows=(count,), strength=(treatments,))
    _shapes(rates.first_stage, rate=by_population, std_error=by_population, shrunk=by_population)
    if isinstance(rates.model, CellRates):
        groups = _check_cells(rates.model, count, treatments, width)
        features = 1
    elif isinstance(rates.model, PanelRates):
        groups = _check_panel(rates.model, treatments, width)
        features = 1
    else:
        assert isinstance(rates.model, Curves)
        groups = count
        features = _check_curves(rates.model, count, treatments, width)
    _require((rates.units is None) == (not encoding.strata), "its strata and units do not agree")
    if rates.units is not None:
        groups = _check_units(rates, rates.units)
    _shapes(
        errors,
        step=(groups, treatments, features),
        covariance=(groups, treatments * features, treatments * features),
        own_bias=(groups, treatments, treatments),
        instruments=(treatments,),
    )
    if errors.bias_form is not None:
        _shapes(errors, bias_form=(treatments, features, features))
    if rates.support is not None:
        _check_support(rates.support, count, width)


def _check_units(rates: Rates, units: Units) -> int:
    """Returns their number."""
    encoding = rates.encoding
    model = rates.model
    roles = {stratum.role for stratum in encoding.strata}
    allowed = {"nested", "crossed", "redundant", *["additive"] * isinstance(model, Curves)}
    if encoding.is_panel or isinstance(model, PanelRates):
        is_sound = len(encoding.strata) == 1 and not isinstance(model, Curves)
        allowed = {"period"} if is_sound else set()
    if encoding.is_panel and (units.tested is not None or encoding.tested is None):
        _require(np.asarray(units.tested).dtype == bool, "its cells are not marked")
        _shapes(units, tested=(len(units.keys),))
    _require(roles <= allowed and roles != {"redundant"}, f"its strata have the roles {roles}")
    unit_levels = [s.levels for s in encoding.strata if s.role in ("nested", "crossed", "period")]
    size = len(units.keys if isinstance(model, Curves | KnownRates) else model.rate)
    _shapes(
        units,
        keys=(size, 1 + len(unit_levels)),
        rows=(size,),
        noise=(size, len(encoding.treatments)),
    )
    for column, labels in zip(
        np.asarray(units.keys).T, [encoding.populations, *unit_levels], strict=True
    ):
        _indices(units._replace(keys=column), "keys", len(labels))
    if units.common is not None:
        _shapes(units, common=(size,))
        _require(np.all((units.common >= 0) & (units.common <= 1)), "common is not a share")
    if units.probes is not None:
        shape = size, np.shape(units.probes.shrunk)[-1]
        _shapes(units.probes, shrunk=shape, errors=shape)
    if units.deviations is not None:
        _require(isinstance(model, Curves), "cells have deviations")
        _shapes(units, deviations=(size, *cast(Curves, model).shared.shape))
    return size


def _check_cells(cells: CellRates, count: int, treatments: int, width: int) -> int:
    """Returns their number."""
    size = len(cells.x)
    _shapes(cells, x=(size, width), population=(size,), segment=(size,), rate=(size, treatments))
    _indices(cells, "population", count)
    _indices(cells, "segment", size)
    return size


def _check_panel(panel: PanelRates, treatments: int, width: int) -> int:
    """Returns the number of its cells."""
    _shapes(panel, rate=(len(panel.rate), treatments))
    profile = panel.profile
    if profile is not None:
        _require(_width(profile.scaler) >= width, "the scaler lacks some columns")
        _shapes(profile, centre=(treatments,))
        for function in (profile.level, profile.slope):
            _check_function(function, treatments, _width(profile.scaler))
    return len(panel.rate)


def _check_curves(curves: Curves, count: int, treatments: int, width: int) -> int:
    """Returns the number of features in their design."""
    design = curves.design
    scaled = _width(curves.scaler)
    _require(scaled >= width, "the scaler lacks some columns")
    _shapes(design, size=(treatments,), sharpness=(treatments,))
    _shapes(design, steps=(len(design.steps), treatments), columns=(len(design.columns),))
    _indices(design, "columns", width)
    features = 1 + treatments + design.steps.size + len(design.columns)
    _shapes(curves, shared=(treatments, features), deviations=(count, treatments, features))
    _check_function(curves.common, treatments, scaled)
    if curves.line is not None:
        _shapes(curves, line=(1 + scaled, treatments))
    if curves.own is not None:
        listed = np.asarray(curves.leaders)
        leaders = len(listed)
        _shapes(curves, leaders=(leaders,), blend=(leaders, treatments))
        _indices(curves, "leaders", count)
        _require(len(np.unique(listed)) == leaders, "a leader is listed twice")
        _check_function(curves.own, leaders * treatments, scaled)
    rows = np.zeros((2, width)), np.zeros(2, int), Mix(np.ones(count), np.ones((count, treatments)))
    jax.eval_shape(curves_at, curves, *rows)
    return features + treatments * (curves.own is not None)


def _check_function(function: Function | None, outputs: int, width: int) -> None:
    stacked = {len(leaf) for leaf in jax.tree.leaves(function)}
    _require(stacked == {outputs}, f"it does not hold {outputs} curve(s)")
    assert function is not None
    _check_terms(function.terms, width)


def _check_support(support: Support, count: int, width: int) -> None:
    _shapes(support, location=(width,), width=(width,), rows=(len(support.rows),))
    columns, bins, slices = support.empty.shape
    halves = range(0, 2 * width + 1, 2)
    fits = len(support.rows) in (1, 1 + count) and slices - len(support.rows) in halves
    is_map = support.empty.dtype == bool and columns == width and bins > 0
    _require(fits and is_map, "the map of its rows does not fit its columns")
