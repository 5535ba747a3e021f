"""Moments of separate rows, added up: from parts, from a stream, and over devices and processes."""

import dataclasses
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxuplift.data import checks
from jaxuplift.data.encoding import check_agree
from jaxuplift.data.printing import progress_bar
from jaxuplift.data.sampling import pad
from jaxuplift.data.tables import TABLES, SeparateLabels
from jaxuplift.data.treatments import check_same_treatments
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.labels import Layout, label_shifts, labelled_tables, residualized
from jaxuplift.minimax.moments import Moments, as_bases, bare, moments_of
from jaxuplift.minimax.sums import Sums, table_sums
from jaxuplift.numerics.blocks import add_exactly, gathered, round_size
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.tracing import host_only, is_traced
from jaxuplift.numerics.values import PyTree


def merge(first: Moments, *others: Moments) -> Moments:
    """The moments of all the rows: of batches, of devices, or of two parties' tables.

    The bases and encodings must agree. Rounding errors are carried along, so float32 stays
    accurate over any number of merges.

    Args:
        first: moments.
        others: any more.

    Returns:
        `Moments`.

    >>> a, b = (ju.moments(part, ju.LinearBasis()) for part in ju.split(key, data))
    >>> bool(np.allclose(ju.merge(a, b).A, ju.moments(data, ju.LinearBasis()).A, atol=1e-5))
    True
    """
    for other in others:
        _check_mergeable(first, other)
        residualized = tuple(n for n in TABLES if n in first.residualized + other.residualized)
        first, other = _alike(first, other)
        sums, errors = _add(first.sums, first.errors, other.sums, other.errors)
        # The encoding that has seen more of the treatments knows more of their labels.
        encoding = max(first, other, key=_labels_seen).encoding
        first = dataclasses.replace(
            first,
            sums=sums,
            errors=errors,
            encoding=encoding,
            residualized=residualized,
            shifts=other.shifts | first.shifts,
        )
    return first


def _alike(first: Moments, second: Moments) -> tuple[Moments, Moments]:
    """Both about the same shifts. Beside an older file's sums, the others lose their totals."""
    sums = [*first.sums.values(), *second.sums.values()]
    if any(table.totals is None for table in sums):
        return _without_totals(first), _without_totals(second)
    shifts = second.shifts | first.shifts
    moved = _about(bare(second), shifts)
    return first, dataclasses.replace(
        second, sums=moved.sums, errors=moved.errors, shifts=moved.shifts
    )


@compiled()
def _about(moments: Moments, shifts: dict[str, Array]) -> Moments:
    return moments.about(shifts)


def _without_totals(moments: Moments) -> Moments:
    moments = moments.about({})
    sums, errors = (
        {name: table._replace(totals=None) for name, table in part.items()}
        for part in (moments.sums, moments.errors)
    )
    return dataclasses.replace(moments, sums=sums, errors=errors)


def _labels_seen(moments: Moments) -> tuple[bool, ...]:
    return "treatments" in moments.sums, moments.encoding.untreated is not None


@compiled()
def _add(sums: PyTree, errors: PyTree, more: PyTree, more_errors: PyTree) -> tuple[Any, Any]:
    total = {**sums, **more}
    error = {**errors, **more_errors}
    for name in sums.keys() & more.keys():
        carried = jax.tree.map(jnp.add, errors[name], more_errors[name])
        total[name], error[name] = add_exactly(sums[name], carried, more[name])
    return total, error


def _check_mergeable(first: Moments, second: Moments) -> None:
    if not isinstance(first, Moments) or not isinstance(second, Moments):
        raise ValueError("merge takes moments, one argument each.")
    check_agree(first.encoding, second.encoding, labels=True)
    if "treatments" in first.sums and "treatments" in second.sums:
        check_same_treatments(first.encoding, second.encoding)
    if first.groups != second.groups:
        raise ValueError("Only one of the moments to merge is of residualized data.")
    if not _same((first.basis, first.critic), (second.basis, second.critic)):
        raise ValueError("These moments come from different bases, so they cannot be merged.")
    if not _same(first.scales, second.scales):
        raise ValueError("These moments differ in their scales, or only one is a summary.")
    for name in first.sums.keys() & second.sums.keys():
        if (name in first.residualized) != (name in second.residualized):
            raise ValueError(f"The {name} are residualized in only one of the moments to merge.")


