"""Compare two results of the benchmarks, figure by figure."""

import argparse
import json
from pathlib import Path

from benchmarks import report


def figures(result):
    """Each measurement, by its table, the labels of its row, and its column."""
    found = {}
    for title, rows in result.items():
        for row in rows if isinstance(rows, list) else []:
            measured = {name: value for name, value in row.items() if isinstance(value, float)}
            labels = ", ".join(value for value in row.values() if isinstance(value, str))
            repeats = sum(key[:2] == (title, labels) for key in found)
            labels += f" ({rows.index(row) + 1})" * (repeats > 0)
            found |= {(title, labels, name): value for name, value in measured.items()}
    return found


def compared(first, second):
    """Tables of what differs in the two settings, and of every figure that either has."""
    before, after = first["setting"], second["setting"]
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    tables = {
        "Settings that differ": [
            {"setting": name, "first": before.get(name), "second": after.get(name)}
            for name in changed
        ]
    }
    before, after = figures(first), figures(second)
    for key in before | after:
        title, labels, figure = key
        old, new = before.get(key), after.get(key)
        row = {"row": labels, "figure": figure, "first": old, "second": new}
        row["second / first"] = new / old if old and new is not None else None
        tables.setdefault(title, []).append(row)
    return tables


def main(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks compare", description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    results = (json.loads(file.read_text("utf-8")) for file in parser.parse_args(arguments).files)
    report.show(compared(*results))
