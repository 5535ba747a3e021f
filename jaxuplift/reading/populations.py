"""Population and cluster labels as codes that mean the same in both tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import (
    JOINT,
    Label,
    beyond,
    distinct,
    fold,
    iso_moment,
    label_key,
    label_of,
    positions,
    unique,
)
from jaxuplift.data.status import warn
from jaxuplift.numerics.tracing import is_traced

DROPPABLE = 0.05  # of a table's rows, whose populations the other table may lack
_MOST_OMITTED = 2 / 3  # a file leaves out under half of its own table's rows


class Given(NamedTuple):
    """What the user passed, and what to call it in a message."""

    values: Any
    name: str


class _Labelled(NamedTuple):
    name: str
    labels: list[Label]
    codes: np.ndarray

    def among(self, known: Sequence[Label]) -> np.ndarray:
        return positions(self.labels, known)[self.codes]


class Kind(NamedTuple):
    """What some labels are called, and how many there may be."""

    noun: str
    fewest: int
    most: int


POPULATIONS = Kind("population", 2, checks.MAX_POPULATIONS)


def label_codes(
    columns: Sequence[Given],
    known: tuple[Label, ...],
    kind: Kind,
    *,
    of_cells: bool,
    of_report: bool,
    may_lack: bool = False,
) -> tuple[tuple[Label, ...], list[Any]]:
    """The labels, and each table's rows as positions among them, or -1 if dropped.

    A report `of_cells` may lack populations, whose rows then simply have no treatment data. The
    last column is `of_report` if that is given itself, and not as fitted rates. The `known`
    labels `may_lack` those of small groups, which a file has left out.
    """
    arrays = [checks.flat(*column) for column in columns]
    if is_traced(arrays):
        return known or (0, 1), _traced_codes(arrays, known)
    tables = [_Labelled(c.name, *distinct(a, c.name)) for c, a in zip(columns, arrays, strict=True)]
    for table in tables:
        checks.refuse_past(kind.most, len(table.labels), f"{kind.noun}s in {table.name}")
    labels = known or _common(tables[-1:] if of_cells else tables)
    codes = [table.among(labels) for table in tables]
    lacking = max(np.mean(rows < 0) for rows in codes)
    extra = unique(label for table in tables for label in beyond(table.labels, labels))
    # Where each side has labels that the other lacks, they are more likely spelled differently.
    suppressed = of_cells and len(np.unique(codes[0][codes[0] >= 0])) == len(labels)
    suppressed = suppressed or (may_lack and bool(lacking < _MOST_OMITTED))
    if len(labels) < kind.fewest or (
        extra and not suppressed and (len(labels) == 2 or lacking >= DROPPABLE)
    ):
        listed = "; ".join(f"{table.name} has {checks.show(table.labels)}" for table in tables)
        wanted = (
            f"the {kind.noun}s {checks.show(known)}"
            if known
            else f"the same {kind.noun}s" + ", two or more" * (kind.fewest == 2)
        )
        unmatched = f" Without a match: {checks.show(extra, 20)}." if extra else ""
        remedy = " If a report omits rows with no delivery, pass unlisted=0 to cells." * of_cells
        raise ValueError(f"Each table needs {wanted}, but {listed}.{unmatched}{remedy}")
    if of_cells:  # the outcome rows that have no cell are told of once they are matched
        extra = beyond(tables[-1].labels, labels) if of_report else []
        lacking = np.mean(codes[-1] < 0)
    if extra:
        warn(
            f"The {kind.noun}(s) {checks.show(extra, 20)} are on one side only, so their rows are "
            f"dropped: at most {lacking:.1%} of a table. If they are spelled differently on the "
            "other, spell them alike. Otherwise remove them."
        )
    return labels, codes


def spelled_once(labels: list[Label]) -> list[Label]:
    return [*labels] if len(labels) == 2 else unique(labels)  # a lone "a" and "A" are to differ


def _common(tables: Sequence[_Labelled]) -> tuple[Label, ...]:
    labels = spelled_once(tables[0].labels)
    matched = positions(tables[-1].labels, labels)
    return tuple(labels[i] for i in np.unique(matched[matched >= 0]))


def _traced_codes(arrays: list[Any], known: tuple[Label, ...]) -> list[Any]:
    """Traced labels cannot be counted, so without an encoding there are taken to be two."""
    if any(isinstance(label, str) for label in known):
        raise ValueError(f"Traced populations must be numbers, unlike {checks.show(known)}.")
    everyone = jnp.concatenate(arrays)
    labels = jnp.asarray(known or (everyone.min(), everyone.max()))
    matches = [
        jnp.minimum(jnp.searchsorted(labels, a), len(labels) - 1).astype(jnp.int32) for a in arrays
    ]
    return [jnp.where(labels[i] == a, i, -1) for i, a in zip(matches, arrays, strict=True)]


def cluster_codes(columns: Sequence[Given]) -> tuple[int, list[np.ndarray]]:
    """How many clusters the tables hold between them, and each table's rows as positions."""
    coded = [distinct(checks.flat(*column), column.name) for column in columns]
    position: dict[str, int] = {}
    codes = [
        np.array([position.setdefault(label_key(v), len(position)) for v in labels], np.int32)[rows]
        for labels, rows in coded
    ]
    if len(position) < 2:
        raise ValueError("clusters must hold at least two different labels.")
    return len(position), codes


def are_nested(populations: Sequence[Any], clusters: Sequence[np.ndarray]) -> bool:
    """Whether each population, or each level of any other codes, lies within one cluster."""
    if is_traced(populations):
        return False
    population = np.concatenate(populations)
    cluster = np.concatenate(clusters)
    population, cluster = population[population >= 0], cluster[population >= 0]
    home = np.zeros(population.max() + 1, cluster.dtype)
    home[population] = cluster
    return bool(np.all(home[population] == cluster))


def joint_name(columns: Sequence[Any]) -> Any:
    return columns[0] if len(columns) == 1 else JOINT.join(map(str, columns))


def with_joint_labels(frame: nw.DataFrame, columns: Sequence[Any]) -> nw.DataFrame:
    """The frame with one column for these, such as "3 / 1931". It is empty where any of them is."""
    if len(columns) == 1:
        return frame
    seen: dict[tuple[Any, ...], int] = {}
    rows = zip(*(frame.get_column(column).to_list() for column in columns), strict=True)
    codes = [seen.setdefault(row, len(seen)) for row in rows]
    parts = ([_joint_part(value) for value in row] for row in seen)
    labels = np.array([JOINT.join(pieces) if all(pieces) else None for pieces in parts], object)[
        codes
    ]
    joint = nw.new_series(joint_name(columns), labels.tolist(), backend=frame.implementation)
    return frame.with_columns(joint)


def _joint_part(value: Any) -> str:
    """Spelled as every type of it would be. Text keeps its case, which does not count later."""
    text = str(label_of(value))
    moment = iso_moment(text)
    if moment is not None:
        return moment.isoformat().removesuffix("T00:00:00")
    key = label_key(text)
    return (text if key == fold(text) else key).replace("/", "//")
