"""How estimates depend on what is random, and their covariance through each such thing.

Many estimates may each touch few of many populations, cells or clusters. So their parts are stacked
as sparse rows, and only one at a time is ever dense.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxuplift.numerics.groups import sparse_row
from jaxuplift.numerics.linalg import apply
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rates.errors import Influence
from jaxuplift.stages.rates.saved import RateErrors


class Error(NamedTuple):
    """How an estimate depends on each thing that is random. It is linear in the estimate."""

    rows: (
        Values | sparse.csr_array
    )  # each row's pull. Those of a sample are scaled to give its table's variance
    weights: np.ndarray  # on the outcomes of the rows that count
    populations: Values | sparse.csr_array  # W_k, the sum of those weights
    clusters: Values | sparse.csr_array  # the sum of each cluster's pulls
    rates: Values | sparse.csr_array  # on each group's step
    own_bias: (
        Values | sparse.csr_array
    )  # each population's, whose square is its variance in Bekker's term

    def compact(self) -> "Error":
        """The same error, to be kept among many."""
        parts = ("rows", "populations", "clusters", "rates", "own_bias")
        return self._replace(**{name: sparse_row(getattr(self, name)) for name in parts})


def _stacked(errors: Sequence[Error], *names: str) -> Any:
    """A row for each error, with these parts side by side. It is sparse if any error is compact."""
    parts = [[getattr(error, name) for name in names] for error in errors]
    if any(sparse.issparse(row[0]) for row in parts):
        return sparse.block_array([[*map(sparse_row, row)] for row in parts], format="csr")
    return np.block([[part.reshape(1, -1) for part in row] for row in parts])


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _products(parts: Any, times: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`parts @ M @ parts.T`, where `times` multiplies a vector by M."""
    return np.stack([parts @ times(_dense(parts[i : i + 1])[0]) for i in range(parts.shape[0])])


def products(errors: Sequence[Error], name: str) -> np.ndarray:
    """The sums of products of one part: a covariance, if each entry multiplies a unit noise."""
    parts = _stacked(errors, name)
    return _dense(parts @ parts.T)


def rate_covariance(errors: Sequence[Error], rates: RateErrors) -> np.ndarray:
    def by_group(part: np.ndarray) -> np.ndarray:
        return apply(rates.covariance, part.reshape(len(rates.covariance), -1)).ravel()

    return _products(_stacked(errors, "rates"), by_group)


def cluster_products(errors: Sequence[Error], influence: Influence | None) -> np.ndarray:
    """The sum over clusters of the products of their pulls, through both tables."""
    if influence is None:
        return products(errors, "clusters")
    clusters = errors[0].clusters.shape[-1]

    def through_both(part: np.ndarray) -> np.ndarray:
        exposure = part[clusters:].reshape(len(influence.solver), influence.products.shape[1], -1)
        pulls = part[:clusters] + influence.by_cluster(exposure, clusters)
        return np.concatenate([pulls, influence.on_steps(pulls).ravel()])

    return _products(_stacked(errors, "clusters", "rates"), through_both)


def count_clusters(errors: Sequence[Error]) -> int:
    return len(np.unique(_stacked(errors, "clusters").nonzero()[1]))
