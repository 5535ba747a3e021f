"""The sample's residuals, made to show the noise of the whole table.

They get the table's means in each place and its sums in each cluster, and are shrunk within places
by the square root of the sampling fraction. A formula for an error or a test then gives on the
sample what it would on all rows.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.large import Batch, PlaceMeans, Stream
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values
from jaxuplift.uplift.large.carrier import Carried


class ResidualSums(NamedTuple):
    places: PlaceMeans  # of the residual and its square
    clusters: Values  # (clusters, treatments): of the residual times the lever


def residual_sums(found: Carried, batch: Batch, lever: Values) -> ResidualSums:
    residual, counted = found.residual, found.rows.weight > 0
    places = batch.means(np.column_stack([residual, residual**2]), counted)
    return ResidualSums(
        places, _by_cluster(found.data, (batch.weight() * residual)[:, None] * lever)
    )


def _by_cluster(data: SeparateLabels, values: Values) -> Values:
    cluster = data.outcome_table().cluster
    return values[:0] if cluster is None else group_sums(values, np.asarray(cluster), data.clusters)


def place_means(sums: ResidualSums, before: Carried, now: Carried, stream: Stream) -> np.ndarray:
    """The table's mean residual at each row's place, now that the uplift has changed a little.

    That is the difference estimator: the exact mean before, plus the change in the sample.
    """
    change = stream.sample_means((now.residual - before.residual)[:, None], now.rows.weight)
    return (sums.places.value() + change)[stream.place, 0]


def calibrated(
    sums: ResidualSums, before: Carried, now: Carried, lever: Values, stream: Stream
) -> np.ndarray:
    counted = now.rows.weight > 0
    weight = np.asarray(now.data.outcome_table().weight, float) * counted

    def within_places(values: np.ndarray) -> np.ndarray:
        return values - stream.sample_means(values[:, None], weight)[stream.place, 0]

    first, second = sums.places.value().T
    _, totals, squares = stream.powers
    part = ratio(weight, np.bincount(stream.place, weight)[stream.place])
    inner, left = within_places(now.residual), 1 - ratio(squares, totals**2)
    in_table = ratio(sums.places.weight @ (second - first**2), sums.places.weight @ left)
    in_sample = ratio(weight @ inner**2, weight @ (1 - part))
    found = inner * np.sqrt(max(ratio(in_table, in_sample), 0) * stream.thinning(weight))
    means = place_means(sums, before, now, stream)

    if (cluster := now.data.outcome_table().cluster) is not None:
        weighted = weight[:, None] * lever
        unchanged = means + found - (now.residual - before.residual)
        missing = sums.clusters - _by_cluster(now.data, weighted * unchanged[:, None])
        slopes = ratio(missing, _by_cluster(now.data, weighted * lever))
        found = within_places(found + np.sum(slopes[np.asarray(cluster)] * lever, axis=1))
    return counted * (means + found)
