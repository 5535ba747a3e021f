"""Several estimates together: their correlation, and the test that they are all the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import special

from jaxuplift.answers.scores.means import Scores
from jaxuplift.answers.scores.terms import Measured
from jaxuplift.data.estimate import by_treatment
from jaxuplift.numerics.linalg import mean, ratio

_MOST_OWN_TAILS = 3.0  # about those of Laplace's noise: heavier ones are a real outlier


class JointErrors(Protocol):
    """What knows how the errors of several estimates go together."""

    def joint_covariance(self, errors: Sequence[Any], /) -> tuple[np.ndarray, float]: ...

    def joint_tails(self, errors: Sequence[Any], /) -> float: ...


class Joint(NamedTuple):
    is_bounded: np.ndarray  # whether each estimate has an interval. The rest is of those that do
    values: np.ndarray
    covariance: np.ndarray
    freedom: float
    tails: float = 1.0  # the variance of a squared error, over that of a normal one

    def correlation(self) -> np.ndarray:
        """Of all the estimates."""
        whole = np.eye(len(self.is_bounded))
        size = np.sqrt(np.diag(self.covariance))
        whole[np.ix_(self.is_bounded, self.is_bounded)] = ratio(
            self.covariance, np.outer(size, size)
        )
        return whole

    def _own_tails(self) -> float:
        """Those of the estimates about their mean. A few placebos often miss a heavy tail."""
        precision = ratio(1.0, np.diag(self.covariance))
        return tails_of(precision * (self.values - mean(self.values, precision)) ** 2)

    def p_value(self, are_apart: bool) -> float | None:
        """That of Wald's test. If they `are_apart`, only the covariance's scale is estimated."""
        tested = len(self.values) - 1
        if tested < 1:
            return None
        contrast = np.diff(np.eye(tested + 1), axis=0)
        freedom = self.freedom
        apart = contrast @ self.values
        statistic = apart @ np.linalg.pinv(contrast @ self.covariance @ contrast.T) @ apart
        if np.isinf(freedom):
            return float(special.chdtrc(tested, statistic))
        if are_apart:  # heavy tails cost degrees of freedom (Box and Andersen, 1955)
            tails = max(self.tails, min(self._own_tails(), _MOST_OWN_TAILS))
            freedom = freedom * self.tails / tails
            return float(special.fdtrc(tested / tails, freedom, statistic / tested))
        # Hotelling's correction, for a covariance that rests on few clusters or populations.
        left = freedom - tested + 1
        if left < 1:
            return None
        return float(special.fdtrc(tested, left, statistic * left / (freedom * tested)))


def jointly(scores: JointErrors, measured: Sequence[Measured], limit: float) -> Joint:
    """An interval that fills the whole range, from -limit to limit, counts as none."""
    is_bounded = np.array([one.upper - one.lower < 2 * limit for one, _ in measured])
    kept = [one for one, bounded in zip(measured, is_bounded, strict=True) if bounded]
    values = np.array([one.estimate.value for one in kept])
    if len(kept) < 2:
        return Joint(is_bounded, values, np.eye(len(kept)), np.inf)
    errors = [one.error for one in kept]
    return Joint(is_bounded, values, *scores.joint_covariance(errors), scores.joint_tails(errors))


def of_treatments(scores: Scores, measured: Sequence[Measured]) -> Any:
    """The one estimate, or each treatment's with what their differences need."""
    correlation = jointly(scores, measured, np.inf).correlation()
    return by_treatment(
        scores.data.encoding.treatments, [m.estimate for m in measured], correlation
    )


def tails_of(squares: np.ndarray) -> float:
    """The variance of squared errors, over that of normal ones. It is at least 1."""
    if len(squares) < 2:
        return 1
    return max(float(np.var(ratio(squares, squares.mean()), ddof=1)) / 2, 1)
