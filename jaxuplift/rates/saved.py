"""What the parts of a rates file mean. Saved rates depend on this file, so it is frozen.

Nothing here fits anything or has a tuning constant. Rates that need another meaning get a new
class and a new tag, and leave these as they are.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import dot, gram, ratio
from jaxuplift.arrays.matrices import apply
from jaxuplift.arrays.passes import row_values
from jaxuplift.arrays.values import Values, each, sigmoid, xp
from jaxuplift.data.tables import RowRates
from jaxuplift.learner.regression import evaluate
from jaxuplift.learner.scaling import scaled
from jaxuplift.models.learned import Scaler


class Design(NamedTuple):
    """φ(x): a constant, the common curves, soft steps along them, and some scaled columns."""

    size: Values  # (treatments,): the root mean square of each common curve
    steps: Values  # (steps, treatments): where they stand
    sharpness: Values  # (treatments,)
    columns: Values

    def __call__(self, z: Values, common: Values) -> Values:
        steps = sigmoid((common[:, None] - self.steps[None]) * self.sharpness[None, None]) - 0.5
        parts = (
            xp.ones((len(z), 1)),
            ratio(common, self.size[None]),
            steps.reshape(len(z), self.steps.size),
        )
        return xp.concatenate(
            [*(part.astype(z.dtype) for part in parts), z[:, self.columns]], axis=1
        )


class Function(NamedTuple):
    """Learned functions of the scaled columns, stacked on a leading axis."""

    terms: Any
    alpha: Values

    def __call__(self, z: Values) -> Values:
        return each(lambda one: evaluate(one.terms, one.alpha, z), self).T


class Curves(NamedTuple):
    scaler: Scaler
    design: Design
    common: Function | None = None  # None if the user gives the rates
    shared: Values = None  # (treatments, features)
    deviations: Values = None  # (populations, treatments, features)
    leaders: Values = None  # the populations that have fits of their own
    own: Function | None = None  # for each leader, each treatment's
    blend: Values = None  # (leaders, treatments): the weight of those fits


class CellRates(NamedTuple):
    x: Values  # (cells, columns)
    population: Values
    segment: Values  # cells of one segment differ only in their population
    rate: Values  # (cells, treatments): the posterior mean


class RateErrors(NamedTuple):
    """By group, which is a population or a cell. Features are those of the rates' design."""

    step: Values  # (groups, treatments, features)
    covariance: Values  # (groups, treatments·features, the same): of the step, or of the posterior
    stepped: Values  # (groups,)
    owner: Values  # (groups,): the population
    # One more step, along the lever and shared by all, brings the lever's size in line with t.
    calibration: Values = None  # (treatments, treatments)
    calibration_covariance: Values = (
        None  # (treatments, treatments, treatments): of each of its rows
    )
    # What a critic that divides by V(x) needs on top, since it weights the rows differently.
    dual_calibration: Values = None  # (treatments, treatments)

    def group_variances(self, exposure: Values) -> Values:
        flat = exposure.reshape(len(exposure), -1)
        return xp.sum(apply(self.covariance, flat) * flat, axis=1)


