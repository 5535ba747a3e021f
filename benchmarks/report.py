"""What every benchmark shares: its options, the hardware, and a table with a JSON copy."""

import argparse
import itertools
import json
import os
import platform
import re
from pathlib import Path

import jax
import numpy as np

ENOUGH = 150  # rows, for a coverage with a standard error under 2%


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "numpy": np.__version__,
    }


def by_option(rows, options, summary):
    """A frame's summary, over all its rows and in each level of the columns `options`."""
    levels = [
        {"option": option, "level": level} | summary(part)
        for option in options
        for level, part in rows.groupby(option)
    ]
    return {"All": [summary(rows)], "By option": levels}


def by_pair(rows, options, covered):
    """The share `covered` in each pair of levels that has enough rows, from the lowest."""
    pairs = [
        {"pair": ", ".join(map("{}: {}".format, names, levels)), "rows": len(part)}
        | {"covered": covered[part.index].mean()}
        for names in itertools.combinations(options, 2)
        for levels, part in rows.groupby([*names])
        if len(part) >= ENOUGH
    ]
    return sorted(pairs, key=lambda pair: pair["covered"])


def publish(tables, path):
    """Print each list of rows as a Markdown table."""

    def cell(value):
        if isinstance(value, float | np.floating):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return str(value)

    print(", ".join(f"{name} {value}" for name, value in hardware().items()))
    for title, rows in tables.items():
        columns = list(dict.fromkeys(name for row in rows for name in row))
        lines = [
            columns,
            ["---"] * len(columns),
            *([row.get(c, "") for c in columns] for row in rows),
        ]
        print(
            f"\n{title}\n", *("| " + " | ".join(map(cell, line)) + " |" for line in lines), sep="\n"
        )
    if path:
        path.write_text(json.dumps({"hardware": hardware(), **tables}, indent=1, default=float))
