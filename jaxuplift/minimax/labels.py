"""The labels z and w that the minimax objective makes of the rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxuplift.data.tables import TABLES, SeparateLabels, Table, check_data
from jaxuplift.numerics.blocks import unsharded
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.tracing import is_traced, without_gradient
from jaxuplift.numerics.values import Values, as_columns, local

# A raw label is the first of these times y or t less a shift. The second is the paper's shift.
LABEL_SCALES = {"outcomes": (1.0, 0.0), "treatments": (2.0, 0.5)}
FIXED_LEVER = (
    "After residualize or cross_fit, the treatment side is fixed in the lever, so a gradient or a "
    "bootstrap would miss its noise. Pass the data as they were read: fit_minimax takes the "
    "baseline out itself."
)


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
    """Whether the lever takes the place of the population's sign."""
    if data.outcomes is None:
        return False
    return data.outcomes.levers is not None or (
        data.fitted is not None and not data.outcomes.residualized
    )


def _lever_rows(data: SeparateLabels) -> Table:
    """The outcome rows with their lever, in which the treatment side is fixed."""
    outcomes = data.outcome_table()
    if outcomes.levers is None:
        assert data.fitted is not None
        outcomes = data.fitted.residualized.on_lever(outcomes)
    without_gradient((data.treatments, data.rates), FIXED_LEVER)
    if data.lever_checksum is None or data.treatments is None:
        return outcomes
    is_current = data.treatment_checksum() == local(data.lever_checksum)
    if is_traced(data.treatments) and not is_traced(data.lever_checksum):
        raise ValueError(FIXED_LEVER)
    if is_traced(is_current):  # nothing can be raised, so the fit gets a failed status
        return outcomes._replace(weight=jnp.where(is_current, outcomes.weight, jnp.nan))
    if not is_current:
        raise ValueError(FIXED_LEVER)
    return outcomes


def labelled_tables(data: SeparateLabels) -> tuple[dict[str, Table], Layout]:
    """The rows that give each table's moments. On the lever, the outcome rows give both."""
    check_data(data)
    doses = data.encoding.kind == "doses"
    if on_lever(data):
        outcomes = _pooled(data, _lever_rows(data))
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


@compiled("layout")
def label_shifts(tables: dict[str, Table], layout: Layout) -> dict[str, Array]:
    """The means of a raw outcome and of raw doses, about which their sums lose no digits."""
    return {
        name: lax.stop_gradient(mean(*unsharded((jnp.asarray(table.label), table.mass))))
        for name, table in tables.items()
        if table.levers is None and not table.residualized and (name == "outcomes" or layout.doses)
    }


def with_labels(name: str, table: Table, layout: Layout, shift: Array | None = None) -> Labelled:
    """The paper's are s·y and s·(2t - 1). With a `shift`, s·(y - shift) or 2s·(t - shift)."""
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
    unit, papers_shift = LABEL_SCALES[name]
    label = unit * (table.label - (papers_shift if shift is None else shift[None]))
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
