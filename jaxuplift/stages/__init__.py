"""The stages of `fit`. Start with `fit.py`, which lists them.

    rates/          π(x, k), from the treatment side
    residuals       the outcome rows with their lever d and their residual outcome ỹ, by way of
      effects         the fixed effects, and any line on many confounding columns
      lever           d, and its variance V(x)
      baseline        E[y | x]
      first_stage     how far the treatment really moves with d
      instrument      V⁻¹d, and where that can be trusted
    uplift          the held-out regression ỹ ≈ dᵀf(x)
    all_rows        one step from a sample's f to that of a table that is not loaded
    own_effects     effects that the populations have of their own
    model           the fitted uplift as a `Model`, with its `covariance`

`rows` has the types that they hand on, and `doubts` what they give reason to say. The other files
lend these stages to the paper's estimators, and take the user's own nuisances.
"""
