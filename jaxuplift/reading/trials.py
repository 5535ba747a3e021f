"""Separate labels cut from a jointly labelled trial, to test methods on real outcomes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxuplift.data import checks, treatments
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.encoding import Encoding, require_columns
from jaxuplift.data.labels import Label
from jaxuplift.data.supplied import per_treatment
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.tracing import host_only
from jaxuplift.reading.arrays import treatment_columns
from jaxuplift.reading.building import RawTable, build
from jaxuplift.reading.populations import Given
from jaxuplift.reading.roles import Roles, learn_encoding, listed
from jaxuplift.reading.series import as_frame, read_labels, read_numbers, required_frame


class _Trial(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    labels: dict[Label, Given]
    encoding: Encoding


def split_trial(
    key: Array,
    x: RowsLike,
    y: Any,
    t: Any,
    policies: Sequence[Any] | Mapping[Any, Any],
    propensity: Any = None,
    *,
    treated: Label | None = None,
    untreated: Label | None = None,
    dose: bool = False,
    features: Sequence[str] | None = None,
) -> SeparateLabels:
    """Subsample a trial into two disjoint tables whose populations follow policies (Appendix L).

    A row is kept with probability c·p_k(t | x) / p(t | x), where c is one number for all rows, so
    that p(x) is not distorted.

    Args:
        key: a JAX random key.
        x, y, t: arrays; or a data frame and the names of its columns, as in `from_frames`.
        policies: for each population, or by its label, the chance of treatment: a number, one per
            row, or a function of the encoded x. For several treatments it has one more axis, or is
            a dict by name. For a dose, it is the chance of each amount above the lowest.
        propensity: the trial's own, in the same form. It defaults to the shares treated. Several
            flags are taken to be given independently.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.
        untreated: the label of no treatment. Every other label is then an arm.
        dose: whether t is an amount.
        features: for a frame, their names. By default, every other column.

    Returns:
        The data, as from `separate_labels`.

    >>> x, t = np.arange(4000.0), np.arange(4000) % 2
    >>> table = ju.split_trial(key, x, x + t, t, policies=(1.0, 0.0)).treatments
    >>> bool((table.label == 1 - table.population).all())
    True
    """
    host_only("split_trial", key, x, y, t)
    named = dict(policies) if isinstance(policies, Mapping) else dict(enumerate(policies))
    if len(named) < 2:
        raise ValueError("policies needs one for each of two or more populations.")
    trial = (
        _from_frame(x, y, t, features) if isinstance(y, str) else _from_arrays(x, y, t, features)
    )
    encoding = treatments.declared(trial.encoding, treated, untreated, dose)
    choices = encoding
    if dose:  # each amount is an arm
        lowest = np.min(next(iter(trial.labels.values())).values)
        choices = treatments.declared(trial.encoding, None, lowest, False)
    given, choices = treatments.encode(trial.labels, choices, True)
    received = np.asarray(given).reshape(len(trial.y), -1)
    rows = np.arange(len(trial.y))

    def chances(policy: Any, name: str, closed: bool) -> np.ndarray:
        """For each flag, or for the arms together, the chance of each choice: rows by those."""
        chance = per_treatment(
            policy(trial.x) if callable(policy) else policy, len(rows), choices, name
        )
        checks.within(chance, 0, 1, name, closed=closed)
        if choices.kind != "arms":
            return np.stack([1 - chance, chance], axis=2)
        most = 1 + 1e-6 * closed  # thirds add up to a little over 1 in float32
        checks.within(chance.sum(axis=1), 0, most, f"{name}, summed over the arms,", closed=closed)
        return np.column_stack([np.maximum(1 - chance.sum(axis=1), 0), chance])[:, None]

    of_policy = chances(
        received.mean(axis=0).squeeze() if propensity is None else propensity, "propensity", False
    )
    choice = received.astype(int)
    if choices.kind == "arms":
        choice = choice @ np.arange(1, choice.shape[1] + 1)[:, None]
    part, draw = np.asarray(jax.random.uniform(key, (2, len(rows))))
    side, population = np.divmod((2 * len(named) * part).astype(int), len(named))
    ratio = np.zeros(len(rows))
    largest = 0.0
    for k, policy in enumerate(named.values()):
        ratios = chances(policy, "A policy", True) / of_policy
        largest = max(largest, ratios.max(axis=2).prod(axis=1).max())
        chosen = np.take_along_axis(ratios, choice[:, :, None], 2)
        ratio += (population == k) * chosen.prod(axis=(1, 2))

    def table(which: int, labels: dict[Label, Given]) -> RawTable:
        kept = (draw * largest < ratio) & (side == which)
        picked = {
            name: Given(checks.flat(*label)[kept], label.name) for name, label in labels.items()
        }
        populations = Given(np.array([*named], object)[population[kept]], "the populations")
        return RawTable(Given(trial.x[kept], "x"), picked, populations, Given(None, "weight"))

    return build(
        {"outcomes": table(0, {"y": Given(trial.y, "y")}), "treatments": table(1, trial.labels)},
        encoding,
    )


def _from_frame(table: Any, outcome: str, treatment: Any, features: Any) -> _Trial:
    frame = required_frame(table, "trial")
    names = listed(treatment)
    require_columns([outcome, *names], frame.columns, "The trial")
    roles = Roles(None if features is None else listed(features), [], [], {outcome, *names})
    encoding = learn_encoding({"outcomes": frame}, roles, False)
    labels: dict[Label, Given] = {
        n: Given(read_labels(frame, n, f"Column {n!r}"), f"Column {n!r}") for n in names
    }
    y = read_numbers(frame, outcome, f"Column {outcome!r}")
    return _Trial(encoding.matrix(table, "the trial"), y, labels, encoding)


def _from_arrays(x: RowsLike, y: Any, t: Any, features: Any) -> _Trial:
    checks.same_rows({"x": x, "y": y, "t": t})
    frame = as_frame(x)
    encoding: Encoding
    if frame is not None and (features is not None or _needs_encoding(x)):
        encoding = learn_encoding(
            {"outcomes": frame}, Roles(features and listed(features), [], [], set()), False
        )
        x = encoding.matrix(x, "x")
    else:
        x = np.asarray(checks.matrix(x, "x"))
        encoding = Encoding(tuple(f"x{i}" for i in range(x.shape[1])), ())
    return _Trial(
        x, checks.numbers(checks.flat(y, "y"), "y"), treatment_columns(Given(t, "t")), encoding
    )


def _needs_encoding(frame: Any) -> bool:
    """A frame of plain numbers is an array, whose columns go by position."""
    try:
        checks.matrix(frame, "x")
    except ValueError:
        return True
    return False
