"""Each outcome row's group, from a column's name, a function or labels."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import Label, distinct, positions, unused
from jaxuplift.data.tables import Table

MAX_GROUPS = 1_000


class Groups(NamedTuple):
    name: str
    labels: list[Label]
    codes: np.ndarray

    def among(self, labels: list[Label]) -> np.ndarray:
        """The codes, as positions among other labels, or -1."""
        return self.codes if labels == self.labels else positions(self.labels, labels)[self.codes]


def groups_of(outcomes: Table, encoding: Encoding, by: Any) -> Groups:
    x = np.asarray(outcomes.x)
    if isinstance(by, str | int) and by == encoding.region:
        return Groups(str(by), [*encoding.populations], np.asarray(outcomes.population))
    if not isinstance(by, str):
        return Groups("group", *_labelled(x, by(x) if callable(by) else by))
    for j, stratum in enumerate(encoding.effective_strata()):
        if stratum.name == by:
            return Groups(by, [*stratum.levels], np.asarray(outcomes.strata)[:, j])
    return Groups(by, *_by_column(encoding, x, by))


def present_groups(codes: np.ndarray) -> np.ndarray:
    present = np.unique(codes)
    checks.refuse_past(MAX_GROUPS, len(present), "groups")
    return present


def _labelled(x: RowsLike, labels: Any) -> tuple[list[Label], np.ndarray]:
    checks.same_rows({"the table": x, "by": labels})
    return distinct(checks.flat(labels, "by"), "by")


def _by_column(encoding: Encoding, x: np.ndarray, name: str) -> tuple[list[Label], np.ndarray]:
    columns = encoding.columns_of(name)
    levels = encoding.levels()
    if columns[0] in levels and encoding.sources()[columns[0]] == name:
        flags = x[:, columns]
        labels: list[Label] = [levels[i] for i in columns]
        labels.append(unused("unknown", labels))
        return labels, np.where(flags.any(axis=1), flags.argmax(axis=1), len(columns))
    values, codes = np.unique(x[:, columns[0]], return_inverse=True)
    labels = [encoding.label_at(columns[0], value) for value in values]
    empty = x[:, columns[1:]].any(axis=1)
    return [*labels, ""] if empty.any() else labels, np.where(empty, len(labels), codes)
