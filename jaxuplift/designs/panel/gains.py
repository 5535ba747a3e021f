"""What a treatment added to a panel's cells, and to any set of them."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.estimate import Estimate
from jaxuplift.data.status import is_identified
from jaxuplift.designs.panel.comparison import Comparison
from jaxuplift.designs.panel.launches import last_amount
from jaxuplift.designs.panel.placebos import RegionErrors
from jaxuplift.designs.panel.scores import estimate_of
from jaxuplift.numerics.linalg import normalised, ratio


class Total(NamedTuple):
    value: float
    errors: RegionErrors
    contrast: np.ndarray  # (regions, periods): its weights on the cells' means


class Gains:
    """What one treatment added to each cell's sum.

    That is its effect per unit times its amount, plus its share of what all the effects leave of
    the cell's difference. So in a cell that it has to itself, it is the measured difference.
    """

    def __init__(self, comparison: Comparison, treatment: int):
        self.comparison = comparison
        self.treatment = treatment
        grid = comparison.grid
        uplift = comparison.whole.value
        self.people = grid.unit * grid.size
        if comparison.is_always_on:
            amounts = grid.means(comparison.rates.value[:, treatment])
            self.own = amounts != 0
            self.share = np.zeros(grid.size.shape)
        else:
            amounts = comparison.added[:, :, treatment]
            self.own = comparison.own[:, :, treatment]
            self.share = grid.unit * comparison.targets(comparison.kriging.effects)[treatment]
        self.amounts = self.people * self.own * amounts
        differences = comparison.kriging.differences(comparison.cell_outcomes())
        self.left = differences - grid.tested * (comparison.added @ uplift)
        self.by_cell = uplift[treatment] * self.amounts + self.share * self.left
        self.residual = comparison.residuals(uplift)
        if not comparison.is_always_on:
            # What a running budget would have brought is a part of what has to be predicted.
            self.residual = self.residual + grid.at_rows(~grid.tested * amounts * uplift[treatment])

    def is_measured(self) -> bool:
        """Whether it shares no cell, so that its total needs no effect per unit."""
        owners = self.comparison.own.sum(axis=2)
        return bool(self.own.any() and np.all(owners[self.own] == 1))

    def total(self, cells: np.ndarray) -> Total:
        """In the marked cells."""
        comparison = self.comparison
        share = self.share * cells
        on_uplift = -np.tensordot(share, comparison.added, 2)
        on_uplift[self.treatment] += np.sum(self.amounts * cells)
        contrast = comparison.kriging.contrast(share)
        contrast += np.tensordot(on_uplift, comparison.whole.contrasts, 1)
        uplift = comparison.whole.value
        errors = comparison.errors(contrast, self.residual, uplift, is_total=self.is_measured())
        return Total(float(np.sum(self.by_cell * cells)), errors, contrast)

    def estimate(self, total: Total, target: str, level: float) -> Estimate:
        estimate = estimate_of(total.value, total.errors, target, level)
        is_known = is_identified(self.comparison.whole.strength[self.treatment])
        return estimate if is_known or self.is_measured() else estimate.unbounded()

    def actual(self, cells: np.ndarray) -> float:
        """The outcome's sum in those of the marked cells that are this treatment's."""
        return float(np.sum(cells * self.own * self.people * self.comparison.actual))

    def flight(self, cells: np.ndarray) -> np.ndarray:
        """The marked cells, up to the last amount of the regions that were launched together."""
        grid = self.comparison.grid
        own = self.own & cells
        untested = (grid.size > 0) & ~grid.tested
        added = self.people * self.comparison.added[:, :, self.treatment]
        variances = ratio(np.sum(untested * added**2, axis=1), untested.sum(axis=1))
        onwards = own * added * np.sign(np.sum(own * added, axis=1, keepdims=True))
        launch = np.where(own.any(axis=1), own.argmax(axis=1), -1)
        last = np.full(len(own), own.shape[1])
        for period in np.unique(launch[launch >= 0]):
            cohort = launch == period
            last[cohort] = last_amount(onwards[cohort].sum(axis=0), variances[cohort].sum() ** 0.5)
        return cells & (np.arange(own.shape[1]) <= last[:, None])

    def control_weights(self, total: Total) -> np.ndarray:
        """Each region's part in the prediction of the test's periods."""
        kriging = self.comparison.kriging
        in_prediction = ~self.comparison.grid.tested & kriging.in_test()
        return normalised(-np.sum(total.contrast * in_prediction, axis=1) * kriging.is_control)
