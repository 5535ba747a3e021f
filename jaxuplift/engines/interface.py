"""All that an engine has to do: sum a function over the batches, or map one over them.

Batches are Arrow tables, which every engine hands out. A sample is a sum too: of the rows that each
batch keeps. No engine is imported before a table of its own arrives.
"""

import dataclasses
import functools
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxuplift.engines.schema import with_plain_types
from jaxuplift.numerics.settings import callers_settings, under
from jaxuplift.numerics.threads import single_thread

if TYPE_CHECKING:
    import pyarrow as pa

# A batch is long enough for a pass's fixed costs not to count, and takes about 100 MB.
_BATCH_ROWS = 2**16
_BATCH_CELLS = 2**21

Tick = Callable[[int], Any]  # is told of rows that are done


class UnreadableError(ValueError):
    """The engine could not read a file of the table."""


class Origin(NamedTuple):
    """Where a batch lies in its table."""

    partition: int
    name: str  # of the file or the partition, for a message
    start: int = 0  # the batch's first row in the partition


Summand = Callable[[Any, Origin], Any]  # from a batch to a pytree of things that can be added
Mapper = Callable[[Any], np.ndarray]  # from a batch to its rows by new columns


class LazyTable(Protocol):
    @property
    def columns(self) -> list[Any]: ...

    def total(self, function: Summand, columns: list[str], tick: Tick, grows: bool = False) -> Any:
        """The sum of the function over the batches of these columns, or None if there is none.

        A sum that `grows` is the rows that the batches keep, and may take hundreds of megabytes.
        """

    def mapped(self, function: Mapper, columns: list[str], names: list[str]) -> Any:
        """The function of these columns, under these names, as a lazy result of the engine's."""


def batch_rows(columns: int) -> int:
    return min(_BATCH_ROWS, _BATCH_CELLS // max(columns, 1))


def added(*sums: Any) -> Any:
    present = [one for one in sums if one is not None]
    return jax.tree.map(lambda *leaves: functools.reduce(operator.add, leaves), *present or [None])


def batches(pieces: Iterable[Any], origin: Origin) -> Iterator[tuple[Any, Origin]]:
    """One partition as tables of one length and a shorter last one, from pieces of any length."""
    import pyarrow as pa

    waiting: list[Any] = []
    for piece in pieces:
        waiting.append(pa.table(piece))
        while sum(map(len, waiting)) >= (size := batch_rows(piece.num_columns)):
            joined = pa.concat_tables(waiting)
            yield joined[:size], origin
            waiting = [joined[size:]]
            origin = origin._replace(start=origin.start + size)
    if sum(map(len, waiting)):
        yield pa.concat_tables(waiting), origin


def batch_sum(function: Summand, batch: "pa.Table", origin: Origin) -> Any:
    """A bad value's message says where it is."""
    try:
        return function(with_plain_types(batch.combine_chunks()), origin)
    except ValueError as error:
        offset = f", counting from its row {origin.start:,}" * bool(origin.start)
        raise ValueError(f"{error} That is in {origin.name}{offset}.") from None


def partition_sum(function: Summand, pieces: Iterable[Any], origin: Origin) -> Any:
    sums = (batch_sum(function, *batch) for batch in batches(pieces, origin))
    return functools.reduce(added, sums, None)


def values_of(function: Mapper, batch: "pa.Table", names: Sequence[str]) -> np.ndarray:
    return np.asarray(function(batch) if len(batch) else np.zeros((0, len(names))), float)


def with_values(
    batch: "pa.Table", names: Sequence[str], function: Mapper, inputs: "pa.Table"
) -> Any:
    """A record batch, with the function's values at its rows' `inputs` as its last columns."""
    import pyarrow as pa

    columns = [*batch.columns, *values_of(function, inputs, names).T.copy()]
    return pa.record_batch(columns, names=[*batch.schema.names, *names])


@dataclasses.dataclass(frozen=True)
class Task:
    """It runs on one thread, under the settings that JAX had when it was made."""

    function: Callable[..., Any]
    settings: dict[str, Any] = dataclasses.field(default_factory=callers_settings)

    def __call__(self, *arguments: Any) -> Any:
        with under(self.settings), single_thread():
            return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """JAX rounds an array to float32 as it unpickles it, so the settings must arrive first."""
        import cloudpickle

        # A device belongs to its process, but the name of its platform means the same in another.
        device = self.settings["default_device"]
        settings = self.settings | {"default_device": device if isinstance(device, str) else None}
        return _arrived, (cloudpickle.dumps(self.function), settings)


def _arrived(function: bytes, settings: dict[str, Any]) -> Task:
    with under(settings):
        return Task(pickle.loads(function), settings)
