"""Independent work on several cores, by the library's one pool of threads.

XLA spreads the small operations of one program over a CPU's cores badly, and runs one thread's
programs one after another. So each core gets a thread, and a program of its own. How work is
divided must follow from shapes alone, and results are kept in order, so they repeat bit for bit.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax

from jaxuplift.numerics.settings import callers_settings, platform, under
from jaxuplift.numerics.tracing import is_eager

Result = TypeVar("Result")

# Each holds its own copy of some rows, and the host's work between them is serial.
_MOST_THREADS = 8
_THREAD_NAME = "jaxuplift"
_is_alone = contextvars.ContextVar("is_alone", default=False)


def most_programs() -> int:
    """How many to divide work among. A trace, a mesh and an accelerator take it whole."""
    is_plain = is_eager() and platform() == "cpu" and jax.sharding.get_abstract_mesh().empty
    return _MOST_THREADS if is_plain else 1


@contextlib.contextmanager
def single_thread() -> Iterator[None]:
    """For an engine's worker, whose engine has given every core a task already."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def cores() -> int:
    """Those that this process may use, which a scheduler or `taskset` may have limited."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def _threads() -> int:
    return 1 if _is_alone.get() else min(cores(), _MOST_THREADS)


@functools.lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked `process` has none of its parent's threads."""
    return ThreadPoolExecutor(threads, _THREAD_NAME)


def in_order(
    function: Callable[[Any], Result], items: Iterable[Any], ahead: int
) -> Generator[Result, None, None]:
    """The result for each item, with at most so many more under way. Close it if you stop early."""
    threads = _threads()
    if threads < 2:
        yield from map(function, items)
        return
    settings = callers_settings()
    pool = _pool(threads, os.getpid())
    is_nested = threading.current_thread().name.startswith(_THREAD_NAME)
    jobs: deque[tuple[Future[Result], Any]] = deque()

    def run(item: Any) -> Result:
        with under(settings):
            return jax.block_until_ready(function(item))

    def first_result() -> Result:
        """A thread of the pool takes back a job that has not begun, or all might wait for ever."""
        job, item = jobs.popleft()
        return run(item) if is_nested and job.cancel() else job.result()

    try:
        for item in items:
            jobs.append((pool.submit(contextvars.copy_context().run, run, item), item))
            if len(jobs) > ahead:
                yield first_result()
        while jobs:
            yield first_result()
    finally:
        wait([job for job, _ in jobs if not job.cancel()])


def concurrent_map(function: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    """The result for each item, in their order."""
    if min(len(items), most_programs()) < 2:
        return [function(item) for item in items]
    return [*in_order(function, items, ahead=len(items))]


def concurrently(*tasks: Callable[[], Any]) -> list[Any]:
    return concurrent_map(lambda task: task(), tasks)
