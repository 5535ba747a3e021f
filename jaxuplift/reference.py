"""The paper's estimator in plain NumPy, written to read like the formulas.

It shares no code with the rest of the library: the tests check against it and the benchmarks time
it. A table is `(x, label, population)` or `(x, label, population, weight)`, with t and the
population coded 0/1. The arithmetic is in the precision of x. Nothing is checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

__all__ = ["fit_minimax", "gaussian", "moments", "objective", "predict", "saddle_step", "solve"]

Basis = Callable[[np.ndarray], np.ndarray]
Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


def gaussian(centers: np.ndarray, bandwidth: Any) -> Basis:
    """φ(x) = exp(-‖(x - c) / bandwidth‖²), by one matrix product and in place."""
    origin, bandwidth = centers.mean(axis=0), np.asarray(bandwidth, centers.dtype)
    c = (centers - origin) / bandwidth

    def basis(x: np.ndarray) -> np.ndarray:
        x = (x - origin) / bandwidth
        exponent = x @ (2 * c.T)
        exponent -= np.einsum("ij,ij->i", x, x)[:, None]
        exponent -= np.einsum("ij,ij->i", c, c)
        return np.exp(exponent, out=exponent)

    return basis


def _rows(table: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """x, the label, the sign s, and the weight r of Appendix I over the table's size."""
    x, label, population = table[:3]
    weight = table[3] if len(table) == 4 else np.ones(len(x))
    r = weight / (2 * np.bincount(population, weight)[population])
    return x, *(np.asarray(v, x.dtype) for v in (label, 1 - 2 * population, r))


def moments(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    basis: Basis,
    critic: Basis | None = None,
) -> Moments:
    """A, b and C. Features are scaled by √r, so that BLAS sees each Gram matrix as symmetric."""

    def scaled(basis: Basis, x: np.ndarray, r: np.ndarray) -> np.ndarray:
        features = basis(x)
        in_place = None if np.may_share_memory(features, x) else features
        return np.multiply(features, np.sqrt(r)[:, None], out=in_place)

    x, y, s, r = _rows(outcomes)
    psi = scaled(critic or basis, x, r)
    b = (np.sqrt(r) * s * y) @ psi
    C = psi.T @ psi / 2

    x, t, s, r = _rows(treatments)
    psi = scaled(critic or basis, x, r)
    phi = psi if critic is None else scaled(basis, x, r)
    A = (phi * (s * (2 * t - 1))[:, None]).T @ psi
    return A, b, C + psi.T @ psi / 2


def solve(moments: Moments, ridge_f: float, ridge_g: float) -> tuple[np.ndarray, np.ndarray]:
    """α and β at the saddle point."""
    A, b, C = moments
    solved = np.linalg.solve(C + ridge_g * np.eye(len(C), dtype=C.dtype), np.column_stack([A.T, b]))
    CA, Cb = solved[:, :-1], solved[:, -1]
    alpha = 2 * np.linalg.solve(A @ CA + ridge_f * np.eye(len(A), dtype=A.dtype), A @ Cb)
    return alpha, CA @ alpha - 2 * Cb


def objective(
    alpha: np.ndarray, beta: np.ndarray, moments: Moments, ridge_f: float, ridge_g: float
) -> float:
    """Ĵ(α, β)."""
    A, b, C = moments
    game = 2 * alpha @ A @ beta - 4 * b @ beta - beta @ C @ beta
    return float(game + ridge_f * alpha @ alpha - ridge_g * beta @ beta)


def saddle_step(
    alpha: np.ndarray,
    beta: np.ndarray,
    moments: Moments,
    ridge_f: float,
    ridge_g: float,
    rate: float,
    alternating: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """One step of gradient ascent on β and descent on α. Alternating, α sees the new β."""
    A, b, C = moments
    new_beta = beta + rate * 2 * (alpha @ A - 2 * b - C @ beta - ridge_g * beta)
    seen = new_beta if alternating else beta
    return alpha - rate * 2 * (A @ seen + ridge_f * alpha), new_beta


def fit_minimax(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    basis: Basis,
    ridge_f: float = 1e-3,
    ridge_g: float = 1e-3,
) -> np.ndarray:
    """α, from the rows."""
    return solve(moments(outcomes, treatments, basis), ridge_f, ridge_g)[0]


def predict(alpha: np.ndarray, basis: Basis, x: np.ndarray) -> np.ndarray:
    """f(x) = αᵀφ(x)."""
    return basis(x) @ alpha
