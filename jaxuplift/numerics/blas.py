"""One thread for BLAS while the library runs, since the library shares out the cores itself.

After each product, BLAS's threads spin for a while on the cores that XLA and the library's pool
need. With them, a `fit` takes 1.6 times as long on two cores.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from scipy import linalg  # noqa: F401  (it loads the BLAS that JAX calls, which must be found)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_calls = 0  # under way, in any thread: the limit is the whole process's, so the last one lifts it
_limit = contextlib.ExitStack()


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    global _calls
    with _lock:
        if not _calls:
            _limit.enter_context(_libraries().limit(limits=1))
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _limit.close()
