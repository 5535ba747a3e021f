"""BLAS has one thread inside a call, and the caller's number again after it."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from jaxuplift.numerics.blas import one_blas_thread
from jaxuplift.numerics.settings import entry_point


def threads():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


pytestmark = pytest.mark.skipif(not threads(), reason="this BLAS has no threads to limit")


def test_the_limit_is_lifted_even_by_an_error():
    with threadpool_limits(2):
        assert entry_point(threads)() == {1}
        with pytest.raises(ZeroDivisionError):
            entry_point(lambda: 1 / 0)()
        assert threads() == {2}


def test_calls_that_overlap_lift_it_when_the_last_one_ends():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
