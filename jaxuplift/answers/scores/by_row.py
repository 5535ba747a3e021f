"""The row scores themselves, for an estimand of the user's own."""

import numpy as np
from jax import Array

from jaxuplift.answers.scores.means import row_scores
from jaxuplift.answers.scores.terms import WEIGHTED_TARGETS
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.minimax.model import as_result


def scores(key: Array, data: SeparateLabels) -> Array:
    """Each outcome row's doubly robust score Γ, whose mean given x is the uplift there.

        Γ = f(x) + V(x)⁻¹·(d·ỹ - R·f(x))

    f is the uplift, fitted without the row, d the lever, and ỹ the residual outcome. For any
    a(x), the mean of a·Γ estimates that of a·u. In a cross-section, the mean of Γ by the rows'
    weights is the plain `average_uplift`. A row that this would leave out has a score of NaN.

    The scatter of the scores is only the outcome table's part of an error. It leaves out the noise
    of the treatment side, any effects that the populations have of their own, and on a panel the
    regions' shocks. So a standard error from them alone is too small, unless the rates are exact
    and people were assigned by lot. `average_uplift`, `linear_projection` and `jackknife` count
    both tables. It runs on the host.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`, in memory.

    Returns:
        An array of (rows,), or (rows, treatments) for several, in the order of the outcome rows.

    >>> gamma = ju.scores(key, data)
    >>> bool(abs(gamma.mean() - ju.average_uplift(key, data).value) < 1e-4)
    True
    """
    check_data(data)
    fitted = row_scores("scores", key, data)
    scored = fitted.source.sample
    columns = []
    for j in fitted.treatments():
        domain = fitted.domain([j])
        if not is_identified(domain.strength) or domain.target in WEIGHTED_TARGETS:
            raise ValueError(
                f"The rates of {data.encoding.treatments[j]!r} are too rough to divide by at each "
                "row, so there are no scores. average_uplift gives what these data can bear."
            )
        is_kept = (domain.kept(scored) > 0) & scored.layout.is_counted
        columns.append(np.where(is_kept, scored.gamma(j).value, np.nan))
    return as_result(np.column_stack(columns))
