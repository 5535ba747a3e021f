"""Separate labels cut from a jointly labelled trial, to test methods on real outcomes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxuplift.core import checks
from jaxuplift.core.data import SeparateLabels, separate_labels
from jaxuplift.core.encoding import treatment_indicator


def split_trial(
    key: Array,
    x: Any,
    y: Any,
    t: Any,
    policies: Sequence[Any],
    propensity: Any = None,
    *,
    treated: Any = None,
) -> SeparateLabels:
    """Subsample a trial into four disjoint samples that follow two policies (Appendix L).

    `policies` is the chance of treatment in population 0 and in population 1: each a number, an
    array with one per row, or a function of x. `propensity` is the trial's own, by default the
    share treated. A row is kept with probability c·p_k(t | x) / p(t | x), where c is one number
    for all rows, so that p(x) is not distorted.

    >>> x, t = np.arange(4000.0), np.arange(4000) % 2
    >>> table = ju.split_trial(key, x, x + t, t, policies=(1.0, 0.0)).treatments
    >>> bool((table.label == 1 - table.population).all())
    True
    """
    checks.same_rows({"x": x, "y": y, "t": t})
    if len(policies) != 2:
        raise ValueError("policies must be a pair, for population 0 and population 1.")
    x, y = checks.matrix(x, "x"), checks.numbers(checks.flat(y, "y"), "y")
    t = np.asarray(treatment_indicator(t, treated, "t", both=True))
    own = np.asarray(
        checks.per_row(t.mean() if propensity is None else propensity, len(t), "propensity")
    )
    wanted = np.stack(
        [checks.per_row(p(x) if callable(p) else p, len(t), "A policy") for p in policies]
    )
    checks.within(own, 0, 1, "propensity")
    checks.within(wanted, 0, 1, "A policy", closed=True)
    ratios = np.stack([(1 - wanted) / (1 - own), wanted / own])  # by treatment, population and row
    part, chance = np.asarray(jax.random.uniform(key, (2, len(t))))
    part = (4 * part).astype(int)
    kept = chance * ratios.max() < ratios[t.astype(int), part % 2, np.arange(len(t))]
    first, second = kept & (part < 2), kept & (part >= 2)
    return separate_labels(
        (x[first], y[first], part[first] % 2), (x[second], t[second], part[second] % 2)
    )
