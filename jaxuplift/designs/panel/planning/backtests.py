"""What a design can promise. The winner of a search flatters itself, so the whole procedure is
run again on earlier parts of the history, and its sets are tested on the periods that follow.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.estimate import critical_value
from jaxuplift.designs.panel.biases import selection
from jaxuplift.designs.panel.grid import FEWEST_CONTROLS, FEWEST_EARLIER
from jaxuplift.designs.panel.kriging import fit_kriging
from jaxuplift.designs.panel.placebos import RegionParts, region_errors
from jaxuplift.designs.panel.planning.forecast import forecast, recency_weights
from jaxuplift.designs.panel.planning.search import Wanted, best_set
from jaxuplift.numerics.linalg import normalised, ratio

_BACKTESTS = 8  # their windows overlap, so more of them add next to nothing
SPARE_PERIODS = 4  # beyond a test's length: `lift` needs three before it, and a backtest one more


class PastOutcome(NamedTuple):
    outcome: np.ndarray  # (regions, periods): each cell's sum
    recorded: np.ndarray

    def shares(self) -> np.ndarray:
        """Each region's part in the outcome."""
        return normalised(np.abs(ratio(self.outcome.sum(axis=1), self.recorded.sum(axis=1))))


class Calibration(NamedTuple):
    """Both are multiples of the error that the forecast has for the chosen set."""

    error: float  # the real one
    reach: float  # how far the interval of `lift` goes from its estimate


class _Backtest(NamedTuple):
    """In the same unit."""

    error: float
    std_error: float  # that `lift` finds
    reach: float


def calibration(
    history: PastOutcome, wanted: Wanted, length: int, level: float, rng: np.random.Generator
) -> Calibration:
    """A short history has shorter backtests, which the forecast then scales up.

    The errors themselves are few. So the promise is their geometric mean with the standard errors,
    which rest on every control region's error in the same periods.
    """
    periods = history.outcome.shape[1]
    window = min(length, periods // 2, periods - FEWEST_EARLIER)
    last = periods - window
    launches = np.linspace(max(last // 2, FEWEST_EARLIER), last, _BACKTESTS).round().astype(int)
    backtests = [
        backtest
        for launch in np.unique(launches)
        if (backtest := _backtest(history, wanted, launch, window, level, rng))
    ]
    if not backtests:
        raise ValueError(
            "No test can be tried on the history: too few of its regions have records in its first "
            "half, or its outcome never varies. Add earlier periods, or pass absent=0 if the "
            "export leaves out its zeros."
        )
    error, std_error, reach = np.array(backtests).T
    variances = np.array([error, std_error]) ** 2 @ recency_weights(len(backtests))
    return Calibration(float(variances.prod() ** 0.25), float(np.median(reach)))


def _backtest(
    history: PastOutcome,
    wanted: Wanted,
    launch: int,
    length: int,
    level: float,
    rng: np.random.Generator,
) -> _Backtest | None:
    """Among the regions that have a past by then. None if those cannot make a test."""
    regions = history.recorded[:, :launch].sum(axis=1) >= FEWEST_EARLIER
    outcome, recorded = (cells[regions, : launch + length] for cells in history)
    wanted = wanted.among(regions)
    if regions.sum() < (wanted.regions or wanted.fewest) + FEWEST_CONTROLS:
        return None
    expected = forecast(outcome[:, :launch], recorded[:, :launch], length)
    is_tested = best_set(expected, normalised(history.shares()[regions]), wanted, rng)
    tested = recorded & np.outer(is_tested, np.arange(launch + length) >= launch)
    tested &= np.sum(recorded & ~tested, axis=0) >= FEWEST_CONTROLS
    unit = expected.relative_error(is_tested) * abs(np.sum(outcome * tested))
    if not (unit and np.diff(outcome).any()):
        return None

    kriging = fit_kriging(outcome, outcome, 1.0 * recorded, tested)
    choice = selection(kriging, outcome, tested)
    contrast = kriging.contrast(1.0 * tested)
    parts = kriging.parts(contrast, kriging.effects.residuals(outcome))
    errors = region_errors(kriging, RegionParts(contrast, parts, tested.sum(axis=1)))
    errors = errors._replace(biases=np.reshape([b.of(contrast) for b in choice.biases], (-1, 3)))
    return _Backtest(
        error=np.sum(contrast * (outcome - choice.chosen)) / unit,
        std_error=errors.std_error() / unit,
        reach=max(errors.reach(critical_value(level, errors.freedom))) / unit,
    )
