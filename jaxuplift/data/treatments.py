"""A treatment column as numbers: flags that may be given together, arms by label, or doses."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.checks import ColumnLike
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import Label, distinct, fold, label_key, label_of, positions, unique
from jaxuplift.numerics.linalg import as_diagonals, ratio
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values, xp

Known = TypeVar("Known", bound=Encoding)

_TREATED = {"1", "yes", "y", "t", "treated", "treatment"}
_UNTREATED = {"0", "-1", "no", "n", "f", "untreated", "control"}


def declared(encoding: Known, treated: Any, untreated: Any, dose: bool) -> Known:
    """The encoding, with what the caller says about the treatment's labels."""
    if dose not in (True, False):
        raise ValueError("dose must be True or False. It holds for every treatment column.")
    if dose and (treated is not None or untreated is not None):
        raise ValueError("A dose has no labels: give dose=, or treated= or untreated=, not both.")
    changes: dict[str, Any] = {}
    if dose:
        changes["kind"] = "doses"
    if treated is not None and label_key(treated) != label_key(encoding.treated):
        changes |= {"treated": fold(label_of(treated)), "untreated": None}
    if untreated is not None:
        changes["untreated"] = fold(label_of(untreated))
        if treated is None and encoding.treated is None:
            changes["kind"] = "arms"
    return dataclasses.replace(encoding, **changes)


def encode(
    columns: Mapping[Label, tuple[Any, str]], encoding: Encoding, first: bool
) -> tuple[Array, Encoding]:
    """The labels, one per row or rows by treatments, and what the encoding learns from them.

    `columns` gives each treatment column's values and its name in messages. The `first` data name
    the treatments, and later data are held to those.
    """
    checks.refuse_past(checks.MAX_TREATMENTS, len(columns), "treatments")
    if encoding.kind == "arms":
        if len(columns) > 1:
            raise ValueError("untreated= takes one column of labels. Leave it out for flags.")
        labels, encoding = _arms(*next(iter(columns.values())), encoding, first)
    else:
        names = tuple(columns) if first else _in_known_order(tuple(columns), encoding)
        encoding = dataclasses.replace(encoding, treatments=names)
        labels = []
        for values, name in map(columns.get, names if len(names) > 1 else columns):  # type: ignore[misc]
            if encoding.kind == "doses":
                labels.append(_dose(values, name, first))
            else:
                encoding = _with_untreated(values, name, encoding)
                labels.append(treatment_indicator(values, encoding.treated, name, both=first))
    module = jnp if is_traced(labels) else np
    return checks.on_device(labels[0] if len(labels) == 1 else module.stack(labels, 1)), encoding


def _in_known_order(names: tuple[Label, ...], encoding: Encoding) -> tuple[Label, ...]:
    known = encoding.treatments
    if known == Encoding.treatments:  # the first data had no treatment table
        return names
    if len(names) != len(known) or (len(known) > 1 and set(names) != set(known)):
        raise ValueError(f"The treatments are {list(names)}, but the encoding has {list(known)}.")
    return known


def _dose(values: ColumnLike, name: str, first: bool) -> Any:
    dose = checks.numbers(checks.flat(values, name), name)
    if first and not is_traced(dose) and np.ptp(dose) == 0:
        raise ValueError(f"The uplift is not identified: {name} is {dose[0]:g} for everybody.")
    return dose


def _arms(values: Any, name: str, encoding: Encoding, first: bool) -> tuple[list[Any], Encoding]:
    values = checks.flat(values, name)
    learned = not first and encoding.treatments != Encoding.treatments
    if is_traced(values):
        if not learned:
            raise ValueError("Traced arms need encoding=, which knows their labels.")
        return [jnp.asarray(values == arm, float) for arm in encoding.treatments], encoding
    labels, codes = distinct(values, name)
    if not learned:
        arms = unique(v for v in labels if label_key(v) != label_key(encoding.untreated))
        if len(arms) == len(unique(labels)):
            raise ValueError(
                f"{name} has the labels {checks.show(labels, 12)}, and untreated="
                f"{encoding.untreated!r} is none of them."
            )
        if not arms:
            raise ValueError(f"The uplift is not identified: nobody is treated in {name}.")
        checks.refuse_past(checks.MAX_TREATMENTS, len(arms), f"arms in {name} (for amounts, dose=)")
        encoding = dataclasses.replace(encoding, treatments=tuple(arms))
    arm = positions(labels, (*encoding.treatments, encoding.untreated or ""))
    _refuse_new([v for v, i in zip(labels, arm, strict=True) if i < 0], name, encoding)
    return [arm[codes] == i for i in range(len(encoding.treatments))], encoding


