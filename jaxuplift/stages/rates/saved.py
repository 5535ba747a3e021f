"""What the parts of a rates file mean. Saved rates depend on this file, so it is frozen.

Nothing here fits anything or has a tuning constant. Rates that need another meaning get a new
class and a new tag, and leave these as they are.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.tables import RowRates, Table
from jaxuplift.learner.columns import scaled
from jaxuplift.learner.regression import evaluate
from jaxuplift.minimax.learned import Scaler
from jaxuplift.numerics.fixed_effects import Factors, factors
from jaxuplift.numerics.groups import group_forms, group_sums, row_codes
from jaxuplift.numerics.linalg import apply, diagonals, dot, gram, ratio
from jaxuplift.numerics.passes import row_values
from jaxuplift.numerics.values import Values, each, pick, sigmoid, xp


class RateDesign(NamedTuple):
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
    design: RateDesign
    common: Function
    shared: Values  # (treatments, features)
    deviations: Values  # (populations, treatments, features)
    leaders: Values | None = None  # the populations that have fits of their own
    own: Function | None = None  # for each leader, each treatment's
    blend: Values | None = None  # (leaders, treatments): the weight of those fits
    line: Values | None = None  # added to the common curves, but not in φ. See `line_at`

    def at(self, rows: Table, mix: "Mix") -> tuple[RowRates, Values]:
        return curves_at(self, rows.x, rows.population, mix)

    def groups(self, rows: Table) -> Values:
        return rows.unit_or_population()

    def bias_shape(self, errors: "RateErrors", rates: RowRates, design: Values) -> Values:
        return errors.bias_shape(rates, design)

    def by_unit(self, units: "Units", rows: Table) -> tuple[Values, Values]:
        return unit_terms(self, units, rows.x)

    def compared_within(self, units: "Units", rows: Table, strata: Factors) -> Factors:
        return strata


def line_at(line: Values | None, z: Values) -> Values | float:
    """Rows by treatments, from an intercept and then each scaled column's slope."""
    return 0.0 if line is None else line[:1] + dot(z, line[1:])


class CellRates(NamedTuple):
    x: Values  # (cells, columns)
    population: Values
    segment: Values  # cells of one segment differ only in their population
    rate: Values  # (cells, treatments): the posterior mean

    def at(self, rows: Table, mix: "Mix") -> tuple[RowRates, Values]:
        return cell_rates_at(self, self.groups(rows), mix), xp.ones((len(rows.x), 1))

    def groups(self, rows: Table) -> Values:
        assert rows.cell is not None
        return xp.maximum(rows.cell, 0)

    def bias_shape(self, errors: "RateErrors", rates: RowRates, design: Values) -> Values:
        return xp.ones(rates.own.shape)  # each cell has its own B

    def by_unit(self, units: "Units", rows: Table) -> tuple[Values, Values]:
        return self.rate[:, :, None], xp.ones((len(rows.x), 1))

    def compared_within(self, units: "Units", rows: Table, strata: Factors) -> Factors:
        """The strata within each band of the report."""
        cell = self.groups(rows)
        bands = (xp.column_stack([self.segment, level]) for level in units.keys[:, 1:].T)
        codes = [row_codes(band)[cell] for band in bands]
        return factors(codes, [len(self.segment)] * len(codes), strata.weight)


class Probes(NamedTuple):
    """Groups by probes. Centre `shrunk` as the lever is, and sum its products with `errors`.

    That is the factor on a group's own-observation bias that the strata's effects add to it.
    """

    shrunk: Values
    errors: Values


class Units(NamedTuple):
    """With strata, the groups of `RateErrors`. Only a panel's rates keep the strata's effects."""

    keys: Values  # each one's population, and its level in each nested or crossed stratum
    rows: Values  # (groups,): their effective number
    noise: Values  # (groups, treatments): the variance of their shrunk rates
    deviations: Values | None  # (groups, treatments, features): from the population's rates
    tested: Values | None = None  # in a panel, as in the treatment table
    # (groups,): of what a group's own rows add to its shrunk rates, the part that they add to all
    # groups of its population. None stands for 0.
    common: Values | None = None
    probes: Probes | None = None  # if strata cut across the populations


