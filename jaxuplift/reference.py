"""The paper's estimator and the textbook one in plain NumPy, written to read like the formulas.

It shares no code with the rest of the library: the tests check against it and the benchmarks time
it. A table is `(x, label, population)` or `(x, label, population, weight)`, with populations
coded 0, 1, ... and t as 0/1, a dose or rows by treatments. Nothing is checked. The paper's
arithmetic is in the precision of x.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

__all__ = [
    "adjusted_moments",
    "fit_adjusted",
    "fit_minimax",
    "gaussian",
    "moments",
    "objective",
    "predict",
    "saddle_step",
    "solve",
    "split_sample",
    "two_stage",
]

Basis = Callable[[np.ndarray], np.ndarray]
Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


def gaussian(centers: np.ndarray, bandwidth: Any) -> Basis:
    """φ(x) = exp(-‖(x - c) / bandwidth‖²), by one matrix product and in place."""
    origin = centers.mean(axis=0)
    bandwidth = np.asarray(bandwidth, centers.dtype)
    c = (centers - origin) / bandwidth

    def basis(x: np.ndarray) -> np.ndarray:
        x = (x - origin) / bandwidth
        exponent = x @ (2 * c.T)
        exponent -= np.einsum("ij,ij->i", x, x)[:, None]
        exponent -= np.einsum("ij,ij->i", c, c)
        return np.exp(exponent, out=exponent)

    return basis


def _rows(table: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """x, the label, the population, and the weight r of Appendix I over the table's size."""
    x, label, population = table[:3]
    weight = table[3] if len(table) == 4 else np.ones(len(x))
    totals = np.bincount(population, weight)
    r = weight / (len(totals) * totals[population])
    return x, np.asarray(label, x.dtype), population, np.asarray(r, x.dtype)


def moments(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    basis: Basis,
    critic: Basis | None = None,
) -> Moments:
    """A, b and C. With over two populations, A and b have a leading axis for each one's critic.

    Features are scaled by √r, so that BLAS sees each Gram matrix as symmetric.
    """

    def scaled(basis: Basis, x: np.ndarray, r: np.ndarray) -> np.ndarray:
        features = basis(x)
        in_place = None if np.may_share_memory(features, x) else features
        return np.multiply(features, np.sqrt(r)[:, None], out=in_place)

    x, y, k, r = _rows(outcomes)
    share = np.bincount(k, outcomes[3] if len(outcomes) == 4 else None)
    share = (share / share.sum()).astype(x.dtype)
    psi = scaled(critic or basis, x, r)
    b = _contrast((np.sqrt(r) * y)[:, None], psi, k, share)[..., 0, :]
    C = psi.T @ psi / 2

    x, t, k, r = _rows(treatments)
    psi = scaled(critic or basis, x, r)
    phi = psi if critic is None else scaled(basis, x, r)
    blocks = [_contrast(phi, psi, k, share, 2 * column - 1) for column in t.reshape(len(t), -1).T]
    return np.concatenate(blocks, axis=-2), b, C + psi.T @ psi / 2


def _contrast(
    left: np.ndarray, right: np.ndarray, k: np.ndarray, share: np.ndarray, label: Any = 1
) -> np.ndarray:
    """The sum of s·label·left·rightᵀ, or √ω times each population's mean less that of all."""
    if len(share) == 2:
        return (left * ((1 - 2 * k).astype(left.dtype) * label)[:, None]).T @ right
    left = left * np.reshape(label, (-1, 1)).astype(left.dtype)
    members = np.split(np.argsort(k), np.cumsum(np.bincount(k))[:-1])
    by_population = len(share) * np.stack([left[rows].T @ right[rows] for rows in members])
    omega = share / (2 * (1 - share @ share))
    return np.sqrt(omega)[:, None, None] * (by_population - np.tensordot(share, by_population, 1))


def solve(moments: Moments, ridge_f: float, ridge_g: float) -> tuple[np.ndarray, np.ndarray]:
    """α and β at the saddle point."""
    A, b, C = moments
    both = np.concatenate([A, b[..., None, :]], axis=-2)
    solved = np.linalg.solve(
        C + ridge_g * np.eye(len(C), dtype=C.dtype), both.reshape(-1, len(C)).T
    )
    solved = solved.T.reshape(both.shape)
    CA = solved[..., :-1, :]
    Cb = solved[..., -1, :]
    wide_A, wide_CA = (np.moveaxis(part, -2, 0).reshape(A.shape[-2], -1) for part in (A, CA))
    matrix = wide_A @ wide_CA.T + ridge_f * np.eye(len(wide_A), dtype=A.dtype)
    alpha = 2 * np.linalg.solve(matrix, wide_A @ Cb.ravel())
    return alpha, alpha @ CA - 2 * Cb


