"""What every benchmark shares: its options, the setting, and a table with a JSON copy."""

import argparse
import itertools
import json
import platform
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
from threadpoolctl import threadpool_info

from jaxuplift.numerics.threads import cores

ENOUGH = 150  # rows, for a coverage with a standard error under 2%


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser


def setting():
    """What a figure may depend on."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    blas = [
        "{internal_api} {version}, {architecture}, {num_threads} thread(s)".format_map(
            {"architecture": "any core"} | pool
        )
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    return {
        "commit": commit(),
        "device": jax.devices()[0].device_kind,
        "cpu": model[1] if model else platform.processor(),
        "threads": cores(),
        "blas": "; ".join(sorted({*blas})),
        "cache": "on" if jax.config.jax_compilation_cache_dir else "off",
        "python": platform.python_version(),
        "jax": jax.__version__,
        "numpy": np.__version__,
    }


def commit():
    command = "git", "describe", "--always", "--dirty", "--exclude=*"
    if not shutil.which("git"):
        return "unknown"
    found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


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


def show(tables):
    """Print each list of rows as a Markdown table."""

    def cell(value):
        if isinstance(value, float | np.floating):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return "" if value is None else str(value)

    for title, rows in tables.items():
        columns = list(dict.fromkeys(name for row in rows for name in row))
        lines = [columns, ["---"] * len(columns), *([row.get(c) for c in columns] for row in rows)]
        if rows:
            print(f"\n{title}\n")
            print(*("| " + " | ".join(map(cell, line)) + " |" for line in lines), sep="\n")


def publish(tables, path, measured_in=None):
    """Show the tables, and write them to a file if one is named."""
    measured_in = measured_in or setting()
    print(", ".join(f"{name} {value}" for name, value in measured_in.items()))
    show(tables)
    if path:
        result = json.dumps({"setting": measured_in, **tables}, indent=1, default=float)
        path.write_text(result + "\n", "utf-8")
