"""A panel's part in `diagnose`."""

import numpy as np

from jaxuplift.answers.diagnostics.diagnosis import Populations
from jaxuplift.answers.diagnostics.linear_tables import linear_regression, linear_table
from jaxuplift.answers.diagnostics.two_stage import (
    Textbook,
    TextbookFirstStage,
    f_statistic,
    textbook,
)
from jaxuplift.answers.scores.means import Scores
from jaxuplift.data.tables import Data
from jaxuplift.designs.panel.residuals import comparison_of
from jaxuplift.numerics.linalg import diagonals, mean, ratio
from jaxuplift.stages.rates.saved import CellRates, PanelRates


def region_contrasts(scores: Scores) -> Populations:
    """Each region's own contrast over the periods, such as after the launch less before it."""
    encoding = scores.data.encoding
    comparison = comparison_of(scores.fitted.residualized)
    grid = comparison.grid
    contrast = comparison.whole.contrasts[0]
    slope = comparison.whole.value
    residual = comparison.residuals(slope)
    errors = comparison.errors(contrast, residual, slope).sizes
    # A control region's weights are negative where the tested regions' are positive.
    sign = np.sign(contrast @ grid.tested.sum(axis=0) + comparison.is_always_on)
    size = sign * np.abs(contrast).sum(axis=1) / 2
    rates = grid.means(scores.fitted.rows.first_stage.unshrunk)
    lever = ratio(np.einsum("rs,rsj->rj", contrast, rates), size[:, None])
    misfit = ratio(np.sum(contrast * grid.means(residual), axis=1), size)
    return Populations(
        labels=encoding.populations,
        treatments=encoding.treatments,
        rate=np.asarray(comparison.rates.fitted.first_stage.rate, float),
        lever=lever,
        outcome=np.where(size != 0, lever @ slope + misfit, np.nan),
        std_error=ratio(errors, np.abs(size)),
        misfit=misfit,
        slope=slope,
    )


def two_way_two_stage(scores: Scores, data: Data, level: float) -> Textbook:
    """With two-way fixed effects, and each cell's own rate as the first stage.

    The errors are clustered by region, which covers the rates' noise.
    """
    comparison = comparison_of(scores.fitted.residualized)
    weight = scores.fitted.rows.weight
    regions = len(data.encoding.populations)
    source = data.source("outcomes")
    table = linear_table(source, weight > 0, regions)._replace(cluster_field="population")
    effects = table.places.within(data.encoding).beside(table.places.population, regions)
    second = linear_regression(table, effects)

    rates = comparison.rates
    assert isinstance(rates.fitted.model, CellRates | PanelRates)
    rate = np.asarray(rates.fitted.model.rate, float)[rates.group]
    cells = np.count_nonzero(comparison.grid.size)
    explained = cells * table.mean_squares(second.residuals(table.of_sample(rate)))
    noise = mean(diagonals(rates.own_bias), weight)
    f = f_statistic(explained, cells - 1 - second.effects.rank(), noise)
    first = TextbookFirstStage(rate, f, error=lambda *_: (0.0, None))
    return textbook(first, second, regions, level)
