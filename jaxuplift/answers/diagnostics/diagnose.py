"""Is the uplift identified, where, and do the populations tell one story?"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jax import Array
from scipy import special

from jaxuplift.answers.diagnostics.balance import FEW_ROWS, against_the_lever, imbalance
from jaxuplift.answers.diagnostics.diagnosis import Diagnosis, Populations
from jaxuplift.answers.effects.average import overall
from jaxuplift.answers.effects.targets import CLEAR
from jaxuplift.answers.scores.contrasts import of_treatments
from jaxuplift.answers.scores.means import Scores, row_scores
from jaxuplift.data.estimate import by_treatment
from jaxuplift.data.labels import Label
from jaxuplift.data.source import place_sums
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.numerics.groups import Tally, tally
from jaxuplift.numerics.linalg import mean, or_one, ratio
from jaxuplift.numerics.threads import concurrently
from jaxuplift.numerics.values import Values
from jaxuplift.stages.doubts import doubts
from jaxuplift.stages.lever import SMALL_LEVER
from jaxuplift.stages.own_effects import DISAGREE, OwnEffects
from jaxuplift.stages.reweighting import POOR_OVERLAP, effective_sizes, overlap
from jaxuplift.stages.rows import ResidualRows

_IMBALANCE = 0.25  # standard deviations between two samples' means
_CHANCE_IMBALANCE = 6.0  # standard errors, over which chance alone spreads the samples' means
_STANDS_OUT = 0.05  # the chance that any population stands out by luck
_LEVEL = 0.95  # of both estimates' intervals, as `average_uplift` has by default


def diagnose(key: Array, data: Data) -> Diagnosis:
    """Measure the policy gap, the samples' balance and overlap, and the populations' agreement.

    `.agreement` is the p-value of a test that every population's outcomes follow from its rates
    alone. It takes more populations than treatments plus one, and cannot see an effect that is
    proportional to the rate. `.two_stage` is the textbook estimate, to set beside `.average`.
    `.balance` has each feature's correlation with the lever, which random assignment makes 0.

    On a panel, `.placebo` takes the place of `.agreement`, and `.two_stage` has two-way fixed
    effects and errors clustered by region. Those fail where the season follows a region's size or
    the effect grows, so the report leaves that estimate out.

    The lever is how far a row's population moves its treatment. A row is identified where that is
    at least a sixth of the typical lever.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.

    Returns:
        A `Diagnosis`. Print it for a report.

    >>> ju.diagnose(key, data).identified
    True
    """
    scores = row_scores("diagnose", key, data, quiet=True)
    sample = scores.data
    design = sample.design
    residualized = scores.fitted.residualized
    effects = scores.fitted.own_effects
    names = data.encoding.treatments
    identified = is_identified(residualized.strength)
    weakest = int(residualized.strength.argmin())
    gap = np.asarray(residualized.policy_gap())
    typical_gap = float(np.sqrt(mean(gap[:, weakest] ** 2, scores.mass)))
    per_treatment = (slice(None), 0) if len(names) == 1 else slice(None)

    populations, clustering = design.populations(scores)
    agreement = None
    if effects.freedom:
        agreement = float(special.chdtrc(effects.freedom, effects.statistic / clustering))
    model_check, placebo = design.model_check(scores, agreement)
    (two_stage, f), balance, overlaps = concurrently(
        lambda: design.two_stage(scores, data, _LEVEL),
        lambda: against_the_lever(scores, _LEVEL),
        lambda: overlap(design.with_overlap_weights(sample)),
    )
    diagnosis = Diagnosis(
        identified=bool(identified.all()),
        gap_z=float(residualized.strength[weakest]),
        gap=gap[per_treatment],
        typical_gap=typical_gap,
        small_gap=SMALL_LEVER * typical_gap,
        imbalance=imbalance(sample),
        overlap=overlaps,
        effective_sizes=effective_sizes(data),
        warnings=(),
        agreement=agreement,
        population_spread=float(np.sqrt(effects.spread)),
        standouts=_standouts(effects, populations),
        unidentified=tuple(names[j] for j in np.flatnonzero(~identified)),
        identified_rows=(residualized.rows.identified & identified)[per_treatment],
        populations=populations,
        average=of_treatments(scores, overall(scores, None, _LEVEL)),
        two_stage=by_treatment(names, two_stage),
        first_stage_f=f[0] if len(names) == 1 else dict(zip(names, f, strict=True)),
        prints_two_stage=design.trusts_two_stage,
        placebo=placebo,
        model_check=model_check,
        assumption=design.assumption,
        balance=by_treatment(names, balance),
    )
    warnings = *doubts(residualized, sample), *_warnings(diagnosis, sample)
    return dataclasses.replace(diagnosis, warnings=warnings)


def _standouts(effects: OwnEffects, populations: Populations) -> tuple[Label, ...]:
    """Those beyond Bonferroni's bound, the furthest first."""
    z = np.abs(ratio(effects.misfit, populations.std_error))
    critical = -special.ndtri(_STANDS_OUT / 2 / len(z))
    return tuple(
        populations.labels[k] for k in np.argsort(-z) if z[k] > critical and effects.freedom
    )


