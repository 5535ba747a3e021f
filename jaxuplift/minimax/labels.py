"""The labels z and w that the minimax objective makes of the rows."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxuplift.data.tables import TABLES, SeparateLabels, Table, check_data
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.values import Values, as_columns


class Labelled(NamedTuple):
    """One table's rows as the objective sees them."""

    x: Values
    label: Values  # z, as rows [by critics], or w, as rows [by treatments [by critics]]
    group: Values  # the population, or 0 where the lever has taken its place
    weight: Values
    mass: Values
    noise: Values  # what the row adds to the variance of a mean of the label, at a weight of 1


class Layout(NamedTuple):
    """What a compiled pass over the rows has to know of the encoding."""

    groups: int
    doses: bool


def on_lever(data: SeparateLabels) -> bool:
    return data.outcomes is not None and data.outcomes.levers is not None


def labelled_tables(data: SeparateLabels) -> tuple[dict[str, Table], Layout]:
    """The rows that give each table's moments. On the lever, the outcome rows give both."""
    check_data(data)
    doses = data.encoding.kind == "doses"
    if on_lever(data):
        outcomes = _pooled(data, data.outcome_table())
        return dict.fromkeys(TABLES, outcomes), Layout(1, doses)
    if data.encoding.strata:
        raise ValueError("Raw labels compare populations across strata. Call residualize first.")
    if data.rates is not None or any(
        table.x.shape[1] != len(data.encoding.names) for table in data.tables().values()
    ):
        raise ValueError(
            "Raw labels need treatment rows with every feature. For fitted rates or "
            "extra_features, call residualize first."
        )
    labelled = {name: _pooled(data, table) for name, table in data.tables().items()}
    return labelled, Layout(len(data.encoding.populations), doses)


def _pooled(data: SeparateLabels, table: Table) -> Table:
    return table._replace(x=data.encoding.pooled(table.x))


def residualized(data: SeparateLabels) -> tuple[str, ...]:
    """The tables whose labels are residual ones."""
    if on_lever(data):
        return TABLES
    return tuple(name for name, table in data.tables().items() if table.residualized)


def with_labels(name: str, table: Table, layout: Layout) -> Labelled:
    is_outcomes = name == "outcomes"
    group = table.population
    weight = table.weight
    mass = table.mass
    if table.cell is not None:
        weight = weight * (table.cell >= 0)
        mass = mass * (table.cell >= 0)
    if table.levers is not None:
        label = _lever_label(is_outcomes, table)
        group = jnp.zeros_like(group)
        return Labelled(table.x, label, group, weight, mass, jnp.zeros_like(label))
    if table.residualized:
        residual, sign, variance = table.residuals()
        label = (1 if is_outcomes else 2) * sign * residual / variance
        return Labelled(table.x, label, group, weight, mass, label**2)
    label = table.label if is_outcomes else 2 * table.label - 1
    columns = as_columns(label)
    if table.noise is not None:
        noise = 4 * as_columns(table.noise)
    elif layout == Layout(2, False) and label.ndim == 1:
        noise = columns**2
    else:
        noise = (columns - mean(columns, mass)[None]) ** 2
    if layout.groups == 2:
        label = (table.sign[:, None] * columns).reshape(label.shape)
    return Labelled(table.x, label, group, weight, mass, noise.reshape(label.shape))


def _lever_label(is_outcomes: bool, table: Table) -> Values:
    """Each treatment's lever takes the place of s."""
    assert table.levers is not None
    contrast = table.levers.contrast
    assert table.mean is not None
    if is_outcomes:
        label = contrast * (table.label - table.mean)[:, None]
    else:
        label = 2 * table.levers.response.swapaxes(1, 2)
    return label.reshape(len(label)) if contrast.shape[1] == 1 else label


def population_scale(weights: Values, residualized: bool) -> Values:
    """What a sum over each group is multiplied by, to make a mean weighted by r."""
    total = jnp.broadcast_to(weights.sum(axis=-1, keepdims=True), weights.shape)
    groups = jnp.maximum(jnp.sum(weights > 0, axis=-1, keepdims=True), 2)
    return ratio(jnp.ones_like(weights), total if residualized else groups * weights)
