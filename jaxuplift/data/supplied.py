"""What the user knows about the rows: policies, predictions, scores and costs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import mean, normalised
from jaxuplift.arrays.tracing import is_traced
from jaxuplift.arrays.values import Values, local, xp
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import inputs
from jaxuplift.data.labels import Label, positions
from jaxuplift.data.tables import Annex, RowRates, SeparateLabels, Table, check_data

_MEAN_RANGE = (-0.25, 1.25)  # a linear model of a flag may stray this far; one of ±1 goes further


def _for_each_table(values: Any, data: SeparateLabels, name: str) -> list[Any]:
    """What holds in each table, from a function of x, one array for each, or what holds in all."""
    tables = data.tables().values()
    if callable(values):
        return [values(t.x if is_traced(t.x) else np.asarray(t.x)) for t in tables]
    if _is_per_table(values, data):
        return list(values)
    if isinstance(values, Mapping) or np.shape(values) in ((), (len(data.encoding.treatments),)):
        return [values] * len(tables)
    raise ValueError(f"{name} must be a number, a function of x, or one array for each table.")


def _is_per_table(values: Any, data: SeparateLabels) -> bool:
    if not isinstance(values, Sequence) or len(values) != len(data.tables()):
        return False
    return len(data.encoding.treatments) == 1 or bool(np.ndim(values[0]))


def per_table(values: Any, data: SeparateLabels, name: str) -> list[Array]:
    """One number at every row of each table."""
    found = zip(_for_each_table(values, data, name), data.tables().values(), strict=True)
    return [checks.per_row(v, len(table.x), name) for v, table in found]


def by_label(values: Any, names: Sequence[Label]) -> Any:
    """As a dict, if a frame, a Series or a named tuple labels the values of several treatments.

    The numbers that pandas and Polars make up for want of labels only mark positions.
    """
    if len(names) == 1:
        return values
    if hasattr(values, "_asdict"):
        return values._asdict()
    if hasattr(values, "columns"):
        labels = [*getattr(values, "column_names", values.columns)]
    elif hasattr(values, "iloc") and len(values) == len(names):
        labels = [*values.index]
    else:
        return values
    counted = [*range(len(labels))]
    is_made_up = labels in (counted, [f"column_{i}" for i in counted])
    if len(labels) == 1 or (is_made_up and not _are(labels, names)):
        return values
    if len(set(labels)) < len(labels):
        raise ValueError(f"The labels {checks.show(labels)} repeat. Give each treatment once.")
    return {label: values[label] for label in labels}


def _are(labels: Any, names: Sequence[Label]) -> bool:
    return sorted(positions(labels, names)) == [*range(len(names))]


def per_treatment(values: Any, rows: int, encoding: Encoding, name: str) -> Values:
    """Rows by treatments, from that, a number, one per treatment or per row, or a dict."""
    names = encoding.treatments
    if isinstance(values := by_label(values, names), Mapping):
        if not _are(values, names):
            raise ValueError(f"{name} must have the keys {list(names)}, not {checks.show(values)}.")
        columns = [[*values.values()][i] for i in np.argsort(positions(values, names))]
    elif len(names) > 1 and np.shape(values) in ((len(names),), (rows, len(names))):
        array = checks.numbers(values, name)
        columns = [array[..., j] for j in range(len(names))]
    else:
        columns = [values] * len(names)
    return xp.stack([local(checks.per_row(column, rows, name)) for column in columns], axis=1)


def at_outcome_rows(values: Any, data: SeparateLabels, name: str) -> np.ndarray:
    """`per_treatment`, also from a function of x. Of one array for each table, the first counts."""
    x = np.asarray(data.outcome_table().x)
    if callable(values):
        values = values(x)
    elif _are(getattr(values, "_fields", ()), data.encoding.treatments):
        values = values._asdict()
    elif _is_per_table(values, data) or (
        isinstance(values, Sequence) and len(values) == 2 and np.ndim(values[0])
    ):
        values = values[0]
    return np.asarray(per_treatment(values, len(x), data.encoding, name), float)


def with_nuisances(
    data: SeparateLabels,
    *,
    policies: Mapping[Any, Any] | None = None,
    outcome_mean: Any = None,
    treatment_mean: Any = None,
) -> SeparateLabels:
    """Attach what you know, for `fit`, `sweep` and the answers to use.

    Args:
        policies: for each population's label, its chance of treatment or its mean dose: a number,
            a function of the encoded x, or a pair of arrays for the outcome rows and the treatment
            rows. For several treatments, each of those has one more axis, or is a dict by name.
        outcome_mean, treatment_mean: your own out-of-fold predictions of E[y | x] and E[t | x],
            from x alone (not the population), one per row of that table. Shuffle the folds: one
            that knows the population, and would bias the estimate, gets a warning. `fit` uses the
            first as it is, and fits the rates' common curve to the second.

    >>> policies = dict(enumerate(SCENARIOS["linear"].policies))
    >>> model = ju.fit(key, ju.with_nuisances(data, policies=policies))
    """
    check_data(data)
    means = {"outcomes": outcome_mean, "treatments": treatment_mean}
    if absent := [name for name, m in means.items() if m is not None and name not in data.tables()]:
        raise ValueError(f"A mean was given for the {absent[0]}, which the data lack.")
    has_rates = data.has_cells or data.rates is not None
    if has_rates and (policies is not None or treatment_mean is not None):
        raise ValueError(
            "Cells and fitted rates bring their own rates. For known ones, use cells(rate=)."
        )
    if data.encoding.is_panel and (policies is not None or treatment_mean is not None):
        raise ValueError(
            "A panel's rates are those of its cells. For known ones, use cells(rate=)."
        )
    if treatment_mean is not None and data.encoding.kind != "doses":
        checks.within(treatment_mean, *_MEAN_RANGE, "treatment_mean (for t as 0/1)")
    known = {} if policies is None else _known_rates(data, policies)

    def attach(name: str, table: Table) -> Table:
        argument, rows = f"{name.removesuffix('s')}_mean", len(table.x)
        if means[name] is not None and table.label.ndim == 1:
            table = table._replace(mean=checks.per_row(means[name], rows, argument))
        elif means[name] is not None:
            table = table._replace(
                mean=checks.on_device(per_treatment(means[name], rows, data.encoding, argument))
            )
        return table._replace(gap=known[name][1]) if known else table

    def annexed(name: str, annex: Annex) -> Annex:
        return annex._replace(known=known[name][0]) if known else annex

    return data.map(attach).map_annexes(annexed)


def _known_rates(data: SeparateLabels, policies: Any) -> dict[str, tuple[RowRates, Array | None]]:
    """For each table, the rates at its rows, and in the paper's case the gap."""
    labels, encoding = data.encoding.populations, data.encoding
    order: Any = positions(policies, labels) if isinstance(policies, Mapping) else []
    if sorted(order) != [*range(len(labels))]:
        raise ValueError(f"policies must be a dict with the keys {checks.show(labels, 20)}.")
    tables = {name: local(table) for name, table in data.tables().items()}
    shares = {
        n: normalised(group_sums(t.mass, t.population, len(labels))) for n, t in tables.items()
    }
    strata = {name: inputs(data, name).within(encoding) for name in tables}
    sums: dict[str, list[Any]] = {name: [0] * 4 for name in tables}
    for k, (label, policy) in zip(order, policies.items(), strict=True):
        called = f"The policy of {label!r}"
        given = _for_each_table(policy, data, called)
        for (name, table), values in zip(tables.items(), given, strict=True):
            rate = xp.asarray(per_treatment(values, len(table.x), encoding, called), float)
            if encoding.kind != "doses":
                checks.within(rate, 0, 1, called, closed=True)
            member = table.population == k
            share = (shares[name][k] + strata[name].fitted(1.0 * member))[:, None]
            both = xp.column_stack([rate, 0 * rate + mean(rate, member * table.mass)[None]])
            second = (share * both)[:, :, None] * rate[:, None]
            terms = member[:, None] * rate, share * both, second, (1 - 2 * k) * rate
            sums[name] = [total + term for total, term in zip(sums[name], terms, strict=True)]
    known = {}
    for name, (own, means, second, gap) in sums.items():
        centre = means[:, : own.shape[1]]
        covariances = xp.split(second - means[:, :, None] * centre[:, None], 2, axis=1)
        rates = RowRates(own, centre, *covariances)
        known[name] = checks.tree_on_device((rates, gap[:, 0] if data.is_papers_case else None))
    return known
