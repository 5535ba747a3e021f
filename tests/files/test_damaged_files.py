"""A file from the other party is checked like any input."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju

RELEASED = Path(__file__).parent / "format_2"


def counted(key):
    report = pd.DataFrame({"k": [0, 1, 2] * 2, "age": [*"yyyooo"], "n": [100, 500, 900] * 2})
    side = ju.cells(report.assign(people=1000), "n", "people")
    return ju.fit_rates(key, ju.from_frames(None, side, population="k", features=["age"]))


@pytest.fixture(params=["rows", "cells", "strata", "panel", "model", "policy", "moments"])
def members(request, key, data, draw, model, tmp_path):
    saved = {
        "rows": lambda: ju.load(RELEASED / "arms.npz"),
        "cells": lambda: counted(key),
        "strata": lambda: ju.load(RELEASED.with_name("format_3") / "strata.npz"),
        "panel": lambda: ju.load(RELEASED.with_name("format_3") / "panel.npz"),
        "model": lambda: model,
        "policy": lambda: ju.choose_policy(model, draw.x_test),
        "moments": lambda: ju.moments(data, ju.concatenate(model.basis, ju.ConstantBasis())),
    }
    ju.save(tmp_path / "good.npz", saved[request.param]())
    return dict(np.load(tmp_path / "good.npz"))


def is_refused(members, name, array, folder):
    np.savez(folder / "bad.npz", **members | {name: array})
    try:
        ju.load(folder / "bad.npz")
    except ValueError as error:
        return "damaged" in str(error)
    return False


def test_every_index_is_checked(members, tmp_path):
    indices = {n: a for n, a in members.items() if a.dtype == np.int32 and a.ndim and a.size}
    # A model's report counts the rows of its two tables.
    indices = {n: a for n, a in indices.items() if a.max() < 1000}
    assert indices
    for name, array in indices.items():
        assert not is_refused(members, name, array, tmp_path)
        for wrong in (array + 2**30, -1 - array, array + 0.5):
            assert is_refused(members, name, wrong, tmp_path), name


@pytest.mark.parametrize("members", ["rows", "cells", "strata", "panel"], indirect=True)
def test_every_array_of_rates_has_its_shape_and_is_finite(members, tmp_path):
    for name, array in members.items():
        if name != "header" and array.size:
            assert is_refused(members, name, np.concatenate([array, array]), tmp_path), name
        if array.dtype.kind == "f" and array.size:
            assert is_refused(members, name, np.nan * array, tmp_path), name
