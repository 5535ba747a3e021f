"""Record every answer on random designs and panels, or compare two such records.

Run it before and after a change that should move no number:

    python -m benchmarks net record before.json
    python -m benchmarks net record after.json
    python -m benchmarks net compare before.json after.json
"""

import argparse
import contextlib
import json
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems import random_designs, unkind_panels
from jaxuplift.reading.unloaded import sampling

# An estimate may move by so many of its standard errors, and that error by this part of itself.
MOVE, STRETCH = 0.05, 0.02
_MOST_FITTED_ROWS = 40_000  # of a panel: with more, only the lift is worth its time
_POINTS = 3  # rows at which a model is asked


def _design(seed):
    return random_designs.simulate(seed).data


def _panel(seed):
    rng = np.random.default_rng([seed, 34])
    return unkind_panels.simulate(rng, unkind_panels.options(rng)).data


def _not_loaded(draw, sample_rows, seed):
    """The same data from Arrow datasets, of which only a sample is loaded."""

    def lazily(side):
        is_frame = isinstance(side, pd.DataFrame)
        return ds.dataset(pa.table(side.reset_index(drop=True))) if is_frame else side

    with mock.patch.object(ju, "from_frames", wraps=ju.from_frames) as reading:
        draw(seed)
    args, kwargs = reading.call_args
    with mock.patch.object(sampling, "SAMPLE_ROWS", sample_rows):
        return ju.from_frames(*map(lazily, args), **kwargs)


def _estimates(name, result):
    """Pairs of a name and (value, standard error), from any answer."""
    if isinstance(result, ju.Estimate):
        yield f"{name} [{result.target}]", (result.value, result.std_error)
    elif isinstance(result, dict):
        for label, part in result.items():
            yield from _estimates(f"{name} {label}", part)
    elif isinstance(result, ju.Lift):
        for figure in ("total", "per_unit", "relative"):
            yield from _estimates(f"{name} {figure}", getattr(result, figure))
    elif isinstance(result, ju.Evaluation):
        yield from _estimates(f"{name} gain", result.auuc_gain)
        _, value, lower, upper = (part[0] for part in result.calibration)
        yield f"{name} lowest bin", (value, (upper - lower) / 4)
    elif isinstance(result, ju.Diagnosis):
        yield from _estimates(f"{name} two-stage", result.two_stage)
        yield f"{name} strength", (min(result.gap_z, 100), 1.0)
        yield f"{name} agreement", (result.agreement or result.placebo or 0.0, 0.1)
    else:
        yield from ((f"{name} {i}", pair) for i, pair in enumerate(result))


def _questions(key, data):
    """Each answer that these data can give, as a name and a function."""
    sample = data.sample if isinstance(data, ju.LargeData) else data
    yield "lift", lambda: ju.lift(key, data)
    if data.encoding.is_panel and len(sample.outcomes.x) > _MOST_FITTED_ROWS:
        return
    fitted = ju.cross_fit(key, data)
    x = np.asarray(sample.outcomes.x)

    def pointwise():
        model = ju.fit(key, fitted)
        lower, upper = ju.predict_interval(model, x[:_POINTS])
        values = ju.predict(model, x[:_POINTS])
        return zip(np.ravel(values), np.ravel(upper - lower) / 4, strict=True)

    yield "average", lambda: ju.average_uplift(key, fitted)
    yield "model", pointwise
    yield "diagnosis", lambda: ju.diagnose(key, fitted)
    if not data.encoding.is_panel:
        for target in ("gap-weighted", "squared-gap-weighted"):
            yield "target", lambda target=target: ju.average_uplift(key, fitted, target=target)
    if x.shape[1]:
        middle = np.median(x[:, 0])
        yield "by", lambda: ju.average_uplift(key, fitted, by=lambda x: x[:, 0] > middle)
        yield "slope", lambda: ju.linear_projection(key, fitted, on=data.encoding.names[0])
        yield "ranking", lambda: ju.evaluate(key, lambda x: x[:, 0], fitted, bins=2)


def answers(draw, seed):
    """Every estimate by name, and the start of whatever was warned of or refused."""
    estimates, refusals = {}, []

    @contextlib.contextmanager
    def noting_refusals():
        try:
            yield
        except ValueError as error:
            refusals.append(error)

    with warnings.catch_warnings(record=True) as caught, noting_refusals():
        warnings.simplefilter("always", ju.UpliftWarning)
        for name, ask in _questions(jax.random.key(seed), draw(seed)):
            with noting_refusals():
                estimates |= {n: [*map(float, pair)] for n, pair in _estimates(name, ask())}
    doubts = [warning.message for warning in caught if warning.category is ju.UpliftWarning]
    return {"estimates": estimates, "said": sorted({str(text)[:60] for text in doubts + refusals})}


def record(seeds, sample_rows):
    draws = {"design": _design, "panel": _panel}
    if sample_rows:
        draws = {kind: partial(_not_loaded, draw, sample_rows) for kind, draw in draws.items()}
    return {
        f"{kind} {seed}": answers(draw, seed)
        for seed in tqdm(seeds, disable=None)
        for kind, draw in draws.items()
    }


def _changes(before, after):
    """A row for each estimate of the cases that both records have."""
    for case in before.keys() & after.keys():
        old, new = before[case]["estimates"], after[case]["estimates"]
        for name in old.keys() | new.keys():
            move = stretch = np.inf
            if name in old and name in new:
                (value, error), (new_value, new_error) = old[name], new[name]
                if 0 < error < np.inf:
                    move, stretch = abs(new_value - value) / error, abs(new_error / error - 1)
                elif np.array_equal(error, new_error, equal_nan=True):
                    move = stretch = 0.0
            yield {"case": case, "estimate": name, "move": move, "stretch": stretch}


def compare(before, after):
    changes = pd.DataFrame(_changes(before, after))
    beyond = changes[~((changes.move <= MOVE) & (changes.stretch <= STRETCH))]
    reworded = [
        {"case": case, "before": before[case]["said"], "after": after[case]["said"]}
        for case in sorted(before.keys() & after.keys())
        if before[case]["said"] != after[case]["said"]
    ]
    summary = {
        "cases": changes.case.nunique(),
        "estimates": len(changes),
        "beyond the net": len(beyond),
        "largest move, in standard errors": changes.move.max(),
        "largest change of an error": changes.stretch.max(),
    }
    tables = {
        "All": [summary],
        "Beyond the net": beyond.sort_values(["case", "estimate"]).to_dict("records"),
        "Other warnings or refusals": reworded,
    }
    return {title: rows for title, rows in tables.items() if rows}


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=200, help="each gives a design and a panel")
    parser.add_argument("--sample", type=int, help="leave tables unloaded, but for so many rows")
    given = parser.parse_args(arguments)
    if given.action == "record":
        seeds = range(given.first, given.first + given.seeds)
        given.files[0].write_text(json.dumps(record(seeds, given.sample)))
    else:
        report.publish(compare(*(json.loads(file.read_text()) for file in given.files)), None)
