"""The engine of a table, and lazy results from it."""

import sys
from collections.abc import Callable
from typing import Any

from jaxuplift.engines.clusters import DaskTable, spark_table
from jaxuplift.engines.embedded import ArrowTable, PolarsTable, duckdb_table
from jaxuplift.engines.interface import LazyTable, Mapper

_ENGINES: dict[tuple[str, str], Callable[[Any], LazyTable]] = {
    ("pyarrow.dataset", "Dataset"): ArrowTable,
    ("polars", "LazyFrame"): PolarsTable,
    ("duckdb", "DuckDBPyRelation"): duckdb_table,
    ("dask.dataframe", "DataFrame"): DaskTable,
    ("pyspark.sql", "DataFrame"): spark_table,
}


def lazy_table(table: Any) -> LazyTable | None:
    """The table through its engine, if it is one that does not lie in memory."""
    for (module, name), engine in _ENGINES.items():
        if isinstance(table, getattr(sys.modules.get(module), name, ())):
            return engine(table)
    return None


def lazily(
    table: LazyTable, function: Mapper, columns: list[str], name: str, treatments: tuple[Any, ...]
) -> Any:
    """A function of these columns under this name, or under one for each of several treatments."""
    names = [name] if len(treatments) == 1 else [f"{name}_{treatment}" for treatment in treatments]
    present = {str(column).casefold() for column in table.columns}  # as SQL compares names
    taken = [name for name in names if name.casefold() in present]
    if taken:
        raise ValueError(f"The result needs the column name(s) {taken}. Rename the table's own.")
    # With no column at all, a batch would not know its length.
    return table.mapped(function, columns or table.columns[:1], names)
