"""Work on several cores gives what one would."""

import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.engines.interface import Task
from jaxuplift.numerics.threads import concurrent_map, concurrently
from tests.helpers import relative, tables


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)


def test_tasks_run_at_once_with_the_callers_settings(x64):
    both = threading.Barrier(2, timeout=60)

    def task(value):
        both.wait()
        return jnp.asarray(value, float), np.geterr()["divide"]

    with np.errstate(divide="raise"), jax.default_device("cpu"):  # an accelerator gets no threads
        found = concurrent_map(task, [1, 2])
    assert [(a.item(), a.dtype, mode) for a, mode in found] == [
        (value, np.float64, "raise") for value in (1, 2)
    ]
    with pytest.raises(ZeroDivisionError):
        concurrently(lambda: 1, lambda: 1 / 0)


@pytest.mark.slow
def test_spans_of_a_long_table_count_each_row_once():
    both = tables(rows=(200_003, 131_075))
    data, basis = ju.separate_labels(*both), ju.LinearBasis()
    found = ju.moments(data, basis)
    for own, wanted in zip("AbC", reference.moments(*both, lambda x: x), strict=True):
        assert relative(getattr(found, own), wanted) < 1e-5
    weight = np.asarray(found.sums["outcomes"].weight, float).sum()
    assert abs(weight - both[0][3].sum()) < 0.25  # a row weighs at least 0.5


def test_results_do_not_depend_on_the_number_of_threads(key, data, monkeypatch):
    long = ju.separate_labels(*tables(rows=(200_003, 131_075)))

    def results():
        return ju.fit(key, data), ju.moments(long, ju.LinearBasis())

    several = results()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    jax.tree.map(np.testing.assert_array_equal, several, results())


def test_nested_work_shares_one_pool_and_an_engines_worker_has_none():
    def threads(_=None):
        return {*concurrent_map(lambda _: threading.current_thread(), range(6))}

    with jax.default_device("cpu"):
        used = set().union(*concurrent_map(threads, range(12)), *concurrent_map(threads, range(12)))
        assert len(used) <= 4
        assert threading.current_thread() not in used
        assert Task(threads)() == {threading.current_thread()}
