"""The warm time of every public call: from arrays, frames and Parquet, on two sizes of table."""

import functools
import io
import tempfile
import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pyarrow.dataset as ds
from tqdm import tqdm

import jaxuplift as ju
from benchmarks.speed.timing import seconds

_ENOUGH = 0.3  # seconds: a call is repeated until it has taken so long, or five times
FEATURES = ["age", "income", "visits", "tenure", "member", "score", "north", "basket"]


def customers(rows, seed):
    """Mixed columns in twelve regions, with an outcome and a treatment on every row."""
    rng = np.random.default_rng([seed, rows])
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, rows),
            "income": rng.lognormal(10, 0.6, rows),
            "visits": rng.poisson(3, rows),
            "tenure": rng.exponential(4, rows),
            "member": 1 * (rng.random(rows) < 0.3),
            "score": rng.normal(size=rows),
            "north": rng.integers(2, size=rows),
            "basket": rng.gamma(2, 20, rows),
            "region": rng.integers(12, size=rows),
        }
    )
    table["t"] = 1 * (rng.random(rows) < 0.05 + 0.08 * table.region)
    usual = np.log(table.income) + 0.2 * table.visits + np.sin(table.score)
    table["y"] = usual + table.t * (1 + table.member - table.age / 60) + rng.normal(size=rows)
    return table


class Calls:
    """Calls by name. Each is made once as it is added, which compiles it and gives its result."""

    def __init__(self):
        self.by_name = {}

    def __call__(self, function, *arguments, case="", **options):
        call = functools.partial(function, *arguments, **options)
        self.by_name[function.__name__, case] = call
        return call()


def from_any_source(add, key, data, x):
    """The calls that also take tables which are not loaded."""
    add(ju.fit, key, data, progress=False)
    add(ju.fit_rates, key, data)
    add(ju.split, key, data)
    add(ju.effective_sizes, data)
    add(ju.fourier_basis, key, data)
    basis = add(ju.gaussian_basis, key, data)
    add(ju.moments, data, basis)
    add(ju.fit_minimax, data, basis)
    fitted = add(ju.cross_fit, key, data)
    after = functools.partial(add, case="after cross_fit")
    model = after(ju.fit, key, fitted, progress=False)
    for answer in ju.average_uplift, ju.diagnose, ju.lift, ju.linear_projection:
        after(answer, key, fitted)
    after(ju.evaluate, key, model, fitted)
    after(ju.compare, key, model, lambda x: x[:, 0], fitted)
    after(ju.evaluate_policy, key, ju.choose_policy(model, x, top_share=0.2), fitted)
    return fitted, model, basis


def in_memory(add, key, data, fitted, model, basis, x, folder):
    for answer in ju.scores, ju.sensitivity:
        add(answer, key, fitted, case="after cross_fit")
    add(ju.predict, model, x)
    add(ju.predict_interval, model, x)
    add(ju.choose_policy, model, x, cost=0.5, budget=len(x) / 10)
    add(ju.explain, model, x[:100], background=x, progress=False, case="100 rows")
    add(ju.explain, model, x[:1], background=x, progress=False, case="1 row")
    add(ju.save, folder / "model.npz", model)
    add(ju.load, folder / "model.npz")
    add(ju.held_out_loss, model, fitted)
    add(ju.residualize, key, data)
    add(ju.reweight, key, data)
    add(ju.with_nuisances, data, outcome_mean=np.zeros(len(x)))
    small = ju.gaussian_basis(key, data, 20)
    add(ju.average_uplift, key, data, basis=small, case="basis=")
    add(ju.jackknife, lambda data: ju.fit_minimax(data, small).alpha[0], data)
    add(ju.sharded_moments, data, basis)
    moments = add(ju.stream_moments, [data], basis, progress=False)
    add(ju.merge, moments, moments)
    add(ju.objective, add(ju.solve, moments, 0.01, 0.01), moments, 0.01, 0.01)
    add(ju.concatenate, basis, small)


def of_two_populations(add, key, trial):
    """The paper's own calls, and the metrics of a jointly labelled trial."""
    x, y, t = trial[FEATURES].to_numpy(float), trial.y.to_numpy(), trial.t.to_numpy()
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    for metric in ju.auuc, ju.auuc_gain, ju.rank_score, ju.qini, ju.qini_curve, ju.uplift_curve:
        add(metric, x[:, 0], y, t)
    add(ju.policy_value, x[:, 0] > 0, y, t)
    data = add(ju.split_trial, key, x, y, t, (0.8, 0.2))
    basis = ju.fourier_basis(key, data, 50)
    gap = add(ju.fit_gap, key, data)
    add(ju.select, add(ju.summarize, key, data, basis, gap=gap))
    swept = add(ju.sweep, key, data, basis)
    trained = add(ju.fit_saddle, key, data, steps=200, progress=False, case="200 steps")
    objective = functools.partial(ju.batch_objective, *[lambda slopes, x: x @ slopes] * 2)
    add(ju.batch_objective, *objective.args, x[0], x[1], add(ju.batch, data))
    add(ju.saddle_updates, objective, optax.sgd(0.1), optax.sgd(0.1))
    add(ju.rademacher_complexity, key, x, basis, 1.0)
    sizes = {"rows": (len(x), len(x)), "gap": 0.6, "max_y": 1, "max_f": 1, "max_g": 1}
    sizes["critic_error"] = 0
    add(ju.linear_bound, objective=0, **sizes)
    add(ju.estimator_bound, model_error=0, **sizes)
    add(ju.rademacher_bound, objective=0, complexity_f=0, complexity_g=(0, 0), **sizes)
    add(ju.plan, len(x), len(x), [0.8, 0.2], uplift=0.5, noise=1.0)
    return swept, trained


