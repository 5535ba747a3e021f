"""How far the treatment really moves with the lever.

Every estimate divides by E[d·πᵀ]. The lever d and the unshrunk rates π̂ have seen the same rows, so
d·π̂ᵀ is too large by their covariance B: the own-observation bias of two-stage least squares. With
L instruments and J treatments, a ratio is unbiased to second order if it divides by the mean of

    R = d·π̂ᵀ - (1 - (J + 1) / L)·B.

That is bias-corrected two-stage least squares (Nagar, 1959; Donald and Newey, 2001).
"""

from typing import NamedTuple

from jaxuplift.lever.fixed_effects import FixedEffects
from jaxuplift.numerics.linalg import apply, dot
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, xp
from jaxuplift.rates.at_rows import RatesAtRows


class FirstStageRows(NamedTuple):
    """The parts of R at each row of a table."""

    lever: Values  # d, (rows, treatments)
    unshrunk: Values  # π̂, centred as d is
    own_bias: Values  # B, (rows, treatments, treatments)
    design: Values  # with `group`, what the errors of the rates are functions of
    group: Values
    population: Values

    def corrected(self, instruments: Values) -> "FirstStageRows":
        """With B times the factor in R. With J instruments, the median is unbiased as it is."""
        factor = 1 - (self.lever.shape[1] + 1) / xp.maximum(instruments, self.lever.shape[1] + 1)
        return self._replace(own_bias=xp.reshape(factor, (1, -1, 1)) * self.own_bias)

    def corrected_at_each_x(self, contrasts: Values, coefficients: Values) -> "FirstStageRows":
        """For a mean of ratios, each among so many `contrasts` of the populations.

        With none to spare, the factor is -1/J, and not 0. That is left to the median only as far as
        one ratio decides the mean, and not many `coefficients` of the lever.
        """
        treatments = self.lever.shape[1]
        averaged = 1 - treatments / xp.maximum(coefficients, treatments)
        factor = 1 - (treatments + 1) / xp.maximum(contrasts, treatments)
        factor = xp.where(contrasts > treatments, factor, factor * averaged)
        return self._replace(own_bias=xp.reshape(factor, (1, -1, 1)) * self.own_bias)

    def along(self, matrix: Values) -> "FirstStageRows":
        """For the instrument M(x)·d."""
        return self._replace(lever=apply(matrix, self.lever), own_bias=dot(matrix, self.own_bias))

    def response(self) -> Values:
        """R, as rows by instruments by treatments."""
        return self.lever[:, :, None] * self.unshrunk[:, None] - self.own_bias


def left_of_own_rate(found: RatesAtRows, fixed: FixedEffects, parameters: Parameters) -> Values:
    """1 - h, for the leverage h of the row's group on the fixed effects."""
    return parameters.by_place("left of own rate", lambda: _left(found, fixed))


def _left(found: RatesAtRows, fixed: FixedEffects) -> Values:
    share, leverage = fixed.shares()[fixed.population], fixed.leverages()[fixed.population]
    if not fixed.strata.codes:
        return 1 - share * leverage
    return found.left - share * (leverage - 1)


def first_stage_rows(
    lever: Values,
    found: RatesAtRows,
    fixed: FixedEffects,
    population: Values,
    parameters: Parameters,
) -> FirstStageRows:
    """Centring takes from B the population's leverage, as in the jackknife of Kolesár (2013)."""
    left = left_of_own_rate(found, fixed, parameters)
    step = found.step - parameters.by_place("effects on the step", lambda: fixed.fitted(found.step))
    own_bias = (left[:, None] * (lever != 0))[:, :, None] * found.own_bias
    return FirstStageRows(lever, lever + step, own_bias, found.design, found.group, population)
