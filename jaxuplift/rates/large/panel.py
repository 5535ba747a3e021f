"""A panel's rates, from a treatment table that is not in memory.

One pass gives each cell's moments. Nothing later corrects the profile in x, so a second pass
carries it from the sample's fit to that of all rows.
"""

import dataclasses

import numpy as np

from jaxuplift.data.inputs import inputs
from jaxuplift.data.large import Batch, Stream
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.columns import scaled
from jaxuplift.learner.large import Sums, structure_of
from jaxuplift.learner.problem import Problem
from jaxuplift.learner.regression import out_of_fold
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import diagonals, ratio
from jaxuplift.numerics.values import Values, pick, stack
from jaxuplift.rates.fitting import Rates
from jaxuplift.rates.panel import (
    ProfileRows,
    as_function,
    fit_profile,
    profile_rows,
    with_cell_moments,
)
from jaxuplift.rates.saved import PanelRates, Profile


def large_panel_rates(seed: Values, data: SeparateLabels, stream: Stream) -> Rates:
    cell, cells = (
        np.maximum(np.asarray(data.table_of("treatments").unit), 0),
        len(np.asarray(data.units)),
    )
    of_places = cell[stream.example]

    def grams(batch: Batch) -> Values:
        label = inputs(batch.data, "treatments").label
        columns = np.column_stack([np.ones(len(label)), label])
        products = (batch.weight()[:, None] * columns)[:, :, None] * columns[:, None]
        return group_sums(products, of_places[batch.place], cells)

    _, totals, squares = stream.by_group(cell, cells)
    second = ratio(stream.total(grams), totals[:, None, None])
    rate = second[:, 0, 1:]
    scatter = second[:, 1:, 1:] - rate[:, :, None] * rate[:, None]
    scatter = (
        scatter * (diagonals(scatter) > 0)[:, None]
    )  # rounding must leave no negative variance
    profile = _profile(seed, data, stream, rate[of_places], totals[of_places])
    return with_cell_moments(data, PanelRates(rate, profile), scatter, ratio(totals**2, squares))


def _profile(
    seed: Values, data: SeparateLabels, stream: Stream, rate: Values, totals: Values
) -> Profile | None:
    """By place, `rate` and `totals` are the mean of t and the sum of the weights in its cell."""
    sample = Batch(dataclasses.replace(data, outcomes=None), stream.place, len(rate))

    def parts(batch: Batch) -> np.ndarray:
        own, copies = batch.weight(), batch.data.table_of("treatments").copies
        return ratio(own if copies is None else own / np.asarray(copies), totals[batch.place])

    if (found := fit_profile(seed, data, parts(sample), rate[stream.place])) is None:
        return None
    (profile, *fits), (size, total, square) = found, stream.powers.sum(axis=1)
    firsts = [pick(fit, j) for fit in fits for j in range(rate.shape[1])]

    def rows_of(batch: Batch) -> ProfileRows:
        rows = inputs(batch.data, "treatments")._replace(weight=batch.weight() * total / square)
        return profile_rows(rows, parts(batch), rate[batch.place], profile.centre)

    reliability = rows_of(sample).reliability()

    def problems(batch: Batch) -> list[tuple[Problem, Values]]:
        """Each treatment's a, and then each one's b. Their multipliers are orthogonal."""
        z = scaled(profile.scaler, inputs(batch.data, "treatments").x).z
        rows, fold = rows_of(batch), folds(seed, batch.data, "treatments", FOLDS)
        expected = (rows.others * reliability).T
        level, slope = np.split(np.array([out_of_fold(one, z, fold) for one in firsts]), 2)
        residual = rows.label.T - level - (1 + slope) * expected
        labels, multipliers = [*residual, *residual], [*np.ones_like(expected), *expected]
        return [
            (Problem(z, label, multiplier, rows.weight, fold), start)
            for label, multiplier, start in zip(labels, multipliers, [*level, *slope], strict=True)
        ]

    # A treatment has no outliers to guard against, so nothing is winsorized.
    structures = [
        structure_of(first, *problem, 1.0)._replace(bound=np.inf)
        for first, problem in zip(firsts, problems(sample), strict=True)
    ]

    def sums(batch: Batch) -> list[Sums]:
        return [s.sums(*own, size) for s, own in zip(structures, problems(batch), strict=True)]

    fitted = [s.solved(own)[0] for s, own in zip(structures, stream.total(sums), strict=True)]
    level, slope = (stack(own) for own in (fitted[: rate.shape[1]], fitted[rate.shape[1] :]))
    return profile._replace(level=as_function(level), slope=as_function(slope))
