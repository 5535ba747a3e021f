"""Data with more known about its rows: density ratios, and nuisances that the user supplies."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core import checks
from jaxuplift.core.data import SeparateLabels, Table, check_complete, check_data
from jaxuplift.core.encoding import label_of
from jaxuplift.core.linalg import effective_size
from jaxuplift.core.status import is_traced, warn
from jaxuplift.nuisances.ratios import density_ratio
from jaxuplift.nuisances.residuals import residualize

POOR_OVERLAP = 0.2  # the share of a sample's effective size that survives its density ratios


def per_table(values: Any, data: SeparateLabels, name: str) -> list[Array]:
    """A value at every row, from a number, a function of x, or one array for each table."""
    tables = data.tables().values()
    if callable(values):
        values = [
            values(table.x if is_traced(table.x) else np.asarray(table.x)) for table in tables
        ]
    elif not isinstance(values, Sequence) and np.ndim(values) == 0:
        values = [values] * len(tables)
    if not isinstance(values, Sequence) or len(values) != len(tables):
        raise ValueError(f"{name} must be a number, a function of x, or one array for each table.")
    return [checks.per_row(v, len(t.x), name) for v, t in zip(values, tables, strict=True)]


def with_nuisances(
    data: SeparateLabels,
    *,
    policies: Mapping[Any, Any] | None = None,
    outcome_mean: Any = None,
    treatment_mean: Any = None,
) -> SeparateLabels:
    """Attach what you know, so that `fit`, `sweep` and the answers do not estimate it.

    Args:
        policies: for each population's label, its chance of treatment: a number, a function of
            the encoded x, or a pair of arrays for the outcome rows and the treatment rows.
        outcome_mean, treatment_mean: your own out-of-fold predictions of E[y | x] and E[t | x],
            from x alone (not the population), one per row of that table.

    >>> policies = dict(enumerate(SCENARIOS["linear"].policies))
    >>> model = ju.fit(key, ju.with_nuisances(data, policies=policies))
    """
    check_data(data)
    means = {"outcomes": outcome_mean, "treatments": treatment_mean}
    if absent := [name for name, m in means.items() if m is not None and name not in data.tables()]:
        raise ValueError(f"A mean was given for the {absent[0]}, which the data lack.")
    gaps = {} if policies is None else _gaps(data, policies)

    def attach(name: str, table: Table) -> Table:
        if means[name] is not None:
            argument = f"{name.removesuffix('s')}_mean"
            table = table._replace(mean=checks.per_row(means[name], len(table.x), argument))
        return table._replace(gap=gaps.get(name, table.gap))

    if treatment_mean is not None:
        checks.within(treatment_mean, -0.25, 1.25, "treatment_mean (for t as 0/1)")
    return data.map(attach)


def _gaps(data: SeparateLabels, policies: Any) -> dict[str, Array]:
    labels = data.encoding.populations
    if not isinstance(policies, Mapping) or {label_of(k) for k in policies} != set(labels):
        raise ValueError(f"policies must be a dict with the keys {list(labels)}.")
    chance = {label_of(k): per_table(v, data, f"The policy of {k!r}") for k, v in policies.items()}
    for label, columns in chance.items():
        for column in columns:
            checks.within(column, 0, 1, f"The policy of {label!r}", closed=True)
    first, second = (chance[label] for label in labels)
    return {name: a - b for name, a, b in zip(data.tables(), first, second, strict=True)}


def reweight(
    key: Array, data: SeparateLabels, *, target: Any = None, ratios: Any = None
) -> SeparateLabels:
    """Weight all four samples to one distribution of x, by density ratios (Appendix I and J).

    The target is the pooled rows, or the sample `target`. Or pass your own `ratios`: for each
    table, p(x) / p_k(x) at each row, where k is the row's own sample. It warns when overlap is
    poor. `fit` needs none of this; raw labels do, whenever the samples differ in x.

    >>> shifted = ju.separate_labels(*SCENARIOS["shifted"].draw(0)[:2])
    >>> sizes = ju.effective_sizes(ju.reweight(key, shifted))
    >>> 6000 < sizes["outcomes", 0] < 8000
    True
    """
    check_complete(data)
    if target is not None and ratios is not None:
        raise ValueError("Give a target to estimate the ratios for, or the ratios, not both.")
    weighted = with_ratios(data, target, ratios)
    if not is_traced(weighted):
        kept = overlap(weighted)
        name, label = min(kept, key=kept.__getitem__)
        if kept[name, label] < POOR_OVERLAP:
            warn(
                f"Poor overlap: weighting leaves population {label!r} in the {name} "
                f"{kept[name, label]:.0%} of its effective sample size. Restrict the tables to "
                "the range of x that all four samples cover."
            )
    was_residualized = any(table.residualized for table in data.tables().values())
    return residualize(key, weighted) if was_residualized else weighted


def with_ratios(data: SeparateLabels, target: Any = None, ratios: Any = None) -> SeparateLabels:
    if ratios is None:
        found = _sample_ratios(data, target)
    else:
        found = [checks.non_negative(r, "ratios") for r in per_table(ratios, data, "ratios")]
    by_name = dict(zip(data.tables(), found, strict=True))
    # The population's share given x changes with the weights, so it must be fitted again.
    return data.map(lambda name, table: table._replace(density_ratio=by_name[name], share=None))


def _sample_ratios(data: SeparateLabels, target: Any) -> list[Array]:
    """For each table, the target's density over that of each row's own sample."""
    tables = data.tables().values()
    if target is None:
        goal = jnp.concatenate([table.x for table in tables])
        share = [t.weight * (jnp.sum(t.weight > 0) / t.weight.sum()) for t in tables]
        goal_weight = jnp.concatenate(share)
    else:
        goal = data.encoding.features(target)
        goal_weight = jnp.ones(len(goal))

    def ratios(table: Table) -> Array:
        first = table.population == 0
        within, without = (
            density_ratio(table.x, table.weight * own, goal, goal_weight) for own in (first, ~first)
        )
        return jnp.where(first, within, without)

    return [ratios(table) for table in tables]


def effective_sizes(data: SeparateLabels) -> dict[tuple[str, Any], float]:
    """Kish's effective size of each sample, by (table, population), with weights and ratios."""
    check_data(data)
    return {
        (name, label): float(effective_size(table.mass * (table.population == k)))
        for name, table in data.tables().items()
        for k, label in enumerate(data.encoding.populations)
    }


def overlap(data: SeparateLabels) -> dict[tuple[str, Any], float]:
    """The share of each sample's effective size that its density ratios leave."""
    before = effective_sizes(data.map(lambda _, table: table._replace(density_ratio=None)))
    return {sample: size / before[sample] for sample, size in effective_sizes(data).items()}
