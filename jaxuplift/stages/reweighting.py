"""Data whose samples all stand for one distribution of x."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs, placed, population_columns
from jaxuplift.data.labels import Label
from jaxuplift.data.sampling import thinned
from jaxuplift.data.status import warn
from jaxuplift.data.supplied import per_table
from jaxuplift.data.tables import Data, SeparateLabels, Table, check_complete, sample_of
from jaxuplift.learner.columns import scaled
from jaxuplift.learner.density_ratio import RATIO_ROWS, density_ratio, departures
from jaxuplift.minimax.labels import residualized
from jaxuplift.minimax.learned import Scaler
from jaxuplift.minimax.scaling import fit_scaler
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import normalised
from jaxuplift.numerics.tracing import host_only, is_transformed
from jaxuplift.numerics.values import Values, each, local, needed, pick, put, xp
from jaxuplift.stages.residualize import residualize

POOR_OVERLAP = 0.2  # the part of a sample's effective size that survives its density ratios
# Each of so many largest populations gets a ratio of its own, if it has the rows. The rest of a
# table share one.
_MOST_RATIOS = 256
_FEWEST_ROWS = 50
_CHANCE = 4.5  # standard errors, which one of a thousand means seldom reaches


def reweight(
    key: Array, data: SeparateLabels, *, target: Any = None, ratios: Any = None
) -> SeparateLabels:
    """Weight each population of each table to one distribution of x (Appendix I and J).

    The target is the pooled rows, or the sample `target`. Or pass your own `ratios`: for each
    table, p(x) / p_k(x) at each row, where k is the row's own sample. It warns when overlap is
    poor. Only the paper's raw labels need this, whenever the samples differ in x.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        target: rows by features: a sample of the distribution to weight to.
        ratios: in its place, an array for each table, or a function of the encoded x.

    Returns:
        The same data, with density ratios attached.

    >>> shifted = ju.separate_labels(*SCENARIOS["shifted"].draw(0)[:2])
    >>> sizes = ju.effective_sizes(ju.reweight(key, shifted))
    >>> 6000 < sizes["outcomes", 0] < 8000
    True
    """
    check_complete(data)
    if target is not None and ratios is not None:
        raise ValueError("Give a target to estimate the ratios for, or the ratios, not both.")
    weighted = with_ratios(data, target, ratios)
    if not is_transformed(weighted):
        kept = overlap(weighted)
        name, label = min(kept, key=kept.__getitem__)
        if kept[name, label] < POOR_OVERLAP:
            warn(
                f"Poor overlap: weighting leaves population {label!r} in the {name} "
                f"{kept[name, label]:.0%} of its effective sample size. Restrict the tables to "
                "the range of x that all samples cover."
            )
    return residualize(key, weighted) if residualized(data) else weighted


def with_ratios(
    data: SeparateLabels, target: Any = None, ratios: Any = None, most: int = _MOST_RATIOS
) -> SeparateLabels:
    if ratios is None:
        each_table = [*map(checks.on_device, _sample_ratios(data, target, most))]
    else:
        each_table = [checks.non_negative(r, "ratios") for r in per_table(ratios, data, "ratios")]
    by_name = dict(zip(data.tables(), each_table, strict=True))
    # What x tells of the population changes with the weights, so it must be fitted again.
    return data.map(
        lambda name, table: table._replace(density_ratio=by_name[name], share=None, levers=None)
    )


class _Samples(NamedTuple):
    """The tables of people, with the columns that weights can balance."""

    tables: dict[str, Table]
    shared: np.ndarray  # the positions of those columns among the outcomes'
    personal: Values  # 0 for a column that describes whole populations, which no weights balance
    populations: int

    def pooled(self) -> tuple[Values, Values]:
        """All rows, and their weights."""
        tables = self.tables.values()
        weights = [normalised(table.weight) * xp.sum(table.weight > 0) for table in tables]
        return xp.concatenate([table.x for table in tables]), xp.concatenate(weights)

    def columns(self, scaler: Scaler, x: Values) -> Values:
        z = scaled(scaler, x).z[:, : x.shape[1]]
        return z * self.personal[None].astype(z.dtype)

    def of_rows(self, table: Table, most: int) -> Values:
        """Each row's sample: its population's place among the largest, or for the rest `most`."""
        sizes = group_sums(1.0 * (table.weight > 0), table.population, self.populations)
        place = xp.argsort(xp.argsort(-sizes, stable=True))
        is_alone = (place < most) & ((sizes >= _FEWEST_ROWS) | (self.populations == 2))
        return xp.where(is_alone, place, most)[table.population]


def _samples(data: SeparateLabels) -> _Samples:
    tables = local({name: data.table_of(name) for name in data.people() or data.tables()})
    size = len(data.encoding.names)
    count = len(data.encoding.populations)
    shared = np.array([i for i in data.encoding.shared_columns() if i < size], int)
    first = next(iter(data.tables()))
    personal = 1.0 - population_columns(placed(inputs(data, first)), count)[:size] * (count > 2)
    if first == "outcomes":
        personal = personal[shared]
        tables[first] = tables[first]._replace(x=tables[first].x[:, shared])
    return _Samples(tables, shared, personal, count)


def _sample_ratios(data: SeparateLabels, target: Any, most: int) -> list[Values]:
    """For each table, the target's density over that of each row's own sample."""
    samples = _samples(data)
    most = min(most, samples.populations)
    if target is None:
        goal, goal_weight = samples.pooled()
    else:
        goal = local(data.encoding.matrix(target, "target"))[:, samples.shared]
        goal_weight = xp.ones(len(goal))
    scaler = fit_scaler(goal, goal_weight)
    goal, goal_weight = pick((goal, goal_weight), thinned(goal_weight, RATIO_ROWS))
    goal_z = samples.columns(scaler, goal)

    def ratios(table: Table) -> Values:
        z = samples.columns(scaler, table.x)
        sample = samples.of_rows(table, most)

        def one(k: Values) -> Values:
            members = needed(sample == k)
            is_member = sample[members] == k
            weight = table.weight[members] * is_member
            return put(
                is_member * density_ratio(z[members], weight, goal_z, goal_weight), members, len(z)
            )

        present = group_sums(xp.ones(len(z)), sample, most + 1) > 0
        return each(one, needed(present), concurrent=True).sum(axis=0)

    return [
        ratios(samples.tables[name]) if name in data.people() else xp.ones(len(table.x))
        for name, table in data.tables().items()
    ]


def samples_differ(data: SeparateLabels, most: int) -> bool:
    """A quick look at whether any density ratio of the `most` largest populations is not flat."""
    samples = _samples(data)
    few = {name: pick(t, thinned(t.weight, RATIO_ROWS)) for name, t in samples.tables.items()}
    samples = samples._replace(tables=few)
    x, weight = samples.pooled()
    sample = [i * (most + 1) + samples.of_rows(t, most) for i, t in enumerate(few.values())]
    z = samples.columns(fit_scaler(x, weight), x)
    return bool(departures(z, weight, np.concatenate(sample), 2 * (most + 1)).max() > _CHANCE)


def effective_sizes(data: Data) -> dict[tuple[str, Any], float]:
    """Kish's effective size of each sample, by (table, population), with weights and ratios.

    That of a report's cells is the number of their people.

    Args:
        data: the result of `separate_labels` or `from_frames`.

    Returns:
        A dict of numbers.

    >>> round(ju.effective_sizes(data)["outcomes", 0])
    5000
    """
    sample = sample_of(data)
    host_only("effective_sizes", sample)
    labels = data.encoding.populations
    sizes: dict[tuple[str, Label], float] = {}
    for name in sample.tables():
        source = data.source(name)
        sums = source.weight_sums(source.sample.mass, source.sample.population, len(labels))
        people = sums.effective_size() if name in sample.people() else sums.total
        sizes |= {(name, label): size for label, size in zip(labels, people.tolist(), strict=True)}
    return sizes


def overlap(data: SeparateLabels) -> dict[tuple[str, Any], float]:
    """The part of each sample's effective size that its density ratios leave."""
    before = effective_sizes(data.map(lambda _, table: table._replace(density_ratio=None)))
    return {sample: size / before[sample] for sample, size in effective_sizes(data).items() if size}