def _same(first: Any, second: Any) -> bool:
    """Equal in structure, and in value as far as the less precise of the two can tell."""

    def equal(a: Any, b: Any) -> bool:
        if np.shape(a) != np.shape(b):
            return False
        if a is b or is_traced((a, b)):
            return True
        single = np.float32 in (np.asarray(a).dtype, np.asarray(b).dtype)
        dtype = np.float32 if single else None
        return np.array_equal(np.asarray(a, dtype), np.asarray(b, dtype))

    ours, structure = jax.tree.flatten(first)
    theirs, other = jax.tree.flatten(second)
    return structure == other and all(map(equal, ours, theirs))  # type: ignore[operator]


def stream_moments(
    batches: Iterable[SeparateLabels],
    basis: Basis,
    critic: Basis | None = None,
    *,
    start: Moments | None = None,
    progress: bool = True,
) -> Moments:
    """The `moments` of every batch together, in constant memory.

    Build each batch with the first one's `encoding=`; it may hold either table or both. A batch
    no longer than an earlier one compiles nothing. `start` resumes from saved moments.

    Args:
        batches: an iterable of data.
        basis: φ, the features of the uplift f.
        critic: ψ, the features of the critic g. It defaults to the basis.
        start: moments to add the batches to.
        progress: whether a long run shows a progress bar.

    Returns:
        `Moments`.

    >>> model = ju.fit_minimax(ju.stream_moments(ju.split(key, data), ju.LinearBasis()))
    """
    total = start
    capacity = {"outcomes": 0, "treatments": 0}
    with progress_bar(progress, "moments", unit=" rows", unit_scale=True) as bar:
        for batch in batches:
            rows, layout = labelled_tables(batch)
            for name, table in rows.items():
                capacity[name] = max(capacity[name], round_size(len(table.x)))
                bar.update(len(table.x))
                rows[name] = table if is_traced(table) else pad(table, capacity[name])
            more = moments_of(batch, rows, layout, basis, critic)
            # Waiting for the last batch, and no longer, lets the reader work beside the kernel.
            total = more if total is None else merge(jax.block_until_ready(total), more)
    if total is None:
        raise ValueError("The stream held no batches.")
    return total


def sharded_moments(data: SeparateLabels, basis: Basis, critic: Basis | None = None) -> Moments:
    """`moments`, with the rows spread over every device that JAX has.

    After `jax.distributed.initialize`, each process calls this with its own rows, any number of
    them, and the same basis and encoding. Each gets the moments of all the rows.

    Args:
        data: the result of `separate_labels` or `from_frames`.
        basis: φ, the features of the uplift f.
        critic: ψ, the features of the critic g. It defaults to the basis.

    Returns:
        `Moments`.

    >>> ju.sharded_moments(data, ju.LinearBasis()).b.shape
    (5,)
    """
    host_only("sharded_moments", data, basis, critic)
    labelled, layout = labelled_tables(data)
    basis, critic = as_bases(basis, critic)
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    local = jax.local_device_count()
    on_host = jax.device_get((basis, critic))
    if jax.process_count() > 1:
        _check_processes_agree(data, on_host)
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    # Every process takes those of the first.
    shifts = multihost_utils.broadcast_one_to_all(
        jax.device_get(label_shifts(gathered(labelled), layout))
    )
    sums = {}
    for name, table in labelled.items():
        per_device = np.int32(-(-len(table.x) // local))
        each = int(np.max(multihost_utils.process_allgather(per_device)))
        rows = jax.tree.map(
            lambda field: jax.make_array_from_process_local_data(sharding, np.asarray(field)),
            pad(table._replace(cluster=None), each * local),
        )
        summed = _summer(mesh, name, layout)(rows, shifts.get(name), *on_host)
        sums[name] = jax.tree.map(
            lambda s: jax.device_put(np.asarray(s.addressable_data(0))), summed
        )
    return Moments(
        sums,
        optax.tree.zeros_like(sums),
        basis,
        critic,
        data.encoding,
        residualized(data),
        shifts=checks.tree_on_device(shifts),
    )


@cache
def _summer(mesh: Mesh, name: str, layout: Layout) -> Any:
    def summed(table: Any, shift: Array | None, *bases: Basis) -> Sums:
        return jax.lax.psum(table_sums(name, table, layout, shift, *bases), "rows")

    whole = PartitionSpec()
    specs = PartitionSpec("rows"), whole, whole, whole
    return jax.jit(
        jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    )


def _check_processes_agree(data: SeparateLabels, bases: Any) -> None:
    layout = {name: (t.residualized, t.density_ratio is None) for name, t in data.tables().items()}
    described = repr(
        (layout, data.encoding.layout(), data.encoding.populations, data.encoding.treatments)
    ).encode()
    content = described + b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(bases))
    if len(set(multihost_utils.process_allgather(np.uint32(zlib.crc32(content))).flat)) > 1:
        raise ValueError(
            "Every process needs the same tables, basis and encoding, but they differ."
        )
