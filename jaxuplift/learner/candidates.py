"""The candidates, their fits without each fold, and their stack."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner.sparsity import sparse_ridges
from jaxuplift.minimax.learned import Kernel
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import apply, as_diagonals, diagonals, dot, ratio
from jaxuplift.numerics.values import Values, xp

_GRID_STEPS = 6  # the stack is a mean over mixtures, so a coarse grid of them is enough
_LEAST_VARIANCE = 1e-4  # of the label's, so that an exact fit leaves the softmax finite
_LEAST_RIDGE = (
    1e-6  # of the diagonal: keeps a matrix definite when rounding outgrows the unit prior
)


class Candidate(NamedTuple):
    """A fold's sum of rules or not, and then a ridge regression of what is left."""

    name: str
    line: bool = False
    process: bool = False
    rules: bool = False
    sparse: bool = False  # whether the line's slopes get a spike-and-slab prior
    # What it is charged, in log likelihood, for each degree of freedom of the kernel's search. That
    # search saw every fold, so it flatters whatever relies on it.
    optimism: float = 0.0
    # Where each fold makes choices of its own, it is judged alone but used in a mean of all the
    # folds, which does better.
    log_prior: float = 0.0

    def size(self, kernel: Kernel) -> int:
        """How many of the kernel's features it uses. They come in this order."""
        return 1 + self.line * len(kernel.slopes) + self.process * len(kernel.centers)


# From the smallest to the largest.
CANDIDATES = (
    Candidate("constant"),
    Candidate("line", line=True, sparse=True, log_prior=1.0),
    Candidate("process", line=True, process=True, optimism=2.0),
    Candidate("rules", rules=True, log_prior=1.5),
    Candidate("rules and process", line=True, process=True, rules=True, optimism=1.0),
)


def fit_candidates(held: Values, kernel: Kernel) -> Values:
    """Coefficients as folds by candidates by features, from each fold's Gram matrix.

    Its columns are the kernel's features, each fold's rules, and the label.
    """
    train = held.sum(axis=0)[None] - held
    features = held.shape[1] - 1
    own_rules = np.eye(features)[-FOLDS:]
    solvers = {}
    fits = []
    for candidate in CANDIDATES:
        size = candidate.size(kernel)
        rules = candidate.rules * own_rules
        matrix = train[:, :size, :size]
        left = train[:, :size, -1] - apply(train[:, :size, :-1], rules)
        prior = (size, candidate.sparse)
        if prior not in solvers:
            ridge = sparse_ridges(matrix, left, kernel.slopes) if candidate.sparse else 1
            solvers[prior] = inverse(
                matrix + as_diagonals(ridge + _LEAST_RIDGE * diagonals(matrix))
            )
        fits.append(rules + xp.pad(apply(solvers[prior], left), ((0, 0), (0, features - size))))
    return xp.stack(fits, axis=1)


def stack_candidates(held: Values, fits: Values, rows: Values, freedom: Values) -> Values:
    """Each candidate's weight: the mean of a grid of mixtures, by their held-out likelihood."""
    grid = _mixtures(len(CANDIDATES))
    errors = xp.pad(fits, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    products = dot(dot(errors, held), errors.swapaxes(1, 2)).sum(axis=0)
    loss = xp.sum(dot(grid, products) * grid, axis=1)
    variance = xp.maximum(ratio(loss.min(), rows), _LEAST_VARIANCE)
    prior = xp.stack([c.log_prior - c.optimism * freedom for c in CANDIDATES])
    log_weight = dot(grid, prior) - (loss - loss.min()) / (2 * variance)
    weight = xp.exp(log_weight - log_weight.max())
    return dot(weight / weight.sum(), grid)


def weight_of(stack: Values, part: str) -> Values:
    """That of the candidates which have this part: "process" or "rules"."""
    return dot(stack, np.array([1.0 * getattr(candidate, part) for candidate in CANDIDATES]))


@cache
def _mixtures(candidates: int) -> np.ndarray:
    grid = np.array(list(itertools.product(range(_GRID_STEPS + 1), repeat=candidates)))
    return grid[grid.sum(axis=1) == _GRID_STEPS] / _GRID_STEPS