def _with_untreated(values: ColumnLike, name: str, encoding: Encoding) -> Encoding:
    """Learn the label beside a named treated one, so that a third cannot pass for it later."""
    if encoding.treated is None or is_traced(values):
        return encoding
    labels, _ = distinct(checks.flat(values, name), name)
    others = unique(v for v in labels if label_key(v) != label_key(encoding.treated))
    if encoding.untreated is not None:
        known = _meaning(encoding.untreated)
        _refuse_new([v for v in others if _meaning(v) != known], name, encoding)
    elif len(others) == 1:
        return dataclasses.replace(encoding, untreated=fold(others[0]))
    return encoding


def _refuse_new(labels: list[Label], name: str, encoding: Encoding) -> None:
    if labels:
        known = encoding.treatments if encoding.kind == "arms" else (encoding.treated,)
        raise ValueError(
            f"{name} has the new label(s) {checks.show(labels)}. The treated are "
            f"{checks.show(known, 10)} and the untreated {encoding.untreated!r}."
        )


def _meaning(label: Any) -> str:
    key = label_key(label)
    return "1" if key in _TREATED else "0" if key in _UNTREATED else key


def treatment_indicator(
    values: ColumnLike, treated: Label | None, name: str, *, both: bool = False
) -> Any:
    """Treatments as 0/1, from 0/1, ±1, booleans, yes/no, or two labels with `treated` named.

    With `both`, a column in which nobody or everybody is treated is refused.
    """
    values = checks.flat(values, name)
    if is_traced(values):
        if treated is not None:
            return jnp.asarray(values == float(treated), float)
        values = jnp.asarray(values, float)
        return jnp.where(values.min() < -0.5, (values + 1) / 2, values)
    labels, codes = distinct(values, name)
    words = [label_key(label) for label in labels]
    if treated is None:
        is_treated = [word in _TREATED for word in words]
        understood = set(words) <= _TREATED | _UNTREATED and not {"0", "-1"} <= set(words)
    else:
        is_treated = [word == label_key(treated) for word in words]
        understood = len(set(words) - {label_key(treated)}) <= 1
    if not understood:
        remedy = (
            "For amounts, such as impressions, pass dose=True. For arms, name the label of no "
            "treatment as untreated=, and leave out treated=."
            if len(set(words)) > 2
            else "Use 0/1, ±1, booleans or yes/no, or name the treated label as treated=."
        )
        now = "" if treated is None else f" (treated= is {treated!r} now)"
        raise ValueError(f"{name} has the labels {checks.show(labels)}{now}. {remedy}")
    if both and len(set(is_treated)) == 1:
        raise ValueError(
            f"The uplift is not identified: {'everybody' if is_treated[0] else 'nobody'} is "
            f"treated. {name} has only the label(s) {checks.show(labels)}."
        )
    return np.array(is_treated, jnp.result_type(float))[codes]


def check_comparable(model: Encoding, data: Encoding) -> None:
    """`check_same_treatments`, for a model that may be scored on another campaign's labels."""
    if len(model.treatments) > 1 or len(data.treatments) > 1:
        check_same_treatments(model, data)


def check_same_treatments(first: Encoding, second: Encoding) -> None:
    """Refuse to combine things that disagree on what the treatments are, or on who is treated."""

    def described(encoding: Encoding) -> tuple[Any, ...]:
        names = encoding.treatments
        if len(names) > 1:
            return encoding.kind, *map(label_key, names)
        treated = names[0] if encoding.kind == "arms" else encoding.treated
        return encoding.kind == "doses", _meaning(1 if treated is None else treated)

    untreated = {_meaning(e.untreated) for e in (first, second) if e.untreated is not None}
    if described(first) != described(second) or len(untreated) > 1:
        listed = " against ".join(
            f"{e.kind} {checks.show(e.treatments)} "
            f"(treated {e.treated!r}, untreated {e.untreated!r})"
            for e in (first, second)
        )
        raise ValueError(f"The encodings differ in their treatments: {listed}.")


def cell_covariances(rate: Values, variance: Values, people: Values, exclusive: bool) -> Values:
    """The rates of arms, which exclude one another, have a covariance of -π_a·π_b / people."""
    root = exclusive * xp.clip(rate, 0, 1) * xp.sqrt(ratio(1.0, people))[:, None]
    of_cell = variance + root**2
    # A pooled variance may be too small for that, and the matrix must stay positive.
    root = root / xp.sqrt(xp.maximum(xp.sum(ratio(root**2, of_cell), axis=1, keepdims=True), 1))
    return as_diagonals(of_cell) - root[:, :, None] * root[:, None]
