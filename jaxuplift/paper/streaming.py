"""Moments of more rows than one machine holds: from a stream, and over devices and processes."""

import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxuplift.data.progress import progress_bar
from jaxuplift.data.sampling import pad
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.models.bases import Basis
from jaxuplift.numerics.blocks import round_size
from jaxuplift.numerics.tracing import host_only, is_traced
from jaxuplift.paper.merging import merge
from jaxuplift.paper.moments import Moments, as_bases, moments_of, table_sums
from jaxuplift.paper.signals import Layout, residualized, sources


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

    >>> model = ju.fit_minimax(ju.stream_moments(ju.split(key, data), ju.LinearBasis()))
    """
    total, capacity = start, {"outcomes": 0, "treatments": 0}
    with progress_bar(progress, "moments", unit=" rows", unit_scale=True) as bar:
        for batch in batches:
            rows, layout = sources(batch)
            for name, source in rows.items():
                capacity[name] = max(capacity[name], round_size(len(source.x)))
                bar.update(len(source.x))
                rows[name] = source if is_traced(source) else pad(source, capacity[name])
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

    >>> ju.sharded_moments(data, ju.LinearBasis()).b.shape
    (5,)
    """
    host_only("sharded_moments", data, basis, critic)
    (found, layout), (basis, critic) = sources(data), as_bases(basis, critic)
    mesh, local = Mesh(np.array(jax.devices()), ("rows",)), jax.local_device_count()
    on_host = jax.device_get((basis, critic))
    if jax.process_count() > 1:
        _check_processes_agree(data, on_host)
    sharding, sums = NamedSharding(mesh, PartitionSpec("rows")), {}
    for name, source in found.items():
        own = np.int32(-(-len(source.x) // local))
        each = int(np.max(multihost_utils.process_allgather(own)))
        rows = jax.tree.map(
            lambda field: jax.make_array_from_process_local_data(sharding, np.asarray(field)),
            pad(source._replace(cluster=None), each * local),
        )
        summed = _summer(mesh, name, layout)(rows, *on_host)
        sums[name] = jax.tree.map(
            lambda s: jax.device_put(np.asarray(s.addressable_data(0))), summed
        )
    return Moments(
        sums, optax.tree.zeros_like(sums), basis, critic, data.encoding, residualized(data)
    )


@cache
def _summer(mesh: Mesh, name: str, layout: Layout) -> Any:
    def summed(source: Any, *bases: Any) -> Any:
        return jax.lax.psum(table_sums(name, source, layout, *bases), "rows")

    whole = PartitionSpec()
    specs = PartitionSpec("rows"), whole, whole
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
