"""Time and memory of `fit_minimax` and the reference against rows, centres and features."""

import warnings

import matplotlib.pyplot as plt

import jaxuplift as ju
from benchmarks import report
from benchmarks.speed.core import closed_form

BASE = {"rows": 200_000, "size": 100, "columns": 10}
AXES = {
    "rows": ("rows", [400, 4000, 40_000, 400_000, 4_000_000]),
    "size": ("centres", [10, 30, 100, 300, 1000]),
    "columns": ("features", [2, 10, 50, 200]),
}
PANELS = {"milliseconds": ("warm ms", "NumPy ms"), "megabytes": ("MB", "NumPy MB")}


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--plot", default="scaling.png")
    given, tables = parser.parse_args(arguments), {}
    warnings.simplefilter("ignore", ju.UpliftWarning)
    figure, axes = plt.subplots(2, 3, figsize=(9, 4.8), sharex="col", layout="constrained")
    for column, (argument, (name, values)) in zip(axes.T, AXES.items(), strict=True):
        rows = [{name: v} | closed_form(**BASE | {argument: v}, repeats=5) for v in values]
        tables[name] = [{k: v for k, v in row.items() if k != "work"} for row in rows]
        for ax, (unit, fields) in zip(column, PANELS.items(), strict=True):
            for label, field in zip(("jaxuplift", "NumPy"), fields, strict=True):
                ax.loglog(values, [row[field] for row in rows], "o-", label=label)
            ax.set_ylabel(unit)
        column[1].set_xlabel(name)
    axes[0, 0].legend()
    figure.savefig(given.plot, dpi=90)
    report.publish(tables, given.json)