class Profile(NamedTuple):
    """How a panel's rates vary with x: by level(x) + slope(x)·(the cell's rate - centre)."""

    scaler: Scaler
    centre: Values  # (treatments,)
    level: Function
    slope: Function


class PanelRates(NamedTuple):
    """From treatment rows. The units are the cells, and no effect has been taken out of them."""

    rate: Values  # (cells, treatments): the mean of t
    profile: Profile | None


class RateErrors(NamedTuple):
    """By group, a population, unit or cell. Features are those of the rates' design ψ."""

    step: Values  # (groups, treatments, features): ψᵀstep turns the shrunk rates into unshrunk ones
    covariance: Values  # (groups, treatments·features, the same): of the unshrunk rates' error
    own_bias: Values  # (groups, treatments, treatments): its mean covariance with the shrunk rates
    instruments: Values  # (treatments,): the effective number of coefficients in the lever
    # (treatments, features, features): B at x is in proportion to ψᵀ·this·ψ, or with none to V(x).
    bias_form: Values | None = None

    def group_variances(self, exposure: Values) -> Values:
        """By group, the variance of a sum with these weights on the steps."""
        flat = exposure.reshape(len(exposure), -1)
        return xp.sum(apply(self.covariance, flat) * flat, axis=1)

    def bias_shape(self, rates: RowRates, design: Values) -> Values:
        """How a population's one B is spread over its rows, as rows by treatments.

        It is flatter than V, and a score divides by V at each x, so V is only a rough stand-in.
        """
        if self.bias_form is None:
            return xp.maximum(diagonals(rates.variance), 0)
        anywhere = xp.zeros(len(design), np.int32)
        shape = each(lambda form: group_forms(form[None], (design, anywhere)), self.bias_form)
        return xp.maximum(shape.T, 0)


class Support(NamedTuple):
    location: Values  # (columns,)
    width: Values  # (columns,): of a bin
    rows: Values  # (1 + populations,): that were mapped, in all and in each of few populations
    empty: Values  # (columns, bins, slices)

    def bins(self, x: Values) -> Values:
        """Columns by rows. In a constant column, any other value falls in an end bin."""
        offset = (x - self.location[None]).T
        count = self.empty.shape[1]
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


class Mix(NamedTuple):
    """How a table's rows fall among the populations, and each one's overall rates."""

    shares: Values
    overall: Values  # (populations, treatments)

    def deviations(self) -> Values:
        """Of the overall rates from their mean, times the shares."""
        return self.shares[:, None] * (self.overall - dot(self.shares, self.overall)[None])


def curves_at(curves: Curves, x: Values, population: Values, mix: Mix) -> tuple[RowRates, Values]:
    """The rates and the design ψ at other rows."""
    z = scaled(curves.scaler, x).z
    common = curves.common(z)
    own_fit = None if curves.own is None else curves.own(z).reshape(len(z), -1, common.shape[1])
    phi = curves.design(z, common)
    return row_rates(curves, phi, common + line_at(curves.line, z), own_fit, population, mix)


def row_rates(
    curves: Curves,
    phi: Values,
    common: Values,
    own_fit: Values | None,
    population: Values,
    mix: Mix,
) -> tuple[RowRates, Values]:
    """The rates, and ψ: φ, and then what any own fits add to the lever among equal populations."""
    coefficients = curves.shared, curves.deviations, curves.leaders, curves.blend
    rates, change = _row_rates((coefficients, mix), (phi, common, own_fit, population))
    if change is None:
        return rates, phi
    return rates, xp.column_stack([phi, ratio(change, curves.design.size[None]).astype(phi.dtype)])