def of_a_geo_test(add, key, rows):
    market = ju.scenarios.Market(max(rows // 150, 40), seed=1)
    history, homes = pd.DataFrame(market.history()), market.households
    names = "sales", "geo", "date"
    test = add(ju.design, key, history, *names, share=0.3, periods=28, tiers=[1, 3, 8])
    table = pd.DataFrame(market.after({g: tier * homes[g] / 3 for g, tier in test.tiers.items()}))
    spend = add(ju.cells, table[["date", "geo", "cost"]], rate="cost")
    on_panel = functools.partial(add, case="a panel")
    data = on_panel(ju.from_frames, table, spend, "sales", population="geo", period="date")
    on_panel(ju.fit, key, data, progress=False)
    lift = on_panel(ju.lift, key, data)
    curve = add(ju.response, key, ju.cross_fit(key, data), per=homes, case="after cross_fit")
    add(ju.allocate, curve, homes, budget=0.02 * sum(homes.values()))
    return test, lift, curve


def drawn(plot):
    """Matplotlib does most of its work when a figure is saved."""

    @functools.wraps(plot)
    def draw(*arguments):
        figure = plot(*arguments).figure
        figure.savefig(io.BytesIO())
        plt.close(figure)

    return draw


def plots(add, key, fitted, model, x):
    evaluation, diagnosis = ju.evaluate(key, model, fitted), ju.diagnose(key, fitted)
    add(drawn(ju.plot_curve), evaluation)
    add(drawn(ju.plot_calibration), evaluation)
    add(drawn(ju.plot_gap), diagnosis)
    add(drawn(ju.plot_populations), diagnosis)
    add(drawn(ju.plot_feature), model, x, "age")
    add(drawn(ju.plot_explanation), ju.explain(model, x[:100], progress=False))
    add(drawn(ju.plot_sensitivity), ju.sensitivity(key, fitted, direct=0.1))


def calls_by_source(rows, folder):
    """Each source's calls, for two tables with so many rows between them."""
    key, names = jax.random.key(0), ("y", "t", "region")
    trial = customers(rows // 2, 0)
    frames = trial.drop(columns="t"), customers(rows // 2, 1).drop(columns="y")
    x = trial[FEATURES]

    add = Calls()
    arrays = [
        (frame[FEATURES].to_numpy(float), frame[label].to_numpy(), frame.region.to_numpy())
        for frame, label in zip(frames, "yt", strict=True)
    ]
    data = add(ju.separate_labels, *arrays)
    in_memory(add, key, data, *from_any_source(add, key, data, arrays[0][0]), arrays[0][0], folder)
    swept, trained = of_two_populations(add, key, trial)
    add(drawn(ju.plot_sweep), swept)
    add(drawn(ju.plot_history), trained)
    yield "arrays", add

    # Once read, frames are the same data as arrays. So only the calls that take one are timed.
    add = Calls()
    fitted = ju.cross_fit(key, add(ju.from_frames, *frames, *names))
    model = ju.fit(key, fitted)
    add(ju.predict, model, x)
    add(ju.predict_interval, model, x)
    add(ju.choose_policy, model, x, cost=0.5, budget=len(x) / 10)
    plots(add, key, fitted, model, x)
    results = of_a_geo_test(add, key, rows)
    for plot, result in zip((ju.plot_power, ju.plot_lift, ju.plot_response), results, strict=True):
        add(drawn(plot), result)
    yield "frames", add

    add = Calls()
    for frame, label in zip(frames, "yt", strict=True):
        frame.to_parquet(folder / label)
    files = [ds.dataset(folder / label) for label in "yt"]
    from_any_source(add, key, add(ju.from_frames, *files, *names), x)

    def predict():
        return ju.predict(model, files[0]).to_table()

    add(predict)
    yield "Parquet", add


def warm_seconds(call):
    times = [seconds(call)]
    while sum(times) < _ENOUGH and len(times) < 5:
        times.append(seconds(call))
    return float(np.median(times))


def measure(quick):
    plt.switch_backend("Agg")
    warnings.simplefilter("ignore", ju.UpliftWarning)
    tables = {}
    for rows in [4000] if quick else [4000, 500_000]:
        found = {}
        with tempfile.TemporaryDirectory() as folder:
            for source, calls in calls_by_source(rows, Path(folder)):
                for name, call in tqdm(calls.by_name.items(), source, disable=None, leave=False):
                    row = found.setdefault(name, {"call": ", ".join(filter(None, name))})
                    row[f"{source} ms"] = 1e3 * warm_seconds(call)
        tables[f"Every call, {rows:,} rows"] = [found[name] for name in sorted(found)]
    return tables
