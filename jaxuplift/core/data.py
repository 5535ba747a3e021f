"""The two tables, and the labels that the minimax objective makes of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core import checks
from jaxuplift.core.encoding import (
    Encoding,
    column_names,
    distinct,
    fold_case,
    population_codes,
    treatment_indicator,
)
from jaxuplift.core.linalg import ratio
from jaxuplift.core.status import is_traced

TABLES = ("outcomes", "treatments")


class Table(NamedTuple):
    """The rows of one table. Every field that is present has one entry per row."""

    x: Array
    label: Array  # y, or t as 0/1
    population: Array  # 0 or 1
    weight: Array
    cluster: Array | None = None
    density_ratio: Array | None = None  # p(x) / p_k(x), from `reweight`
    mean: Array | None = None  # E[label | x], out of fold
    share: Array | None = None  # P(population 0 | x), out of fold
    gap: Array | None = None  # π_0(x) - π_1(x)

    @property
    def mass(self) -> Array:
        return self.weight if self.density_ratio is None else self.weight * self.density_ratio

    @property
    def sign(self) -> Array:
        """s: +1 for population 0 and -1 for population 1."""
        return (1 - 2 * self.population).astype(self.x.dtype)

    @property
    def residualized(self) -> bool:
        return self.mean is not None and self.share is not None

    def residuals(self) -> tuple[Array, Array, Array]:
        """The label and s, each less its mean given x, and v(x), the variance of s given x."""
        assert self.mean is not None
        assert self.share is not None
        centre = 2 * self.share - 1
        return self.label - self.mean, self.sign - centre, 1 - centre**2

    def lever(self) -> Array:
        """s̃·δ: how far the population moves the chance of treatment, so ỹ per unit of uplift."""
        assert self.gap is not None
        return self.residuals()[1] * self.gap / 2

    def population_weights(self) -> Array:
        return jnp.stack([jnp.sum(self.weight, where=self.population == k) for k in (0, 1)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class SeparateLabels:
    """An outcome table and a treatment table. Build it with `separate_labels` or `from_frames`."""

    outcomes: Table | None
    treatments: Table | None
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    clusters: int = dataclasses.field(default=0, metadata={"static": True})

    def __repr__(self) -> str:
        shapes = [f"{name} {np.shape(table.x)}" for name, table in self.tables().items()]
        return f"SeparateLabels({', '.join(shapes)}, populations {self.encoding.populations})"

    def tables(self) -> dict[str, Table]:
        """The tables that are present, by name."""
        return {name: getattr(self, name) for name in TABLES if getattr(self, name) is not None}

    def map(self, change: Callable[[str, Table], Table]) -> "SeparateLabels":
        changed: dict[str, Any] = {name: change(name, t) for name, t in self.tables().items()}
        return dataclasses.replace(self, **changed)

    def both(self) -> tuple[Table, Table]:
        if self.outcomes is None or self.treatments is None:
            raise ValueError("This needs both tables, but the data hold only one.")
        return self.outcomes, self.treatments


def minimax_label(name: str, table: Table) -> Array:
    """z for the outcome table and w for the treatment table, raw or residual."""
    if not table.residualized:
        return table.sign * (table.label if name == "outcomes" else 2 * table.label - 1)
    label, sign, variance = table.residuals()
    return (1 if name == "outcomes" else 2) * sign * label / variance


def population_scale(weights: Array, residualized: bool) -> Array:
    """What a sum over each population is multiplied by, to make a mean weighted by r."""
    total = jnp.broadcast_to(weights.sum(axis=-1, keepdims=True), weights.shape)
    return ratio(jnp.ones_like(weights), total if residualized else 2 * weights)


def check_data(data: Any) -> None:
    if not isinstance(data, SeparateLabels):
        raise ValueError(f"Expected data from separate_labels, not {type(data).__name__}.")


def check_complete(data: SeparateLabels, fewest: int = 1) -> None:
    """Refuse data that cannot be fitted on their own, as a batch or a subset may be."""
    check_data(data)
    for name, table in data.tables().items():
        if is_traced((table.weight, table.population)):
            continue
        counted = np.asarray(table.weight) > 0
        second = np.count_nonzero(counted & (np.asarray(table.population) == 1))
        sizes = np.count_nonzero(counted) - second, second
        for label, size in zip(data.encoding.populations, sizes, strict=True):
            if size < fewest:
                raise ValueError(
                    f"The sample of population {label!r} in {name} is empty or too small: it has "
                    f"{size} row(s) of positive weight, and needs {fewest}."
                )


def separate_labels(
    outcomes: Sequence[Any] | None = None,
    treatments: Sequence[Any] | None = None,
    *,
    treated: Any = None,
    clusters: Sequence[Any] | None = None,
    encoding: Encoding | None = None,
) -> SeparateLabels:
    """Check two tables of arrays and make them one pytree.

    Args:
        outcomes: `(x, y, population)` or `(x, y, population, weight)`. x is rows by columns.
        treatments: `(x, t, population)` or `(x, t, population, weight)`. Leave either table out
            for a batch, or for one party's side.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.
        clusters: a label per row for each table given, such as the store. Standard errors and
            folds then go by cluster, and a cluster may span the tables.
        encoding: the first data's `.encoding`, for a holdout, a batch or the other party. Such a
            table may hold only one population.

    Traced arrays are accepted; only their shapes are checked.

    >>> import jaxuplift as ju
    >>> x, population = [0.1, 0.2, 0.3, 0.4], ["a", "a", "b", "b"]
    >>> ju.separate_labels((x, [3, 5, 2, 2], population), (x, [1, 1, 0, 1], population))
    SeparateLabels(outcomes (4, 1), treatments (4, 1), populations ('a', 'b'))
    """
    tables = zip(TABLES, (outcomes, treatments), strict=True)
    given = {name: _arguments(name, table) for name, table in tables if table is not None}
    if not given:
        raise ValueError("Give outcomes, treatments or both.")
    if clusters is not None and len(clusters) != len(given):
        raise ValueError(f"clusters needs one array for each of the {len(given)} table(s).")
    for (name, arguments), cluster in zip(
        given.items(), (None, None) if clusters is None else clusters, strict=False
    ):
        checks.same_rows({**arguments, f"{name} clusters": cluster})

    if encoding is None:
        x = next(iter(next(iter(given.values())).values()))
        names = column_names(x)
        checks.refuse_past(checks.MAX_COLUMNS, columns := (*np.shape(x), 1)[1], "columns in x")
        encoding = Encoding(names or tuple(f"x{i}" for i in range(columns)), (), named=bool(names))
    return build(given, encoding, treated, clusters)


def build(
    given: dict[str, dict[str, Any]],
    encoding: Encoding,
    treated: Any,
    clusters: Sequence[Any] | None,
) -> SeparateLabels:
    """Make data of each table's x, label, population and weight, keyed by their names in messages.

    An encoding with no populations yet is a new one: it learns them, and the data must be complete.
    """
    if not isinstance(encoding, Encoding):
        raise ValueError("encoding must be the .encoding of earlier data or of a model.")
    first = not encoding.populations
    populations = dict(list(arguments.items())[2] for arguments in given.values())
    labels, codes = population_codes(populations, encoding.populations)
    treated = encoding.treated if treated is None else fold_case(treated)
    encoding = dataclasses.replace(encoding, populations=labels, treated=treated)
    count, cluster_codes = (0, [None, None]) if clusters is None else _cluster_codes(clusters)
    built = {
        name: _table(name, arguments, population, cluster, encoding, first)
        for (name, arguments), population, cluster in zip(
            given.items(), codes, cluster_codes, strict=False
        )
    }
    data = SeparateLabels(built.get("outcomes"), built.get("treatments"), encoding, count)
    if first:
        check_complete(data)
    return data


def _arguments(name: str, table: Any) -> dict[str, Any]:
    parts = ("x", "y" if name == "outcomes" else "t", "population", "weight")
    if not isinstance(table, tuple | list) or len(table) not in (3, 4):
        raise ValueError(
            f"{name} must be (x, {parts[1]}, population), with or without a weight after them. "
            "For data frames, see from_frames."
        )
    if np.shape(table[0])[:1] == (0,):
        raise ValueError(f"{name} is empty: it has 0 rows.")
    return {f"{name} {part}": v for part, v in zip(parts, (*table, None), strict=False)}


def _table(
    name: str,
    arguments: dict[str, Any],
    population: Array,
    cluster: Array | None,
    encoding: Encoding,
    first: bool,
) -> Table:
    (x_name, x), (label_name, label), _, (weight_name, weight) = arguments.items()
    x = checks.narrow(encoding.matrix(x, x_name), x_name)
    if name == "outcomes":
        label = checks.narrow(
            checks.numbers(checks.flat(label, label_name), label_name), label_name
        )
    else:
        label = treatment_indicator(label, encoding.treated, label_name, both=first)
    return Table(x, label, population, checks.weights(weight, len(x), weight_name), cluster)


def _cluster_codes(clusters: Sequence[Any]) -> tuple[int, list[Any]]:
    found = [distinct(checks.flat(labels, "clusters"), "clusters") for labels in clusters]
    # As text, store 12 is the same store in a table that read it as "12".
    position: dict[str, int] = {}
    codes = [
        np.array([position.setdefault(str(label), len(position)) for label in labels])[rows]
        for labels, rows in found
    ]
    if len(position) < 2:
        raise ValueError("clusters must hold at least two different labels.")
    return len(position), [checks.on_device(rows, np.int32) for rows in codes]
