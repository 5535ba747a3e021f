"""The engine of a table, and lazy results from it."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxuplift.engines.clusters import DaskTable, SparkTable
from jaxuplift.engines.embedded import ArrowTable, DuckDBTable, PolarsTable
from jaxuplift.engines.interface import LazyTable, Mapper

_ENGINES: dict[tuple[str, str], Callable[[Any], LazyTable]] = {
    ("pyarrow.dataset", "Dataset"): ArrowTable,
    ("polars", "LazyFrame"): PolarsTable,
    ("duckdb", "DuckDBPyRelation"): DuckDBTable,
    ("dask.dataframe", "DataFrame"): DaskTable,
    ("pyspark.sql", "DataFrame"): SparkTable,
}


def lazy_table(table: Any) -> LazyTable | None:
    """The table through its engine, if it is one that does not lie in memory."""
    for (module, name), engine in _ENGINES.items():
        if isinstance(table, getattr(sys.modules.get(module), name, ())):
            return engine(table)
    return None


def at_this_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, for a worker or a thread that does not share JAX's settings."""
    is_double = jax.config.read("jax_enable_x64")

    def run(*arguments: Any) -> Any:
        with jax.enable_x64(is_double):
            return function(*arguments)

    return run


def lazily(table: LazyTable, function: Mapper, name: str, treatments: tuple[Any, ...]) -> Any:
    """A column under this name, or one for each of several treatments."""
    names = [name] if len(treatments) == 1 else [f"{name}_{own}" for own in treatments]
    if taken := [name for name in names if name in table.columns]:
        raise ValueError(f"The result needs the column name(s) {taken}. Rename the table's own.")
    return table.mapped(at_this_precision(function), names)