def objective(
    alpha: np.ndarray, beta: np.ndarray, moments: Moments, ridge_f: float, ridge_g: float
) -> float:
    """Ĵ(α, β)."""
    A, b, C = moments
    game = np.sum((2 * alpha @ A - 4 * b - beta @ C) * beta)
    return float(game + ridge_f * alpha @ alpha - ridge_g * np.sum(beta**2))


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
    new_beta = beta + rate * 2 * (alpha @ A - 2 * b - beta @ C - ridge_g * beta)
    seen = new_beta if alternating else beta
    pull = A @ seen if A.ndim == 2 else np.einsum("kij,kj->i", A, seen)
    return alpha - rate * 2 * (pull + ridge_f * alpha), new_beta


def fit_minimax(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    basis: Basis,
    ridge_f: float = 1e-3,
    ridge_g: float = 1e-3,
) -> np.ndarray:
    """The paper's α, from the rows."""
    return solve(moments(outcomes, treatments, basis), ridge_f, ridge_g)[0]


def adjusted_moments(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    basis: Basis,
    critic: Basis | None = None,
) -> Moments:
    """A, b and C, once y and each treatment's w·φ have lost their regression on (1, ψ)."""
    totals = np.bincount(outcomes[2], outcomes[3] if len(outcomes) == 4 else None)
    share = np.full(2, 0.5) if len(totals) == 2 else totals / totals.sum()
    share = share.astype(outcomes[0].dtype)

    def means(table: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """In each population: of (1, ψ) times its transpose, and of the label times it."""
        x, label, k, r = _rows(table)
        label = label.reshape(len(x), -1)
        label = label - (len(share) * share[k] * r) @ label
        grams = []
        products = []
        for rows in (np.flatnonzero(k == population) for population in range(len(share))):
            root = np.sqrt(len(share) * r[rows])[:, None]
            psi = np.hstack([root, (critic or basis)(x[rows])])
            psi[:, 1:] *= root
            left = root * label[rows]
            if table is treatments:
                phi = psi[:, 1:] if critic is None else root * basis(x[rows])
                left = (2 * label[rows][:, :, None] * phi[:, None]).reshape(len(rows), -1)
            grams.append(psi.T @ psi)
            products.append(left.T @ psi)
        return np.stack(grams), np.stack(products)

    def pooled(values: np.ndarray) -> np.ndarray:
        return np.tensordot(share, values, 1)

    def ridge(gram: np.ndarray) -> np.ndarray:
        part = 1e-6 * (len(gram) - 1) ** 0.5
        return part * np.diag(np.append(0, np.diag(gram)[1:])).astype(gram.dtype)

    def less_baseline(products: np.ndarray, grams: np.ndarray) -> np.ndarray:
        gram = pooled(grams) + ridge(pooled(grams))
        return products - np.linalg.solve(gram, pooled(products).T).T @ grams

    def contrast(values: np.ndarray) -> np.ndarray:
        if len(share) == 2:
            return (values[0] - values[1]) / 2
        return np.sqrt(share / (2 * (1 - share @ share)))[:, None, None] * (values - pooled(values))

    G, b = means(outcomes)
    H, A = means(treatments)
    A = less_baseline(A, H)
    # A is carried over to the outcomes' x: by each population's Gram matrices, if they are few.
    penalty = ridge(pooled(H)) + 1e-3 * np.diag(np.diag(pooled(H)) - pooled(H)[0] ** 2)
    if len(share) <= 16:
        A = less_baseline(A + A @ np.linalg.solve(H + penalty, G - H), G)
    else:
        A = A + A @ np.linalg.solve(pooled(H) + penalty, pooled(G - H))
    C = (G.mean(axis=0) + H.mean(axis=0))[1:, 1:] / 2
    return contrast(A)[..., 1:], contrast(less_baseline(b, G))[..., 0, 1:], C


def fit_adjusted(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    basis: Basis,
    ridge_f: float = 1e-3,
    ridge_g: float = 1e-3,
) -> np.ndarray:
    """α with the baseline taken out, for a basis that has no constant."""
    return solve(adjusted_moments(outcomes, treatments, basis), ridge_f, ridge_g)[0]


def predict(alpha: np.ndarray, basis: Basis, x: np.ndarray) -> np.ndarray:
    """f(x) = αᵀφ(x), as rows by treatments if α has a block for each of several."""
    features = basis(x)
    blocks = alpha.reshape(-1, features.shape[1])
    return features @ (alpha if len(blocks) == 1 else blocks.T)


def two_stage(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    *,
    spread: float = 0.0,
    clusters: Sequence[np.ndarray] | None = None,
    strata: Sequence[np.ndarray] | None = None,
) -> tuple[Any, Any]:
    """Two-sample two-stage least squares: a constant uplift, and its robust standard error.

    The columns of x are linear controls. The outcomes may have more, after those that the tables
    share. Each stage adds its sandwich (HC0) to the variance, the first by the delta method (Inoue
    and Solon, 2010). For exact rates, give one treatment row for each population.

    Args:
        spread: the standard deviation of the populations' own effects, which add to the variance.
        clusters: for each table, every row's cluster as 0, 1, ... A cluster may span the tables.
        strata: for each table, every row's label, or rows by several such columns. Both stages get
            a column for each level.

    Returns two numbers, or two arrays with an entry for each column of t.
    """
    x, y, k, w = _weighted(outcomes)
    x_t, t, k_t, w_t = _weighted(treatments)
    labels = t.reshape(len(t), -1)
    populations = np.eye(max(k.max(), k_t.max()) + 1)
    if strata is not None:
        flags = _flags(np.concatenate(strata))
        x, x_t = np.hstack([flags[: len(x)], x]), np.hstack([flags[len(x) :], x_t])
    origin = x.mean(axis=0)  # moves only the intercepts, which an offset would otherwise swamp
    x = x - origin
    x_t = x_t - origin[: x_t.shape[1]]

    instruments_t = np.column_stack([populations[k_t], x_t])
    instruments = np.column_stack([populations[k], x[:, : x_t.shape[1]]])
    first = _least_squares(instruments_t, w_t)
    coefficients = first @ labels

    regressors = np.column_stack([instruments @ coefficients, np.ones(len(x)), x])
    second = _least_squares(regressors, w)
    on_outcomes = second[: labels.shape[1]]
    uplift = on_outcomes @ y

    # How far each row's residual pulls the estimate. A rate that is too high lowers it.
    pulls = on_outcomes * (y - regressors @ (second @ y))
    pulls_t = -(on_outcomes @ instruments @ first) * (
        (labels - instruments_t @ coefficients) @ uplift
    )
    pulls = np.column_stack([pulls, pulls_t])
    if clusters is not None:
        pulls = np.stack([np.bincount(np.concatenate(clusters), pull) for pull in pulls])
    variance = np.sum(pulls**2, axis=1)
    variance += spread**2 * np.sum((on_outcomes @ populations[k]) ** 2, axis=1)
    return (uplift, np.sqrt(variance)) if t.ndim == 2 else (uplift[0], np.sqrt(variance[0]))


def split_sample(
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    strata: Sequence[np.ndarray],
    rng: np.random.Generator,
    splits: int = 40,
) -> float:
    """Split-sample instrumental variables (Angrist and Krueger, 1995): a constant uplift.

    The instrument z is a population's rate in a random half of the treatment rows, less its
    stratum's, and shrunk as if by two more rows. The estimate is Σ ω·cov(z, y) / Σ ω·cov(z, t),
    over the strata and the splits, with t from the other half. No row's noise is on both sides,
    so it needs no correction however small the populations and the strata are.

    Args:
        strata: for each table, every row's stratum as 0, 1, ...

    It takes one treatment, and ignores x and any weights.
    """
    _, y, k = outcomes[:3]
    _, t, k_t = treatments[:3]
    s, s_t = strata
    populations = max(k.max(), k_t.max()) + 1
    levels = max(s.max(), s_t.max()) + 1

    def centred(values: np.ndarray, level: np.ndarray) -> np.ndarray:
        return values - (np.bincount(level, values) / np.maximum(np.bincount(level), 1))[level]

    def covariances(z: np.ndarray, values: np.ndarray, level: np.ndarray) -> np.ndarray:
        products = np.bincount(level, centred(z, level) * values, levels)
        return products / np.maximum(np.bincount(level, minlength=levels) - 1, 1)

    top = bottom = 0.0
    for _ in range(splits):
        first = rng.random(len(t)) < 0.5
        sums = np.bincount(k_t[first], centred(t[first], s_t[first]), populations)
        z = sums / (np.bincount(k_t[first], minlength=populations) + 2)
        rows = (
            np.bincount(strata_of_rows, minlength=levels) for strata_of_rows in (s, s_t[~first])
        )
        omega = np.maximum(np.minimum(*rows) - 1, 0)
        top += omega @ covariances(z[k], y, s)
        bottom += omega @ covariances(z[k_t[~first]], t[~first], s_t[~first])
    return float(top / bottom)


def _flags(labels: np.ndarray) -> np.ndarray:
    columns = labels.reshape(len(labels), -1).T
    return np.hstack([column[:, None] == np.unique(column)[None] for column in columns])


def _weighted(table: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    x, label, population = table[:3]
    weight = table[3] if len(table) == 4 else np.ones(len(x))
    x, label, weight = (np.asarray(part, float) for part in (x, label, weight))
    return x, label, np.asarray(population), weight


def _least_squares(regressors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """(XᵀWX)⁺XᵀW, which takes labels to coefficients. No column's unit decides the rank."""
    root = np.sqrt(weight)
    size = np.linalg.norm(root[:, None] * regressors, axis=0)
    size[size == 0] = 1
    return np.linalg.pinv(root[:, None] * regressors / size, rtol=1e-10) * root / size[:, None]
