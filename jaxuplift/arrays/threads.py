"""Independent work on several cores.

XLA spreads the small operations of one program over a CPU's cores badly, and runs one thread's
programs one after another. So each core gets a thread, and a program of its own. How work is
divided must follow from shapes alone, and results are kept in order, so they repeat bit for bit.
"""

import contextlib
import contextvars
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxuplift.arrays.settings import platform
from jaxuplift.arrays.tracing import is_eager

Result = TypeVar("Result")

# Each holds its own copy of some rows, and the host's work between them is serial.
_MOST_THREADS = 8
# JAX keeps these for each thread. They decide what a program computes, or which program it is.
_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
)


def most_programs() -> int:
    """How many to divide work among. A trace, a mesh and an accelerator take it whole."""
    is_plain = is_eager() and platform() == "cpu" and jax.sharding.get_abstract_mesh().empty
    return _MOST_THREADS if is_plain else 1


def concurrent_map(function: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    """The result for each item, in their order."""
    if (threads := min(len(items), os.cpu_count() or 1, most_programs())) < 2:
        return [function(item) for item in items]
    values = [setting.value for setting in _SETTINGS]

    def run(item: Any) -> Result:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, values, strict=True):
                stack.enter_context(setting(value))
            return jax.block_until_ready(function(item))

    pool = ThreadPoolExecutor(threads)
    try:
        jobs = [pool.submit(contextvars.copy_context().run, run, item) for item in items]
        return [job.result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)


def concurrently(*tasks: Callable[[], Any]) -> list[Any]:
    return concurrent_map(lambda task: task(), tasks)
