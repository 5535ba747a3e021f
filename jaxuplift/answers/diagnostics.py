"""Is the uplift identified, where, and do the populations tell one story?"""

import dataclasses

import numpy as np
from jax import Array
from scipy import special

from jaxuplift.answers.average import CLEAR, overall
from jaxuplift.answers.balance import FEW_ROWS, against_the_lever, imbalance
from jaxuplift.answers.contrasts import of_treatments
from jaxuplift.answers.diagnosis import Diagnosis, Populations
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.two_stage import two_stage
from jaxuplift.data.estimate import by_treatment
from jaxuplift.data.large import Data
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.lever.centring import SMALL_LEVER
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import mean, or_one, ratio
from jaxuplift.panels.comparison import Comparison
from jaxuplift.rates.support import FEW_POPULATIONS
from jaxuplift.stages.reweighting import POOR_OVERLAP, effective_sizes, overlap, with_ratios
from jaxuplift.uplift.doubts import doubts
from jaxuplift.uplift.rows import policy_gap

_IMBALANCE = 0.25  # standard deviations between two samples' means
_CHANCE_IMBALANCE = 6.0  # standard errors, over which chance alone spreads the samples' means
_DISAGREE = 0.01  # the p-value below which the populations' disagreement is worth a warning
_STANDS_OUT = 0.05  # the chance that any population stands out by luck
_LEVEL = 0.95  # of both estimates' intervals, as `average_uplift` has by default


def diagnose(key: Array, data: Data) -> Diagnosis:
    """Measure the policy gap, the samples' balance and overlap, and the populations' agreement.

    `.agreement` is the p-value of a test that every population's outcomes follow from its rates
    alone. It takes more populations than treatments plus one, and cannot see an effect that is
    proportional to the rate. `.two_stage` is the textbook estimate, to set beside `.average`.
    `.balance` has each feature's correlation with the lever, which random assignment makes 0.

    On a panel, `.placebo` takes the place of `.agreement`, and `.two_stage` has two-way fixed
    effects and errors clustered by region.

    >>> ju.diagnose(key, data).identified
    True
    """
    scores = row_scores("diagnose", key, data, quiet=True)
    given, data = data, scores.data
    rows, effects, encoding = scores.fitted.rows, scores.fitted.effects, data.encoding
    gap, weakest = np.asarray(policy_gap(rows)), int(rows.strength.argmin())
    typical = float(np.sqrt(mean(gap[:, weakest] ** 2, scores.mass)))
    clustering = _clustering(scores)
    panel = rows.panel
    populations = _populations(scores, clustering) if panel is None else _regions(scores, panel)
    z = np.abs(ratio(effects.misfit, populations.std_error))
    critical = -special.ndtri(_STANDS_OUT / 2 / len(z))
    standouts = [k for k in np.argsort(-z) if z[k] > critical and effects.freedom]
    agreement = float(special.chdtrc(effects.freedom, effects.statistic / clustering))
    identified = is_identified(rows.strength)
    one = (slice(None), 0) if gap.shape[1] == 1 else slice(None)
    names, (textbook, f) = encoding.treatments, two_stage(rows, given, _LEVEL)
    found = Diagnosis(
        identified=bool(identified.all()),
        gap_z=float(rows.strength[weakest]),
        gap=gap[one],
        typical_gap=typical,
        small_gap=SMALL_LEVER * typical,
        imbalance=imbalance(data),
        # Populations of different strata are never compared, so they need not overlap.
        overlap=overlap(data if encoding.strata else with_ratios(data, most=FEW_POPULATIONS)),
        effective_sizes=effective_sizes(given),
        warnings=(),
        agreement=agreement if effects.freedom else None,
        population_spread=float(np.sqrt(effects.spread)),
        standouts=tuple(encoding.populations[k] for k in standouts),
        unidentified=tuple(encoding.treatments[j] for j in np.flatnonzero(~identified)),
        identified_rows=(rows.identified & identified)[one],
        populations=populations,
        average=of_treatments(scores, overall(scores, None, _LEVEL)),
        two_stage=by_treatment(names, textbook),
        first_stage_f=f[0] if len(names) == 1 else dict(zip(names, f, strict=True)),
        placebo=None if panel is None else panel.placebo_or_none(),
        is_panel=panel is not None,
        balance=by_treatment(names, against_the_lever(scores, _LEVEL)),
    )
    return dataclasses.replace(found, warnings=(*doubts(rows, data), *_warnings(found, data)))


