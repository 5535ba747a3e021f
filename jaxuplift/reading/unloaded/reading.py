"""`from_frames` for tables that are not loaded: a census and a sample of each, read as frames."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import label_of
from jaxuplift.data.source import WeightSums
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import pick, put
from jaxuplift.reading.unloaded.batches import Clusters, Reader, identities, parts_of, sum_batches
from jaxuplift.reading.unloaded.census import Census, Plan, census
from jaxuplift.reading.unloaded.sampling import Sample, draw
from jaxuplift.reading.unloaded.witnesses import Drawn
from jaxuplift.sources.passes import ArrowRows, Passes
from jaxuplift.sources.unloaded import LargeData, Stream
from jaxuplift.sources.words import label_words, mixed, uniform, words_of

_WEIGHT = "(sampling weight)"


class _Scanned(NamedTuple):
    passes: Passes
    census: Census
    sample: Sample

    def rows(self, drawn: Drawn) -> ArrowRows:
        return ArrowRows(
            drawn.table, drawn.facts["position"], "the sample", self.passes.are_distinct
        )


def large_data(
    tables: dict[str, tuple[Passes, Plan]], read: Callable[..., SeparateLabels], encoding: Encoding
) -> LargeData:
    """`read` is `from_frames` for a frame of each table, a weight column and an encoding."""
    scanned = {}
    for name, (passes, plan) in tables.items():
        counted, passes = passes.first(functools.partial(census, plan))
        sample = draw(passes, counted)
        if not passes.filters:  # or else they have chosen the rows by the whole table's identities
            passes = dataclasses.replace(passes, are_distinct=sample.are_distinct)
        scanned[name] = _Scanned(passes, counted, sample)
    data = _read_samples(scanned, read, encoding)
    clusters = None
    sampled = {name: scan for name, scan in scanned.items() if not scan.sample.is_whole}
    if sampled and data.clusters:
        data, clusters = _with_clusters(data, scanned)
    streams = {}
    for name, scan in sampled.items():
        data, streams[name] = _streamed(data, name, scan, clusters)
    whole = [scan.passes for scan in scanned.values() if scan.sample.is_whole]
    tables = {name: (scan.passes, scan.census.plan) for name, scan in scanned.items()}

    def verify() -> None:
        for passes in whole:
            passes.total(lambda _: None)

    def part(seed: int, share: float, of_clusters: Any, is_held: bool) -> LargeData:
        scan = dict(tables)
        for name, (passes, plan) in tables.items():
            if name == "outcomes" or not plan.is_panel:
                keeps = _Part(seed, share, is_held, plan, clusters, of_clusters)
                scan[name] = dataclasses.replace(passes, filters=(*passes.filters, keeps)), plan
        return large_data(scan, read, data.encoding)

    def parts(*chosen: Any) -> tuple[LargeData, LargeData]:
        return part(*chosen, is_held=False), part(*chosen, is_held=True)  # type: ignore[misc]

    rows = {name: scan.passes.rows for name, scan in scanned.items()}
    return LargeData(data, rows, streams, verify, parts)


@dataclasses.dataclass(frozen=True)
class _Part:
    """A filter for the rows that are held out, or for the others."""

    seed: int
    share: float
    is_held: bool
    plan: Plan
    clusters: Clusters | None
    held_clusters: np.ndarray | None

    def __call__(self, rows: ArrowRows) -> np.ndarray:
        if self.clusters is None or self.held_clusters is None:
            held = uniform(mixed(rows.identity() + np.uint64(self.seed))) < self.share
        else:
            held = self.held_clusters[self.clusters.codes(self.plan, rows.table)]
        return held == self.is_held


def _read_samples(
    scanned: dict[str, _Scanned], read: Callable[..., SeparateLabels], encoding: Encoding
) -> SeparateLabels:
    frames = {}
    weight = next(
        (scan.census.plan.weight for scan in scanned.values() if scan.census.plan.weight), _WEIGHT
    )
    for name, scan in scanned.items():
        table = scan.sample.rows.table
        table = table.drop_columns([weight] * (weight in table.column_names))
        frames[name] = table.append_column(weight, pa.array(scan.sample.weight))
    try:
        return read(frames, weight, encoding)
    except ValueError as error:
        places = "".join(_rarest_values(scan, str(error)) for scan in scanned.values())
        raise ValueError(f"{error}{places}") from None


def _rarest_values(scanned: _Scanned, message: str) -> str:
    """Where the rarest value of a column is, if a refusal names the column and that value."""
    witnesses = scanned.sample.witnesses
    table = scanned.sample.rows.table
    said = ""
    for name in table.column_names:
        if repr(name) not in message or pa.types.is_nested(table[name].type):
            continue
        words, counts = np.unique(words_of(table[name]), return_counts=True)
        position = np.searchsorted(words, words_of(witnesses.table[name])).clip(max=len(words) - 1)
        row = int(counts[position].argmin())
        text = str(label_of(witnesses.table[name][row].as_py()))
        if text in message:
            source = witnesses.facts["source"][row]
            said += f" In the {scanned.census.plan.table}, {name!r} is {text!r} in {source}."
    return said


def _with_clusters(
    data: SeparateLabels, scanned: dict[str, _Scanned]
) -> tuple[SeparateLabels, Clusters]:
    """The sample with codes that a batch can work out on its own."""
    words = (
        label_words(scan.sample.rows.table[scan.census.plan.cluster]) for scan in scanned.values()
    )
    clusters = Clusters(np.unique(np.concatenate([*words])))
    codes = {
        n: clusters.codes(scan.census.plan, scan.sample.rows.table) for n, scan in scanned.items()
    }
    data = data.map(
        lambda name, table: (
            table._replace(cluster=checks.on_device(codes[name], np.int32))
            if name in codes
            else table
        )
    )
    return dataclasses.replace(data, clusters=clusters.size()), clusters


def _streamed(
    data: SeparateLabels, name: str, scanned: _Scanned, clusters: Clusters | None
) -> tuple[SeparateLabels, Stream]:
    table = jax.device_get(data.table_of(name))
    drawn = scanned.sample.rows
    weight = scanned.sample.weight
    enriched = scanned.sample.enriched
    keys = scanned.census.places.keys
    plan = scanned.census.plan
    place = np.searchsorted(keys, drawn.facts["place"])
    heaviest_last = np.argsort(weight)
    example = put(heaviest_last, place[heaviest_last], len(keys))
    by_place = pick(table._replace(x=table.x[:, :0], controls=None), example)
    unknown = {}
    if table.cell is not None and data.rates is not None and data.rates.support is not None:
        encoding = data.rates.encoding
        names = data.rates.encoding.sources()
        columns = [names[flags[0]] for flags in encoding.categories()]
        unknown = _unknown_levels(drawn.table.select(columns), table.cell >= 0)
    reader = Reader(plan, np.asarray(keys), by_place, clusters, data.nested, unknown)

    more = {
        "identity": jax.device_put(identities(scanned.rows(drawn), table.cluster, data.nested)),
        "copies": checks.on_device(np.where(weight > 0, ratio(weight, drawn.facts["weight"]), 1)),
    }
    data = data.with_fields(name, **more)
    batches: tuple[Table, ...] = ()
    if enriched is not None:
        rows = scanned.rows(enriched)
        batches = tuple(
            reader.batch(rows.part(piece), data.encoding, enriched.facts["weight"][piece])
            for piece in parts_of(rows, data.encoding)
        )
    run = functools.partial(sum_batches, scanned.passes, reader)
    weights = scanned.census.places.sums[:, :3].T * (by_place.weight > 0)
    return data, Stream(
        run,
        data.encoding,
        place,
        np.asarray(table.weight, float),
        np.asarray(example),
        WeightSums(*weights),
        batches,
    )


def _unknown_levels(table: "pa.Table", is_known: np.ndarray) -> dict[str, np.ndarray]:
    """Every level has witnesses, so those that no known row of the sample has are the unknown."""
    columns = {name: words_of(table[name]) for name in table.column_names}
    return {name: np.setdiff1d(words, words[is_known]) for name, words in columns.items()}
