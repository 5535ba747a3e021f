"""Data whose samples all stand for one distribution of x."""

from typing import Any

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs, placed, population_columns
from jaxuplift.data.labels import Label
from jaxuplift.data.status import warn
from jaxuplift.data.supplied import per_table
from jaxuplift.data.tables import Data, SeparateLabels, check_complete, sample_of
from jaxuplift.learner.columns import scaled
from jaxuplift.learner.density_ratio import density_ratio
from jaxuplift.minimax.labels import residualized
from jaxuplift.minimax.scaling import fit_scaler
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import normalised
from jaxuplift.numerics.tracing import host_only, is_transformed
from jaxuplift.numerics.values import Values, each, local, needed, put, xp
from jaxuplift.stages.residualize import residualize

POOR_OVERLAP = 0.2  # the part of a sample's effective size that survives its density ratios
# Each of so many largest populations gets a ratio of its own, if it has the rows. The rest of a
# table share one.
_MOST_RATIOS = 256
_FEWEST_ROWS = 50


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


def _sample_ratios(data: SeparateLabels, target: Any, most: int) -> list[Values]:
    """For each table, the target's density over that of each row's own sample."""
    tables = local(data.tables())
    size = len(data.encoding.names)
    count = len(data.encoding.populations)
    # No weights can balance a column that describes whole populations, or that one table lacks.
    shared = np.array([i for i in data.encoding.shared_columns() if i < size], int)
    personal = 1.0 - population_columns(placed(inputs(data, next(iter(tables)))), count)[:size] * (
        count > 2
    )
    if "outcomes" in tables:
        personal = personal[shared]
        tables["outcomes"] = tables["outcomes"]._replace(x=tables["outcomes"].x[:, shared])
    if target is None:
        samples = [tables[name] for name in data.people() or tables]
        goal = xp.concatenate([table.x for table in samples])
        goal_weight = xp.concatenate([normalised(t.weight) * xp.sum(t.weight > 0) for t in samples])
    else:
        goal = local(data.encoding.matrix(target, "target"))[:, shared]
        goal_weight = xp.ones(len(goal))
    scaler = fit_scaler(goal, goal_weight)

    def columns(x: Values) -> Values:
        z = scaled(scaler, x).z[:, : x.shape[1]]
        return z * personal[None].astype(z.dtype)

    def ratios(z: Values, weight: Values, population: Values) -> Values:
        sizes = group_sums(1.0 * (weight > 0), population, count)
        largest = xp.argsort(-sizes, stable=True)[:most]
        alone = (sizes[largest] >= _FEWEST_ROWS) | (count == 2)
        is_alone = xp.any((population[:, None] == largest[None]) & alone[None], axis=1)
        sample = xp.where(is_alone, population, -1)
        possible = xp.concatenate([largest, xp.full(int(count > 2), -1)])
        present = group_sums(xp.ones(len(z)), sample + 1, count + 1)[possible + 1] > 0

        def one(k: Values) -> Values:
            members = needed(sample == k)
            weights = density_ratio(
                z[members], (weight * (sample == k))[members], goal_z, goal_weight
            )
            return (sample == k) * put(weights, members, len(z))

        return each(one, possible[needed(present)]).sum(axis=0)

    goal_z = columns(goal)
    return [
        ratios(columns(t.x), t.weight, t.population) if name in data.people() else xp.ones(len(t.x))
        for name, t in tables.items()
    ]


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
