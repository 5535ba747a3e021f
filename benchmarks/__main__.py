"""Time the core against NumPy, and every public call, on whatever device JAX has."""

import argparse
import importlib
import os
import pkgutil
import sys
from pathlib import Path

from benchmarks import comparison, report, suites
from benchmarks.speed import calls, core, startup
from benchmarks.speed.timing import apart

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
# Some machines set these for every process, and they hold NumPy back.
THROTTLES = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
PARTS = {"core": core.measure, "calls": calls.measure, "startup": startup.measure}


def time_everything(arguments):
    commands = f"Subcommands, each with its own --help: compare, {', '.join(SUITES)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=commands)
    parser.add_argument("--quick", action="store_true", help="small sizes and few repeats")
    parser.add_argument("--only", nargs="+", choices=[*PARTS], default=[*PARTS])
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="the result")
    given = parser.parse_args(arguments)
    for name in THROTTLES:  # BLAS reads them as it loads, so each part gets a new process
        os.environ.pop(name, None)
    tables = {}
    for part in given.only:
        tables |= apart(PARTS[part], given.quick)
    report.publish(tables, given.json, apart(report.setting) | {"quick": given.quick})


def main(arguments):
    command = arguments[0] if arguments else None
    if command == "compare":
        comparison.main(arguments[1:])
    elif command in SUITES:
        importlib.import_module(f"benchmarks.suites.{command}").main(arguments[1:])
    else:
        time_everything(arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
