"""The moments with the baseline taken out: Robinson's partialling out, within the critic's span.

The paper's b carries the whole of E[y | x] as noise, and as bias if the populations differ in x.
Let ψ̃ = (1, ψ), with the Gram matrix G_k in the outcomes of population k, and H_k in its treatments.
A bar is a mean over the populations. Each table is regressed on ψ̃,

    b_k ← b_k - b̄·Ḡ⁻¹·G_k,        A_k ← A_k - Ā·H̄⁻¹·H_k,

before the populations are compared. The tables may differ in x too. So A_k is carried over to the
outcomes by H_k⁻¹·G_k, as in two-sample two-stage least squares (Inoue and Solon, 2010), and there
loses its baseline again. All that needs no key and no further pass over the rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data.tables import FEW_POPULATIONS, TABLES
from jaxuplift.minimax.labels import population_scale
from jaxuplift.minimax.moments import Moments, contrasts
from jaxuplift.minimax.sums import Sums, population_signs
from jaxuplift.numerics.linalg import add_ridge, dot, einsum, or_one, penalised, ratio
from jaxuplift.numerics.solvers import solve_definite
from jaxuplift.numerics.values import Values

# The baseline's ridge, as a part of each feature's mean square, and for each root of their number.
# It is about ten times what rounding to float32 does to a Gram matrix.
BASELINE_RIDGE = 1e-6
# That of carrying A over, as a part of each feature's variance. Along weaker directions the tables'
# difference is mostly chance.
_CARRYING_RIDGE = 1e-3


class Objective(NamedTuple):
    """All that the objective of linear models needs. `Moments` have the paper's, by these names."""

    A: Array
    b: Array
    C: Array


class TableResiduals(NamedTuple):
    """One table's means, by population. Their last axis is of ψ̃."""

    products: Array  # of what the baseline leaves of y, or of each treatment's w·φ
    grams: Array


def adjusted(moments: Moments) -> Objective:
    """Labels that are residual ones already stay as they are."""
    if moments.groups == 1:  # on the lever, the outcome rows have given both A and b
        return Objective(moments.A, moments.b, moments.C)
    outcomes, treatments = (table_residuals(moments, table) for table in TABLES)
    return compared(moments, outcomes, treatments)


def compared(
    moments: Moments,
    outcomes: TableResiduals,
    treatments: TableResiduals,
    ridge: Array | None = None,
) -> Objective:
    """The populations' contrasts, over the outcomes' distribution of x.

    Args:
        ridge: the penalty in carrying A over, if not the default.
    """
    C = moments.C
    share = moments.shares()
    G, H = (einsum("k,kij->ij", share, table.grams) for table in (outcomes, treatments))
    if ridge is None:
        means = H[0] * (len(H) > len(C))  # if the first is the constant
        variance = jnp.maximum(jnp.diag(H) - ratio(means**2, H[0, 0]), 0)
        ridge = _CARRYING_RIDGE * variance + _least_ridge(H, len(C))

    def carried(products: Array, there: Array, here: Array) -> Array:
        return products + dot(products, solve_definite(penalised(here, ridge), there - here))

    # One of many populations is too small for a Gram matrix of its own. Residual labels need none.
    if moments.groups > FEW_POPULATIONS or moments.residualized:
        A = carried(treatments.products, G, H)
    else:
        A = jax.vmap(carried)(treatments.products, outcomes.grams, treatments.grams)
        A = _less_baseline(A, outcomes.grams, share, len(C))

    def contrast(means: Array) -> Array:
        means = means[..., -len(C) :]
        return (means[0] - means[1]) / 2 if moments.groups == 2 else contrasts(means, share)

    return Objective(contrast(A), contrast(outcomes.products[:, 0]), C)


def _less_baseline(products: Array, grams: Array, share: Array, features: int) -> Array:
    """Each population's means, less what one regression for all of them explains."""
    pooled = einsum("k,kij->ij", share, grams)
    pooled = add_ridge(pooled, _least_ridge(pooled, features))
    baseline = solve_definite(pooled, einsum("k,kri->ir", share, products))
    return products - einsum("ir,kij->krj", baseline, grams)


def table_residuals(moments: Moments, table: str) -> TableResiduals:
    sums = moments.whole(table)
    is_raw = table not in moments.residualized
    share = moments.shares()
    signs = jnp.asarray(population_signs(moments.groups))
    if is_raw:
        scale: Values = ratio(1.0, sums.weight)
    else:  # the residual labels have allowed for the populations' sizes
        scale = 2 * population_scale(sums.weight, residualized=True)
    if is_raw and sums.totals is not None:
        sums = sums.raised(-dot(share * scale * signs, sums.totals.label))

    products, grams = _with_a_constant(sums)
    products = products * (scale * signs)[:, None, None]
    grams = grams * scale[:, None, None]
    if is_raw:
        products = _less_baseline(products, grams, share, sums.gram.shape[-1])
    return TableResiduals(products, grams)


def _with_a_constant(sums: Sums) -> tuple[Array, Array]:
    """The sums of y·ψ̃ or of w·φψ̃ᵀ, and of ψ̃ψ̃ᵀ. Those of an older file lack the constant."""
    groups, size = sums.gram.shape[:2]
    products = (sums.signal if sums.cross is None else sums.cross).reshape(groups, -1, size)
    if sums.totals is None:
        return products, sums.gram
    first = sums.totals.label if sums.cross is None else sums.of_basis().signal
    top = jnp.column_stack([sums.totals.mass, sums.totals.critic])
    rest = jnp.concatenate([sums.totals.critic[:, :, None], sums.gram], axis=2)
    products = jnp.concatenate([first.reshape(groups, -1, 1), products], axis=2)
    return products, jnp.concatenate([top[:, None], rest], axis=1)


def _least_ridge(gram: Array, features: int) -> Array:
    """For the last features. Any constant before them has none."""
    is_feature = np.arange(len(gram)) >= len(gram) - features
    return BASELINE_RIDGE * features**0.5 * is_feature * or_one(jnp.diag(gram))
