"""The estimator of "Uplift Modeling from Separate Labels" (Yamane et al., 2018), in pure JAX.

The uplift u solves E[w | x]·u(x) = 2·E[z | x], for a label z of the outcome table and a label w of
the treatment table. The paper finds it as the f of the saddle point of

    J(f, g) = 2·E[w·f(x)·g(x)] - 4·E[z·g(x)] - E[g(x)²].

Read in this order:

    bases            the features φ of f, and ψ of the critic g
    labels           z and w, from the rows
    moments          A, b and C, which are all that J needs to know of the rows' `sums`
    saddle           J for linear models, and its exact saddle point
    adjusting        the same moments with the baseline taken out, and their default `penalties`
    closed_form      `fit_minimax`
    jackknife        standard errors from a gradient, as for the `average` uplift
    updates          J for any two functions, and gradient steps towards its saddle point
    training         the loop around those steps
    sweep            cross-validation of the bandwidth and the penalties
    bounds           the paper's bounds on the error

Nothing here needs `fit`, its learner or its stages.
"""
