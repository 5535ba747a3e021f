"""How far the treatment really moves with the lever.

Every estimate divides by E[d·πᵀ]. The lever d and the unshrunk rates π̂ have seen the same rows, so
d·π̂ᵀ is too large by their covariance B: the own-observation bias of two-stage least squares. With
L instruments and J treatments, a ratio is unbiased to second order if it divides by the mean of

    R = d·π̂ᵀ - (1 - (J + 1) / L)·B.

That is bias-corrected two-stage least squares (Nagar, 1959; Donald and Newey, 2001).
"""

from typing import Any, NamedTuple

from jaxuplift.data.source import Source
from jaxuplift.data.status import IDENTIFIED, STRONGEST, is_identified
from jaxuplift.data.tables import Table
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.least_squares import eigenpairs
from jaxuplift.numerics.linalg import apply, dot, mean, normalised, ratio
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.stages.effects import ConfoundingColumns, Line
from jaxuplift.stages.rates.at_rows import RatesAtRows
from jaxuplift.stages.rates.result import Rates

# A treatment is mixed up with others if this much of it lies along a direction that the rates do
# not move in: a small part, plus what three standard errors of that direction would explain.
_MIXED = 0.002
_MIXED_AT_MOST = 0.3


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


class FirstStageFit(NamedTuple):
    line: Line  # through the step from the shrunk rates to the unshrunk ones
    effects: Values  # by place, on that step
    left: Values  # by place: 1 - h, for the leverage h of the row's group on the fixed effects
    spent: Values  # the part of the information that the line takes

    def apply(self, lever: Values, rates: RatesAtRows, z: Values, rows: Table) -> FirstStageRows:
        """Centring takes from B the population's leverage, as in Kolesár's (2013) jackknife."""
        step = self.line.removed(rates.step, z, rows) - rows.from_places(self.effects)
        kept = (1 - self.spent) * rows.from_places(self.left)[:, None] * (lever != 0)
        own_bias = kept[:, :, None] * rates.own_bias
        return FirstStageRows(
            lever, lever + step, own_bias, rates.design, rates.group, rows.population
        )


def fit_first_stage(
    source: Source[Any], rates: RatesAtRows, rows: Table, many: ConfoundingColumns
) -> FirstStageFit:
    """Centre the unshrunk rates as the lever was."""
    fixed = many.fixed
    line = many.fit_line(source, rates.step)
    effects = fixed.fitted(line.removed(rates.step, many.z, rows))
    share = fixed.shares()[fixed.population]
    leverage = fixed.leverages()[fixed.population]
    # Strata hold the mean already, and `rates.left` has allowed for them.
    left = rates.left - share * (leverage - bool(fixed.strata.codes))
    return FirstStageFit(line, *source.by_place((effects, left)), many.confounding.spent)


def strength(rows: FirstStageRows, weight: Values, rates: Rates) -> Values:
    """By how many standard errors each treatment's own part of the first stage stands from 0.

    It takes off the whole of B, as the jackknife's F statistic does (Mikusheva and Sun, 2022). Only
    the rates' noise counts, and not which rows there are. Several treatments are tested along the
    eigenvectors of mean(R), as by Cragg and Donald (1993).
    """
    errors = rates.errors
    summary = rates.first_stage
    weight = normalised(weight)
    count = len(summary.rows)
    scatter = mean(summary.rows[:, None] * summary.std_error**2, summary.rows)
    unit = ratio(1.0, xp.sqrt(scatter + dot(weight, rows.lever**2)))
    products = xp.sum(weight[:, None, None] * rows.response(), axis=0)
    values, vectors = eigenpairs((products + products.T) / 2 * xp.outer(unit, unit))
    weighted = weight[:, None] * rows.lever
    exposure = group_products(weighted, rows.design, rows.group, len(errors.step))
    biases = group_sums(weight[:, None, None] * rows.own_bias, rows.population, count)

    def variance_along(v: Values) -> Values:
        """The delta method's, and Bekker's (1994) term in the square of the rates' noise."""
        linear = errors.group_variances(v[None, :, None] * dot(v, exposure)[:, None])
        return linear.sum() + xp.sum(dot(dot(biases, v), v) ** 2)

    variance = each(variance_along, vectors.T * unit[None])
    z = xp.maximum(values, 0) / xp.sqrt(variance + (values.max() / STRONGEST) ** 2 + 1e-30)

    moves = is_identified(z)
    loading = vectors**2
    unmoved = dot(loading, 1.0 * ~moves)
    explained = dot(loading, ratio(moves * IDENTIFIED**2, z**2))
    part = loading * ratio(1.0 * moves, values)[None]
    clear = xp.sqrt(ratio(part.sum(axis=1), dot(part, ratio(1.0, z**2))))
    mixed = unmoved > xp.minimum(_MIXED + explained, _MIXED_AT_MOST)
    return xp.where(mixed, ratio(dot(loading, z * ~moves), unmoved), clear)
