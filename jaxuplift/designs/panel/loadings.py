"""What regions have in common beyond their level, as a synthetic control would find it.

Regions whose earlier shocks went together will go together in the test. The principal components
of those shocks are each region's loadings, and every period of the test has a slope on each. The
slopes have a normal prior, whose variance the control regions choose by its evidence.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxuplift.numerics.linalg import ratio

_MOST_COMPONENTS = 32  # more did not lower the error on any real panel
# The prior's variance beside the noise's, for a loading of unit size, times the controls' number.
_PRIORS = np.array([0, 0.1, 0.3, 1, 3, 10])
_LEAST_LEFT = 1e-12  # beside 1, in float64


def principal_loadings(innovations: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Regions by components, from standard innovations and each period's distance from the test.

    What regions share changes slowly, so the farthest period counts a quarter of the nearest. Each
    component is shrunk by its reliability, against the mean one.
    """
    recency = 0.25 ** ratio(distance, distance.max(initial=0))
    weighted = innovations * np.sqrt(ratio(recency * len(recency), recency.sum()))
    if not weighted.any():
        return weighted[:, :0]
    is_wide = weighted.shape[1] > len(weighted)
    gram = weighted @ weighted.T if is_wide else weighted.T @ weighted
    variances, vectors = (part[..., -_MOST_COMPONENTS:] for part in np.linalg.eigh(gram))
    variances = np.maximum(variances, 0)
    scores = vectors * np.sqrt(variances) if is_wide else weighted @ vectors
    return scores * np.sqrt(variances / (variances + gram.diagonal().mean()))


class Prior(NamedTuple):
    variance: float = 0.0  # of the slopes
    # The controls' held-out squared errors with each left out of that choice, over those with it.
    optimism: float = 1.0


def fit_prior(loadings: np.ndarray, free: np.ndarray, later: np.ndarray) -> Prior:
    """The candidates are weighted by their restricted likelihood.

    All have a row for each control region. `later` is what the loadings are to predict, beside the
    covariates `free`, and has the same noise in every region. With its precision matrix P, a
    control's held-out error is (P·later)_r / P_rr (Dubrule, 1983).
    """
    if not loadings.size:
        return Prior()
    basis = linalg.orth(free)
    freedom = len(later) - basis.shape[1]
    later, loadings = (pattern - basis @ (basis.T @ pattern) for pattern in (later, loadings))
    if freedom < 1 or not later.any():
        return Prior()
    later = later / np.linalg.norm(later)
    left = 1 - np.sum(basis**2, axis=1)
    directions, sizes, _ = np.linalg.svd(loadings, full_matrices=False)
    signal = sizes**2 / len(later)
    along = directions.T @ later

    def held_out(priors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each control's error and its precision, under one prior or under a prior for each."""
        fitted = 1 - 1 / (1 + priors[..., None] * signal)
        precision = np.maximum(left - np.sum(fitted * directions**2, axis=1), _LEAST_LEFT)
        return (later - np.sum(fitted * directions * along, axis=1)) / precision, precision

    def chosen(deviances: np.ndarray) -> np.ndarray:
        """The posterior mean of the loadings' share in the variance, as a prior."""
        share = special.softmax(-deviances / 2, axis=-1) @ (_PRIORS / (1 + _PRIORS))
        return share / (1 - share)

    ratios = 1 + np.outer(_PRIORS, signal)
    squares = np.maximum(1 - (1 - 1 / ratios) @ along**2, _LEAST_LEFT)
    log_volume = np.log(ratios).sum(axis=1)
    prior = chosen(freedom * np.log(squares) + log_volume)

    # The same choice without each control, as controls by candidates.
    errors, precisions = np.stack([held_out(candidate) for candidate in _PRIORS], axis=2)
    others = np.maximum(squares - precisions * errors**2, _LEAST_LEFT)
    priors = chosen((freedom - 1) * np.log(others) + log_volume + np.log(precisions))
    error, precision = held_out(prior)
    optimism = ratio(precision @ held_out(priors)[0] ** 2, precision @ error**2)
    return Prior(float(prior) / len(later), max(float(optimism), 1))
