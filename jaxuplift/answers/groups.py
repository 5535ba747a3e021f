"""Each outcome row's group, from a column's name, a function or labels."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import Label, distinct, positions, unused
from jaxuplift.data.tables import SeparateLabels

MAX_GROUPS = 1_000


class Groups(NamedTuple):
    name: str
    labels: list[Label]
    codes: np.ndarray

    def among(self, labels: list[Label]) -> np.ndarray:
        """The codes, as positions among other labels, or -1."""
        return self.codes if labels == self.labels else positions(self.labels, labels)[self.codes]


def groups_of(data: SeparateLabels, by: Any) -> Groups:
    x = np.asarray(data.outcome_table().x)
    strata = data.encoding.effective_strata()
    if isinstance(by, str | int) and by == data.encoding.region:
        codes = np.asarray(data.outcome_table().population)
        groups = Groups(str(by), [*data.encoding.populations], codes)
    elif isinstance(by, str) and by in (names := [stratum.name for stratum in strata]):
        codes = np.asarray(data.table_of("outcomes").strata)[:, names.index(by)]
        groups = Groups(by, [*strata[names.index(by)].levels], codes)
    elif isinstance(by, str):
        groups = Groups(by, *_by_column(data, x, by))
    else:
        groups = Groups("group", *_labelled(x, by(x) if callable(by) else by))
    if not data.encoding.is_panel:  # where only the tested groups count
        checks.refuse_past(MAX_GROUPS, len(groups.labels), "groups")
    return groups


def _labelled(x: Any, labels: Any) -> tuple[list[Label], np.ndarray]:
    checks.same_rows({"the table": x, "by": labels})
    return distinct(checks.flat(labels, "by"), "by")


def _by_column(data: SeparateLabels, x: np.ndarray, name: str) -> tuple[list[Label], np.ndarray]:
    encoding = data.encoding
    columns, levels = encoding.columns_of(name), encoding.levels()
    if columns[0] in levels and encoding.sources()[columns[0]] == name:
        flags = x[:, columns]
        labels: list[Label] = [levels[i] for i in columns]
        labels.append(unused("unknown", labels))
        return labels, np.where(flags.any(axis=1), flags.argmax(axis=1), len(columns))
    values, codes = np.unique(x[:, columns[0]], return_inverse=True)
    labels = [encoding.label_at(columns[0], value) for value in values]
    empty = x[:, columns[1:]].any(axis=1)
    return [*labels, ""] if empty.any() else labels, np.where(empty, len(labels), codes)