class Support(NamedTuple):
    location: Values  # (columns,)
    width: Values  # (columns,): of a bin
    rows: Values  # (1 + populations,): that were mapped, in all and in each of few populations
    empty: Values  # (columns, bins, slices)

    def bins(self, x: Values) -> Values:
        """Columns by rows. In a constant column, any other value falls in an end bin."""
        offset, count = (x - self.location[None]).T, self.empty.shape[1]
        place = xp.where(
            self.width[:, None] > 0, ratio(offset, self.width[:, None]), count * xp.sign(offset)
        )
        return xp.clip(xp.floor(place) + count // 2, 0, count - 1).astype(np.int32)

    def slices(self, x: Values, population: Values) -> Values:
        """Whether each row belongs to each slice."""
        halves = (self.empty.shape[2] - len(self.rows)) // 2
        upper = x[:, :halves] > self.location[None, :halves]
        member = population[:, None] == np.arange(len(self.rows) - 1)[None]
        return xp.concatenate([xp.ones((len(x), 1), bool), member, upper, ~upper], axis=1)

    def counts(self, x: Values, population: Values, weight: Values) -> Values:
        slices = self.slices(x, population) * weight[:, None]
        return each(lambda bins: group_sums(slices, bins, self.empty.shape[1]), self.bins(x))


class FirstStage(NamedTuple):
    rows: Values  # (populations,): or the people, in a report's cells
    rate: Values  # (populations, treatments): the mean of t
    std_error: Values
    shrunk: Values  # the mean of the fitted rates
    strength: Values  # (treatments,): in standard errors


def curves_at(
    curves: Curves, x: Values, population: Values, shares: Values, known: RowRates | None
) -> tuple[RowRates, Values]:
    """The rates and φ at other rows, among which the populations have these shares."""
    z = scaled(curves.scaler, x).z
    if known is not None:
        return known, curves.design(z, known.centre)
    assert curves.common is not None
    common = curves.common(z)
    own = None if curves.own is None else curves.own(z).reshape(len(z), *curves.blend.shape)
    phi = curves.design(z, common)
    return row_rates(curves, phi, common, own, population, shares), phi


def row_rates(
    curves: Curves,
    phi: Values,
    common: Values,
    own: Values | None,
    population: Values,
    shares: Values,
) -> RowRates:
    count, treatments, _ = curves.deviations.shape
    average = dot(shares, curves.deviations.reshape(count, -1)).reshape(treatments, -1)
    deviations = curves.deviations - average[None]
    flat = deviations.reshape(count, -1)
    second = gram(flat, shares, flat).reshape(2 * deviations.shape[1:]).swapaxes(0, 1)
    second = second.reshape(phi.shape[1], -1)

    terms = curves.shared + average, deviations, second, curves.leaders, curves.blend, shares
    return _row_rates(terms, (phi, common, own, population))


@row_values(light=True)
def _row_rates(terms: tuple[Values, ...], rows: tuple[Values, ...]) -> RowRates:
    (shared, deviations, second, leaders, blend, shares), (phi, common, own, population) = (
        terms,
        rows,
    )
    centre, treatments = common + dot(phi, shared.T), len(shared)
    rate = centre + xp.sum(deviations[population] * phi[:, None], axis=2)
    forms = dot(phi, second).reshape(len(phi), treatments, treatments, -1)
    variance = xp.sum(forms * phi[:, None, None], axis=3)
    if own is None:
        return RowRates(rate, centre, variance)
    before = dot(deviations[leaders], phi.T).transpose(2, 0, 1)
    change = blend[None] * (own - centre[:, None] - before)
    member = population[:, None] == leaders[None]
    rate = rate + xp.sum(member[:, :, None] * change, axis=1)
    share = shares[leaders][None, :, None]
    shift = xp.sum(share * change, axis=1)
    for sign, side in ((1, before + change), (-1, before)):
        variance = variance + sign * dot((share * side).swapaxes(1, 2), side)
    return RowRates(rate, centre + shift, variance - shift[:, :, None] * shift[:, None])


def segment_means(values: Values, weight: Values, segment: Values) -> Values:
    totals = group_sums(values * weight[:, None], segment, len(segment))
    return ratio(totals, group_sums(weight, segment, len(segment))[:, None])[segment]


def cell_rates_at(table: CellRates, cell: Values, shares: Values) -> RowRates:
    """The rates of these cells, when the populations have these shares."""
    weight, treatments = shares[table.population], table.rate.shape[1]
    centre = segment_means(table.rate, weight, table.segment)
    apart = table.rate - centre
    products = (apart[:, :, None] * apart[:, None]).reshape(len(apart), -1)
    variance = segment_means(products, weight, table.segment).reshape(-1, treatments, treatments)
    return RowRates(table.rate[cell], centre[cell], variance[cell])
