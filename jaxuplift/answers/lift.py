"""The lift: what the treatment added in total, per unit, and relative to the rest."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax import Array

from jaxuplift.answers.average import check_request
from jaxuplift.answers.panel_lift import panel_lift
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.whole_lift import whole_lift
from jaxuplift.data.estimate import by_treatment
from jaxuplift.data.large import Data, sample_of
from jaxuplift.data.status import warn
from jaxuplift.data.tables import SeparateLabels, check_complete
from jaxuplift.panels.absent import rows_by_cell
from jaxuplift.panels.doubts import panel_doubts
from jaxuplift.uplift.counting import counts_rows
from jaxuplift.uplift.doubts import doubts_of_the_table
from jaxuplift.uplift.sources import panel_comparison


def lift(key: Array, data: Data, *, level: float = 0.95) -> Any:
    """The added outcome in total, per unit of treatment and relative to the rest, as a `Lift`.

    On a panel, the tested cells' sums and rates are predicted from the untested cells, and the lift
    is what they exceed that by. So it counts any customers that the test brought, unless the data
    have `rows="fixed"`. With no periods, and for a budget that is always on, it is what the whole
    treatment added. A weighted total is over the people that the rows stand for. With several
    treatments, the result is a dict.

    >>> found = ju.lift(key, data)
    >>> found.per_unit.lower > 0, found.placebo
    (True, None)
    """
    check_request("lift", key, data, None, level)
    check_complete(sample := sample_of(data))
    treatments, is_panel = range(len(data.encoding.treatments)), data.encoding.is_panel
    of_sums = is_panel and counts_rows(sample)
    if of_sums or sample.table_of("outcomes").tested is not None:
        comparison = panel_comparison(key, data)
        for doubt in (
            *panel_doubts(comparison, sample),
            *doubts_of_the_table(sample, of_sums=of_sums),
        ):
            warn(doubt)
        found = [panel_lift(comparison, sample, j, level) for j in treatments]
    else:
        scores = row_scores("lift", key, data)
        found = [whole_lift(scores, j, level) for j in treatments]
    notes = tuple(_assumptions(sample)) if is_panel else ()
    found = [dataclasses.replace(one, notes=one.notes + notes) for one in found]
    return by_treatment(data.encoding.treatments, found)


def _assumptions(data: SeparateLabels) -> Iterator[str]:
    if data.rows == "fixed":
        yield 'The rows are a sample or a roster (rows="fixed"), so new customers are not counted.'
    elif rows_by_cell(data).max() > 1:
        yield (
            "The total counts any change in the number of rows, such as new customers. If they "
            'are a sample or a roster, pass rows="fixed".'
        )
    if data.table_of("outcomes").tested is None:
        yield (
            "The budget was always on, so there was no test. This assumes that its ups and downs "
            "did not follow each region's demand, that its return is the same at every amount, "
            "and that nothing carries over."
        )
