"""Which columns of a table that is not loaded are read, and the part that each plays."""

from typing import Any

import narwhals as nw
import pyarrow.dataset as ds

from jaxuplift.data.encoding import require_columns
from jaxuplift.data.labels import name_key
from jaxuplift.engines.embedded import ArrowTable
from jaxuplift.engines.interface import LazyTable
from jaxuplift.engines.schema import from_pandas
from jaxuplift.reading.roles import Request
from jaxuplift.reading.unloaded.census import Plan
from jaxuplift.sources.passes import Passes


def planned(
    tables: dict[str, LazyTable | nw.DataFrame],
    request: Request,
    known: Any,
    bands: list[Any] | None,
) -> dict[str, tuple[Passes, Plan]]:
    """`known` is any encoding, and `bands` are the columns that tell a report's cells apart."""
    plans = {}
    columns = {name: table.columns for name, table in tables.items()}
    roles = request.roles
    for name, table in tables.items():
        chosen = columns[name]
        labels = request.labels[name]
        other = next(
            (c for n, c in columns.items() if n != name), chosen if bands is None else bands
        )
        if known is not None:
            shared = [*known.sources()]
        elif roles.features is not None:
            shared = roles.features
        else:  # with names that nearly match, which are refused later
            theirs = {*map(name_key, other)}
            shared = [c for c in chosen if name_key(c) in theirs]
        listed = [*shared, *(roles.features or []), *roles.extra, *roles.controls]
        if name == "outcomes" and known is None:
            require_columns(listed, chosen, name)
        measures = {*labels, request.weight}
        own = [c for c in roles.placing if c in chosen]  # a panel's strata may be in one table
        placing = [
            *own,
            *(c for c in [*(bands or []), request.tested] if c in chosen and c not in measures),
        ]
        plan = Plan(
            name,
            labels,
            placing=[*dict.fromkeys(placing)],
            required=[
                *own,
                *labels * (name == "treatments"),
                *[request.cluster] * (request.cluster is not None),
            ],
            features=[c for c in chosen if c in listed and c not in roles.reserved],
            weight=request.weight if request.weight in chosen else None,
            cluster=request.cluster,
            is_panel=request.is_panel,
        )
        if not all(isinstance(column, str) for column in plan.columns()):
            raise ValueError(f"The columns of {name} need names that are text.")
        plans[name] = Passes(name, _lazy(table, plan), plan.columns()), plan
    return plans


def _lazy(table: LazyTable | nw.DataFrame, plan: Plan) -> LazyTable:
    """A frame in memory beside a large one goes the same way, so that both are split alike."""
    if not isinstance(table, nw.DataFrame):
        return table
    selected = table.select(plan.columns())
    is_pandas = selected.implementation.is_pandas()
    arrow = (
        from_pandas(selected.to_native(), f"the {plan.table}") if is_pandas else selected.to_arrow()
    )
    return ArrowTable(ds.dataset(arrow))
