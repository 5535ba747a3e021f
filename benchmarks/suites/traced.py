"""The average from the closed form: its coverage, and the speed of a simulation study."""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.cases import PROBLEMS, from_rows

COVERED = ("linear", "shifted", "crossing", "waves", "dose", "arms")
KEY = jax.random.key(0)
_LOOPED = 5  # data sets, over which the cross-fitted average is timed


def coverage(name, draws, size):
    """Each draw gets its own basis."""
    problem = PROBLEMS[name]
    average = jax.jit(lambda data, basis: ju.average_uplift(KEY, data, basis=basis))
    figures = []
    truths = []
    for seed in tqdm(range(draws), name, disable=None):
        draw = problem.draw(seed)
        data = from_rows(problem, draw)
        result = average(data, ju.gaussian_basis(jax.random.key(seed), data, size))
        estimates = result.values() if isinstance(result, dict) else [result]
        figures.append([estimate[:4] for estimate in estimates])
        truths.append(problem.uplift(draw.outcomes.x).mean(axis=0))
    truth = np.mean(truths, axis=0)
    value, error, lower, upper = np.transpose(figures, (2, 0, 1))
    return {
        "problem": name,
        "covered": np.mean((lower < truth) & (truth < upper)),
        "unbounded": np.mean(np.isinf(error)),
        "bias, in standard errors": np.mean((value - truth) / error),
        "standard error": np.median(error),
    }


def study(sets=500, size=20):
    """One `vmap` over data sets, against a loop over the cross-fitted average."""
    problem = PROBLEMS["linear"]
    each = [from_rows(problem, problem.draw(seed)) for seed in range(sets)]
    stack = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    basis = ju.gaussian_basis(KEY, each[0], size)
    mapped = jax.jit(jax.vmap(lambda data: ju.average_uplift(KEY, data, basis=basis)))

    def seconds(work):
        start = time.perf_counter()
        result = jax.block_until_ready(work())
        return time.perf_counter() - start, result

    compiling, program = seconds(lambda: mapped.lower(stack).compile())
    running, _ = seconds(lambda: program(stack))
    ju.average_uplift(KEY, each[0])
    looping, _ = seconds(lambda: [ju.average_uplift(KEY, data) for data in each[1 : _LOOPED + 1]])
    looping *= sets / _LOOPED
    return {
        "compile, s": compiling,
        "run, s": running,
        "loop, s": looping,
        "ratio": looping / running,
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--size", type=int, default=60)
    parser.add_argument("--problems", nargs="*", default=COVERED)
    given = parser.parse_args(arguments)
    warnings.simplefilter("ignore", ju.UpliftWarning)
    tables = {"500 data sets, 20 basis functions": [study()]}
    if given.problems:
        tables["Coverage"] = [coverage(name, given.draws, given.size) for name in given.problems]
    report.publish(tables, given.json)
