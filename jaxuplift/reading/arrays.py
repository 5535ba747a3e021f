"""Arrays as data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.encoding import Encoding, column_names
from jaxuplift.data.labels import Label
from jaxuplift.data.tables import TABLES, SeparateLabels
from jaxuplift.data.treatments import declared
from jaxuplift.reading.building import RawTable, build, check_encoding, with_assignment
from jaxuplift.reading.matching import matched
from jaxuplift.reading.populations import Given
from jaxuplift.reading.strata import with_strata
from jaxuplift.stages.rates.result import Rates


def separate_labels(
    outcomes: Sequence[Any] | None = None,
    treatments: Sequence[Any] | Rates | None = None,
    *,
    treated: Label | None = None,
    untreated: Label | None = None,
    dose: bool = False,
    clusters: Sequence[Any] | None = None,
    strata: Sequence[Any] | None = None,
    assigned: str = "populations",
    encoding: Encoding | None = None,
) -> SeparateLabels:
    """Check two tables of arrays and make them one pytree.

    Traced arrays are accepted; only their shapes are checked. If the populations are traced and
    more than two, pass `encoding=`.

    Arrays may be lists, NumPy or JAX arrays, or Series with equal indexes. They may hold no NaN.
    They are stored at JAX's precision, and a column that float32 would blur is refused.

    Args:
        outcomes: `(x, y, population)` or `(x, y, population, weight)`. x is rows by columns.
        treatments: `(x, t, population)` or `(x, t, population, weight)`, where t may be rows by
            treatments; or the result of `fit_rates`. Leave either side out for a batch, or for
            one party's table.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.
        untreated: the label of no treatment. Every other label is then an arm.
        dose: t is an amount, and the uplift is per unit of it.
        clusters: a label per row for each table given, such as the store. Standard errors and
            folds then go by cluster, and a cluster may span the tables.
        strata: for each table given, a label per row, such as the court, or rows by several such
            columns. Populations are compared only within them.
        assigned: "rows" if each person was put into a population by lot. The populations then have
            no effects of their own, so the intervals need not allow for any.
        encoding: the first data's `.encoding`, for a holdout, a batch or the other party. Such a
            table may hold only one population.

    Returns:
        The data, for `fit` and the answers.

    >>> x, population = [0.1, 0.2, 0.3, 0.4], ["a", "a", "b", "b"]
    >>> ju.separate_labels((x, [3, 5, 2, 2], population), (x, [1, 1, 0, 1], population))
    SeparateLabels(outcomes (4, 1), treatments (4, 1), populations ('a', 'b'))
    """
    rates = treatments if isinstance(treatments, Rates) else None
    tables = zip(TABLES, (outcomes, None if rates else treatments), strict=True)
    given = {name: table for name, table in tables if table is not None}
    if not given:
        raise ValueError("Give outcomes, treatments or both. Fitted rates need the outcomes.")
    for name, arrays in {"clusters": clusters, "strata": strata}.items():
        if arrays is not None and len(arrays) != len(given):
            raise ValueError(f"{name} needs one array for each of the {len(given)} table(s).")
    raw = {
        name: _raw_table(name, table, None if clusters is None else clusters[i])
        for i, (name, table) in enumerate(given.items())
    }
    whole = encoding is None
    if encoding is None:
        encoding = rates.encoding if rates else _new_encoding(next(iter(raw.values())).x.values)
    check_encoding(encoding)
    if encoding.control_names or encoding.shared_names is not None:
        raise ValueError("This encoding has controls or extra features, so use from_frames.")
    if encoding.is_panel:
        raise ValueError("This encoding is a panel's, so use from_frames.")
    encoding = encoding if rates else declared(encoding, treated, untreated, dose)
    if strata is not None:
        raw, encoding = _with_strata(raw, strata, encoding)
    elif encoding.strata:
        raise ValueError("The encoding or the rates have strata, so pass strata= here too.")
    raw = {n: t._replace(x=Given(encoding.matrix(*t.x), t.x.name)) for n, t in raw.items()}
    data = matched(build(raw, encoding, rates), raw.get("outcomes"), whole)
    return with_assignment(data, assigned)


def _with_strata(
    raw: dict[str, RawTable], strata: Sequence[Any], encoding: Encoding
) -> tuple[dict[str, RawTable], Encoding]:
    """Named columns are matched by name, and others by position."""
    strata_of = {}
    for (name, table), values in zip(raw.items(), strata, strict=True):
        called = f"{name} strata"
        checks.same_rows({table.population.name: table.population.values, called: values})
        columns = _named_columns(Given(values, called), "s")
        known_names = [stratum.name for stratum in encoding.strata]
        if len(known_names) == len(columns) and (len(known_names) == 1 or not column_names(values)):
            columns = dict(zip(known_names, columns.values(), strict=True))
        if known_names and set(known_names) != set(columns):
            raise ValueError(
                f"{called} has the columns {list(columns)}, but {known_names} are needed."
            )
        encoding = encoding if known_names else with_strata(encoding, [*columns])
        strata_of[name] = table._replace(strata=tuple(columns[s.name] for s in encoding.strata))
    return strata_of, encoding


def _new_encoding(x: RowsLike) -> Encoding:
    names = column_names(x)
    columns = (*np.shape(x), 1)[1]
    checks.refuse_past(checks.MAX_COLUMNS, columns, "columns in x")
    return Encoding(names or tuple(f"x{i}" for i in range(columns)), (), named=bool(names))


def _raw_table(name: str, table: Any, cluster: Any) -> RawTable:
    letter = "y" if name == "outcomes" else "t"
    if not isinstance(table, tuple | list) or len(table) not in (3, 4):
        raise ValueError(
            f"{name} must be (x, {letter}, population), with or without a weight after them. "
            "For data frames and cells, see from_frames."
        )
    if np.shape(table[0])[:1] == (0,):
        raise ValueError(f"{name} is empty: it has 0 rows.")
    parts = zip((*table, None)[:4], ("x", letter, "population", "weight"), strict=True)
    x, label, population, weight = (Given(values, f"{name} {part}") for values, part in parts)
    clusters = Given(cluster, f"{name} clusters")
    checks.same_rows({part.name: part.values for part in (x, label, population, weight, clusters)})
    labels: dict[Label, Given] = {letter: label} if name == "outcomes" else treatment_columns(label)
    return RawTable(x, labels, population, weight, None if cluster is None else clusters)


def treatment_columns(label: Given) -> dict[Label, Given]:
    width = (*np.shape(label.values), 1, 1)[1]
    checks.refuse_past(checks.MAX_TREATMENTS, width, f"treatments in {label.name}")
    return _named_columns(label, "t")


def _named_columns(given: Given, letter: str) -> dict[Label, Given]:
    """One column by the letter, or several by their own names or as t0, t1 and so on."""
    values, called = given
    if np.ndim(values) != 2 or np.shape(values)[1] == 1:
        return {letter: given}
    names = column_names(values)
    if names:
        return {name: Given(values[name], f"{called}[{name!r}]") for name in names}
    columns = checks.as_array(values, called).T
    return {f"{letter}{j}": Given(column, f"{called}[:, {j}]") for j, column in enumerate(columns)}
