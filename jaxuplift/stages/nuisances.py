"""`with_nuisances`: known policies, and means from the user's own predictions or learner."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs, placed, population_columns
from jaxuplift.data.labels import positions
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.status import warn
from jaxuplift.data.supplied import for_each_table, per_treatment
from jaxuplift.data.tables import RowRates, SeparateLabels, Table, check_data
from jaxuplift.learner.columns import fit_columns
from jaxuplift.learner.foreign import cross_predict, is_classifier, is_estimator
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import mean, normalised
from jaxuplift.numerics.tracing import host_only, is_transformed
from jaxuplift.numerics.values import Values, as_columns, local, xp
from jaxuplift.stages.leaks import knows_the_population, leak_message
from jaxuplift.stages.rows import LEVER_SEED

_MEAN_RANGE = (-0.25, 1.25)  # a linear model of a flag may stray this far; one of ±1 goes further


def with_nuisances(
    data: SeparateLabels,
    *,
    policies: Mapping[Any, Any] | None = None,
    outcome_mean: Any = None,
    treatment_mean: Any = None,
) -> SeparateLabels:
    """Attach what you know, for `fit`, `sweep` and the answers to use.

    An estimator is copied and fitted here, on four folds that mix the populations. It gets the
    encoded features and controls, but none that describes whole populations. Predictions of your
    own must likewise come from x alone: any that know the population are set aside, with a warning.

    A regressor gets the label less the strata's effects, and on a panel only the untested cells.
    Weights are passed as `sample_weight=`, an open `random_state` becomes 0, and a frozen estimator
    is refused. Shuffle the folds of your own predictions.

    Args:
        data: the result of `separate_labels` or `from_frames`.
        policies: for each population's label, its chance of treatment or its mean dose: a number,
            a function of the encoded x, or a pair of arrays for the outcome rows and the treatment
            rows. For several treatments, each of those has one more axis, or is a dict by name.
        outcome_mean, treatment_mean: E[y | x] and E[t | x], which are then used as they are. Each
            is an estimator in scikit-learn's style, or one out-of-fold prediction per row.

    Returns:
        The same data, with these attached.

    >>> policies = dict(enumerate(SCENARIOS["linear"].policies))
    >>> model = ju.fit(key, ju.with_nuisances(data, policies=policies))
    """
    check_data(data)
    means = {"outcomes": outcome_mean, "treatments": treatment_mean}
    absent = [name for name, m in means.items() if m is not None and name not in data.tables()]
    if absent:
        raise ValueError(f"A mean was given for the {absent[0]}, which the data lack.")
    has_rates = not data.side.has_people
    if has_rates and (policies is not None or treatment_mean is not None):
        raise ValueError(
            "Cells and fitted rates bring their own rates. For known ones, use cells(rate=)."
        )
    if policies is not None or treatment_mean is not None:
        data.design.check_known_rates()
    known = {} if policies is None else _known_rates(data, policies)

    def attach(name: str, table: Table) -> Table:
        if means[name] is not None:
            given = _checked_mean(means[name], data, name)
            can_leak = data.design.mean_can_leak and not is_estimator(means[name])
            if (
                can_leak
                and not is_transformed((data, given))
                and knows_the_population(data, name, given)
            ):
                warn(leak_message(f"{name.removesuffix('s')}_mean", "so it is not used"))
            else:
                table = table._replace(mean=given)
        return table._replace(known=known[name][0], gap=known[name][1]) if known else table

    return data.map(attach)


def _checked_mean(given: Any, data: SeparateLabels, name: str) -> Array:
    table = data.table_of(name)
    argument = f"{name.removesuffix('s')}_mean"
    is_chance = name == "treatments" and data.encoding.kind != "doses"
    if is_estimator(given):
        host_only(f"An estimator for {argument}", data)
        learned = _learned_mean(given, data, name, argument).reshape(table.label.shape)
        return checks.on_device(np.clip(learned, 0, 1) if is_chance else learned)
    if table.label.ndim == 1:
        values = checks.per_row(given, len(table.x), argument)
    else:
        values = checks.on_device(per_treatment(given, len(table.x), data.encoding, argument))
    if is_chance:
        checks.within(values, *_MEAN_RANGE, "treatment_mean (for t as 0/1)")
    return values


class LearnerProblem(NamedTuple):
    """What a design gives a learner of the baseline."""

    columns: Values  # whether it sees each
    weight: Values
    effects_of: Callable[[Values], Values]  # the fixed effects' part of a label


def _learned_mean(estimator: Any, data: SeparateLabels, name: str, argument: str) -> np.ndarray:
    """The estimator gets the problem that the built-in learner would have had."""
    rows = placed(inputs(data, name))
    described = population_columns(rows, len(data.encoding.populations))
    columns = fit_columns(rows.x, rows.weight, described)[1]
    kept, weight, effects_of = data.design.learner_problem(data, rows, columns, described)
    x = np.asarray(rows.x)[:, np.asarray(kept)[: rows.x.shape[1]]]
    fold = np.asarray(folds(LEVER_SEED, data, name, FOLDS))

    def learned(label: np.ndarray) -> np.ndarray:
        # Fixed effects would be noise to a regressor, but a classifier needs the two values.
        net = label if is_classifier(estimator) else label - effects_of(label)
        # A regressor for counts or amounts takes nothing below them.
        shift = max(label.min() - net.min(), 0) * (label.min() >= 0)
        net = np.maximum(net + shift, label.min()) if shift else net
        return cross_predict(estimator, x, net, np.asarray(weight), fold, argument) - shift

    return np.column_stack([*map(learned, np.asarray(as_columns(rows.label)).T)])


def _known_rates(data: SeparateLabels, policies: Any) -> dict[str, tuple[RowRates, Array | None]]:
    """For each table, the rates at its rows, and in the paper's case the gap."""
    labels = data.encoding.populations
    encoding = data.encoding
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
        given = for_each_table(policy, data, called)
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
    for name, (own_rate, means, second, gap) in sums.items():
        centre = means[:, : own_rate.shape[1]]
        covariances = xp.split(second - means[:, :, None] * centre[:, None], 2, axis=1)
        rates = RowRates(own_rate, centre, *covariances)
        known[name] = checks.tree_on_device((rates, gap[:, 0] if data.is_papers_case else None))
    return known