@row_values(light=True)
def _row_rates(shared: tuple[Any, Mix], rows: tuple[Any, ...]) -> tuple[RowRates, Any]:
    ((mu, deviations, leaders, blend), mix) = shared
    phi, common, own_fit, population = rows
    count, treatments, features = deviations.shape
    average = dot(mix.shares, deviations.reshape(count, -1)).reshape(treatments, features)
    deviations = deviations - average[None]
    flat = deviations.reshape(count, -1)
    second = gram(flat, mix.shares, flat).reshape(2 * (treatments, features)).swapaxes(0, 1)
    forms = dot(phi, second.reshape(features, -1)).reshape(len(phi), treatments, treatments, -1)
    with_overall = dot(phi, dot(mix.deviations().T, flat).reshape(-1, features).T)

    centre = common + dot(phi, (mu + average).T)
    rate = centre + apply(deviations[population], phi)
    variance = xp.sum(forms * phi[:, None, None], axis=3)
    with_overall = with_overall.reshape(variance.shape)
    if own_fit is None:
        return RowRates(rate, centre, variance, with_overall), None

    before = dot(deviations[leaders], phi.T).transpose(2, 0, 1)
    changes = blend[None] * (own_fit - centre[:, None] - before)
    change = xp.sum((population[:, None] == leaders[None])[:, :, None] * changes, axis=1)
    share = mix.shares[leaders][None, :, None]
    shift = xp.sum(share * changes, axis=1)
    for sign, side in ((1, before + changes), (-1, before)):
        variance = variance + sign * dot((share * side).swapaxes(1, 2), side)
    variance = variance - shift[:, :, None] * shift[:, None]
    with_overall = with_overall + dot(mix.deviations()[leaders].T[None], changes)
    rates = RowRates(rate + change, centre + shift, variance, with_overall)
    return rates, change - changes.sum(axis=1) / count


def segment_means(values: Values, weight: Values, segment: Values) -> Values:
    totals = group_sums(values * weight[:, None], segment, len(segment))
    return ratio(totals, group_sums(weight, segment, len(segment))[:, None])[segment]


def cell_rates_at(table: CellRates, cell: Values, mix: Mix) -> RowRates:
    weight = mix.shares[table.population]
    centre = segment_means(table.rate, weight, table.segment)
    apart = table.rate - centre

    def covariance_with(other: Values) -> Values:
        products = other[:, :, None] * apart[:, None]
        means = segment_means(products.reshape(len(apart), -1), weight, table.segment)
        return means.reshape(products.shape)

    overall = mix.overall[table.population]
    return pick(
        RowRates(table.rate, centre, covariance_with(apart), covariance_with(overall)), cell
    )


def unit_terms(curves: Curves, units: Units, x: Values) -> tuple[Values, Values]:
    """Each unit's rates as coefficients, and the features that they multiply at these rows.

    What all units share is left out. A fit of a population's own is one more feature.
    """
    z = scaled(curves.scaler, x).z
    common = curves.common(z)
    population = units.keys[:, 0]
    phi = curves.design(z, common)
    coefficients = curves.deviations[population]
    if units.deviations is not None:
        coefficients = coefficients + units.deviations
    if curves.own is None:
        return coefficients, phi
    assert curves.leaders is not None
    assert curves.blend is not None
    lines = dot(curves.shared[None] + curves.deviations[curves.leaders], phi.T).transpose(2, 0, 1)
    changes = curves.blend[None] * (curves.own(z).reshape(lines.shape) - common[:, None] - lines)
    changes = ratio(changes, curves.design.size[None, None]).reshape(len(z), -1)
    member = population[:, None, None, None] == curves.leaders[None, None, :, None]
    on_changes = member * xp.diag(curves.design.size)[None, :, None]
    return (
        xp.concatenate([coefficients, on_changes.reshape(*coefficients.shape[:2], -1)], axis=2),
        xp.column_stack([phi, changes.astype(phi.dtype)]),
    )


def profile_at(model: CellRates | PanelRates, x: Values) -> Values:
    """Each treatment's level(x), and then each one's slope(x). With no profile they are 0."""
    if isinstance(model, CellRates) or model.profile is None:
        return xp.zeros((len(x), 2 * model.rate.shape[1]))
    z = scaled(model.profile.scaler, x).z
    return xp.column_stack([model.profile.level(z), model.profile.slope(z)])


def panel_rates_at(
    model: CellRates | PanelRates, cell: Values, profile: Values
) -> tuple[Values, Values]:
    """A panel's rates at some rows, and their slopes in the rates of the rows' cells.

    Args:
        profile: `profile_at` those rows, less its mean in the row's region. A cell's rate holds
            its own region's mix of people already.
    """
    rate = xp.asarray(model.rate, float)[cell]
    if isinstance(model, CellRates) or model.profile is None:
        return rate, xp.ones_like(rate)
    level, slope = xp.split(profile, 2, axis=1)
    return rate + level + slope * (rate - model.profile.centre[None]), 1 + slope