def _clustering(scores: Scores) -> float:
    """The factor by which clusters within the populations raise the variance of their means."""
    data, weight, population = scores.data, scores.fitted.rows.weight, scores.population
    if not data.clusters or data.nested:
        return 1.0
    residual = scores.fitted.pilot.residual
    means = ratio(np.bincount(population, weight * residual), np.bincount(population, weight))
    pull = weight * (residual - means[population])
    pairs = population.astype(np.int64) * data.clusters + np.asarray(data.outcome_table().cluster)
    totals = np.bincount(np.unique(pairs, return_inverse=True)[1], pull)
    left = len(totals) - len(np.unique(population))
    return max(float(ratio(totals @ totals * len(totals), pull @ pull * left)), 1.0)


def _populations(scores: Scores, clustering: float) -> Populations:
    rows, effects, encoding = scores.fitted.rows, scores.fitted.effects, scores.data.encoding
    columns = np.column_stack([np.ones(len(rows.label)), rows.label, rows.lever.value])
    sums = group_sums(
        np.asarray(rows.weight)[:, None] * columns, scores.population, len(encoding.populations)
    )
    outcome, lever = ratio(sums[:, 1], sums[:, 0]), ratio(sums[:, 2:], sums[:, :1])
    root = np.sqrt(ratio(1.0, effects.variance))
    size = or_one(np.abs(lever).max(axis=0))
    slope = np.linalg.lstsq(root[:, None] * lever / size, root * outcome)[0] / size
    error = np.sqrt(clustering * effects.variance)
    rate = np.asarray(rows.rates.first_stage.rate, float)
    return Populations(
        encoding.populations,
        encoding.treatments,
        rate,
        lever,
        np.where(sums[:, 0] > 0, outcome, np.nan),
        error,
        np.asarray(effects.misfit),
        slope,
    )


def _regions(scores: Scores, panel: Comparison) -> Populations:
    """Each region's own contrast over the periods, such as after the launch less before it."""
    encoding, grid, contrast = scores.data.encoding, panel.grid, panel.whole.contrasts[0]
    residual, slope = panel.residuals(panel.whole.value), panel.whole.value
    errors = panel.errors(contrast, residual, slope).sizes
    # A control region's weights are negative where the tested regions' are positive.
    sign = np.sign(contrast @ grid.tested.sum(axis=0) + panel.is_always_on)
    size = sign * np.abs(contrast).sum(axis=1) / 2
    rates = grid.means(scores.fitted.rows.first_stage.unshrunk)
    lever = ratio(np.einsum("rs,rsj->rj", contrast, rates), size[:, None])
    misfit = ratio(np.sum(contrast * grid.means(residual), axis=1), size)
    return Populations(
        encoding.populations,
        encoding.treatments,
        np.asarray(panel.rates.fitted.first_stage.rate, float),
        lever,
        np.where(size != 0, lever @ slope + misfit, np.nan),
        ratio(errors, np.abs(size)),
        misfit,
        slope,
    )


def _warnings(found: Diagnosis, data: SeparateLabels) -> tuple[str, ...]:
    sizes, many = found.effective_sizes, len(data.encoding.populations) > 2
    if (
        data.has_cells and not np.asarray(data.table_of("treatments").noise).any()
    ):  # exact rates are no sample
        sizes = {sample: size for sample, size in sizes.items() if sample[0] == "outcomes"}
    fewest = min(sizes.values())
    if many:  # small populations are no fault when there are many
        tables = {table for table, _ in sizes}
        fewest = min(sum(n for (name, _), n in sizes.items() if name == t) for t in tables)
    measured = min(size for sample, size in effective_sizes(data).items() if sample in sizes)
    chance = _CHANCE_IMBALANCE / max(measured, FEW_ROWS if many else 1) ** 0.5
    uneven = [column for column, size in found.imbalance.items() if size > max(_IMBALANCE, chance)]
    raised = {
        "The policy gap is weak, so only a gap-weighted average is well measured. Add treatment "
        "rows, or make the policies differ more.": found.identified and found.gap_z < CLEAR,
        f"The samples differ in {', '.join(uneven[:5])}. fit adjusts for that where they overlap; "
        "call reweight before fit_minimax, sweep or fit_saddle.": bool(uneven)
        and not found.is_panel,
        "The samples overlap poorly. Restrict the tables to the range of x that all cover.": (
            min(found.overlap.values()) < POOR_OVERLAP
        ),
        f"One sample has only {fewest:.0f} effective rows, so intervals are rough. Add rows, or "
        "cap the largest weights.": fewest < FEW_ROWS,
        "The populations disagree, so they have effects of their own or the uplift is not linear "
        "in the treatment. Intervals are widened for that, which is enough if the rates were "
        "assigned at random. If they were not, see sensitivity.": (
            found.agreement is not None and found.agreement < _DISAGREE
        ),
    }
    return tuple(warning for warning, applies in raised.items() if applies)