def clustering_within_populations(scores: Scores) -> float:
    """The factor by which clusters raise the variance of the populations' mean residuals."""
    clusters = scores.data.clusters
    if not clusters or scores.data.nested:
        return 1.0
    sample = scores.fitted.rows
    count = len(scores.data.encoding.populations)
    means = place_sums(
        sample.table.population, count, sample.weight, sample.residual[:, None]
    ).means()

    def sums(rows: ResidualRows) -> tuple[Tally[np.ndarray], Values]:
        population = np.asarray(rows.table.population, np.int64)
        pulls = rows.mass() * (rows.residual - means[population, 0])
        return tally(population * clusters + np.asarray(rows.table.cluster), pulls), pulls @ pulls

    by_pair, squares = scores.fitted.residualized.source.sum(sums)
    pairs = len(by_pair.keys)
    freedom = pairs - len(np.unique(by_pair.keys // clusters))
    return max(float(ratio(by_pair.sums @ by_pair.sums * pairs, squares * freedom)), 1.0)


def mean_outcomes(scores: Scores, clustering: float) -> Populations:
    """Each population's mean residual outcome against its mean lever, and the line through them."""
    rows = scores.fitted.rows
    effects = scores.fitted.own_effects
    encoding = scores.data.encoding
    columns = np.column_stack([rows.label, rows.lever.value])
    sums = place_sums(rows.table.population, len(encoding.populations), rows.weight, columns)
    means = sums.means()
    outcome = means[:, 0]
    lever = means[:, 1:]
    root = np.sqrt(ratio(1.0, effects.variance))
    size = or_one(np.abs(lever).max(axis=0))
    return Populations(
        labels=encoding.populations,
        treatments=encoding.treatments,
        rate=np.asarray(scores.fitted.residualized.rates.first_stage.rate, float),
        lever=lever,
        outcome=np.where(sums.weight > 0, outcome, np.nan),
        std_error=np.sqrt(clustering * effects.variance),
        misfit=np.asarray(effects.misfit),
        slope=np.linalg.lstsq(root[:, None] * lever / size, root * outcome)[0] / size,
    )


def _warnings(diagnosis: Diagnosis, data: SeparateLabels) -> Iterator[str]:
    sizes = diagnosis.effective_sizes
    noise = data.treatments and data.treatments.noise
    if noise is not None and not np.any(noise):  # exact rates are no sample
        sizes = {sample: size for sample, size in sizes.items() if sample[0] == "outcomes"}
    are_many = len(data.encoding.populations) > 2
    fewest = min(sizes.values())
    if are_many:  # small populations are then no fault
        tables = {table for table, _ in sizes}
        fewest = min(sum(n for (name, _), n in sizes.items() if name == t) for t in tables)
    measured = min(size for sample, size in effective_sizes(data).items() if sample in sizes)
    chance = _CHANCE_IMBALANCE / max(measured, FEW_ROWS if are_many else 1) ** 0.5
    uneven = [name for name, size in diagnosis.imbalance.items() if size > max(_IMBALANCE, chance)]

    if diagnosis.identified and diagnosis.gap_z < CLEAR:
        yield (
            "The policy gap is weak, so only a gap-weighted average is well measured. Add "
            "treatment rows, or make the policies differ more."
        )
    if uneven:
        yield from data.design.imbalance(uneven)
    if min(diagnosis.overlap.values()) < POOR_OVERLAP:
        yield "The samples overlap poorly. Restrict the tables to the range of x that all cover."
    if fewest < FEW_ROWS:
        yield (
            f"One sample has only {fewest:.0f} effective rows, so intervals are rough. Add rows, "
            "or cap the largest weights."
        )
    if diagnosis.agreement is not None and diagnosis.agreement < DISAGREE:
        yield (
            "The populations disagree, so they have effects of their own or the uplift is not "
            "linear in the treatment. Intervals are widened for that, which is enough if the rates "
            "were assigned at random. If they were not, see sensitivity."
        )
