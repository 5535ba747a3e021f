"""Moments of more rows than one machine holds: from a stream, and over devices and processes."""

import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxuplift.core.bases import Basis, as_pytree
from jaxuplift.core.data import SeparateLabels, check_data
from jaxuplift.core.moments import Moments, from_sums, merge, moments, table_sums
from jaxuplift.core.progress import progress_bar
from jaxuplift.core.sampling import pad, round_size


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
            check_data(batch)
            for name, table in batch.tables().items():
                capacity[name] = max(capacity[name], round_size(len(table.x)))
                bar.update(len(table.x))
            more = moments(batch.map(lambda name, t: pad(t, capacity[name])), basis, critic)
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
    check_data(data)
    basis, critic = as_pytree(basis), None if critic is None else as_pytree(critic)
    mesh, local = Mesh(np.array(jax.devices()), ("rows",)), jax.local_device_count()
    on_host = jax.device_get((basis, critic))
    if jax.process_count() > 1:
        _check_processes_agree(data, on_host)
    sharding, sums = NamedSharding(mesh, PartitionSpec("rows")), {}
    for name, table in data.tables().items():
        each = int(np.max(multihost_utils.process_allgather(np.int32(-(-len(table.x) // local)))))
        rows = jax.tree.map(
            lambda field: jax.make_array_from_process_local_data(sharding, np.asarray(field)),
            pad(table._replace(cluster=None), each * local),
        )
        summed = _summer(mesh, name)(rows, *on_host)
        sums[name] = jax.tree.map(
            lambda s: jax.device_put(np.asarray(s.addressable_data(0))), summed
        )
    return from_sums(sums, data, basis, critic)


@cache
def _summer(mesh: Mesh, name: str) -> Any:
    def summed(*arguments: Any) -> Any:
        return jax.lax.psum(table_sums(name, *arguments), "rows")

    whole = PartitionSpec()
    specs = PartitionSpec("rows"), whole, whole
    return jax.jit(
        jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    )


def _check_processes_agree(data: SeparateLabels, bases: Any) -> None:
    layout = {name: (t.residualized, t.density_ratio is None) for name, t in data.tables().items()}
    described = repr((layout, data.encoding.layout(), data.encoding.populations)).encode()
    content = described + b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(bases))
    if len(set(multihost_utils.process_allgather(np.uint32(zlib.crc32(content))).flat)) > 1:
        raise ValueError(
            "Every process needs the same tables, basis and encoding, but they differ."
        )
