"""What there is to say of a panel."""

from collections.abc import Iterator

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs
from jaxuplift.data.printing import number
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.comparison import Comparison
from jaxuplift.designs.panel.grid import FEWEST_CONTROLS, has_rate
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.numerics.linalg import diagonals

_CHANCE = 0.001  # every answer warns below this p-value, so chance must seldom reach it
_FEW_EXPOSED = 3  # treated rows in a cell: with fewer, over 5% of exposed cells show none


def panel_doubts(comparison: Comparison, data: SeparateLabels) -> Iterator[str]:
    grid = comparison.grid
    rows = inputs(data, "outcomes")
    assert rows.strata is not None
    if data.encoding.tested is None and not comparison.is_always_on:
        _check_launches(comparison)
    is_in_time = panel_of(data).is_in_time(len(data.encoding.strata[0].levels))
    has_weight = (rows.weight > 0) & is_in_time[rows.strata[:, 0]]
    covered = has_rate(data)
    if data.table_of("outcomes").cell is None and (lacking := has_weight & ~covered).any():
        yield (
            f"{lacking.sum():,} outcome row(s), {lacking.mean():.1%} of all, are in cells with no "
            "treatment row, and are left out. Longer periods would keep them."
        )
    dropped = has_weight & covered & ~np.isin(rows.strata[:, 0], grid.periods)
    if dropped.any():
        periods = data.encoding.strata[0].levels
        yield (
            f"The period(s) {checks.show(periods[s] for s in np.unique(rows.strata[dropped]))} "
            f"have fewer than {FEWEST_CONTROLS} control regions, so their rows are left out: "
            f"{dropped.mean():.1%} of all."
        )
    lone = np.flatnonzero(np.count_nonzero(grid.size, axis=1) == 1)
    if len(lone):
        yield (
            f"The region(s) {checks.show(data.encoding.populations[r] for r in lone)} have only "
            "one period each, so they are compared with nothing. If they are mistyped, mend them."
        )
    if comparison.placebo < _CHANCE:
        yield (
            f"The placebo test fails (p = {number(comparison.placebo, 2)}): the tested regions "
            "were drifting from the controls before the test, and the intervals are wider by that "
            "drift. Check the launch dates, or use control regions that are more alike."
        )


def _check_launches(comparison: Comparison) -> None:
    """For Poisson's counts, the squared rate over its variance is the number of treated rows."""
    grid = comparison.grid
    rates = comparison.rates
    tested = grid.weight * grid.at_rows(grid.tested)
    noise = tested @ diagonals(rates.own_bias)
    if np.all(tested @ rates.value**2 - noise < _FEW_EXPOSED * noise):
        raise ValueError(
            f"The tested cells have under {_FEW_EXPOSED} treated rows each, so a region's first "
            "exposure may be seen late, and the lift would be too small. Mark the test with "
            "tested=."
        )
