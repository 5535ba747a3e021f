"""Shapley values of a model's predicted uplift, by the user's own columns.

A coalition S of columns is worth v(S) = mean over background rows b of f(x on S, b elsewhere): the
interventional value of Lundberg and Lee (2017) and Janzing, Minorics and Blöbaum (2020).
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import by_treatment
from jaxuplift.data.printing import aligned, html_table, number, progress_bar
from jaxuplift.data.status import warn
from jaxuplift.minimax.model import Model, check_model, encoded_rows, predict_rows
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.tracing import host_only

# Every coalition is tried up to so many columns, against every background row if that takes no
# more predictions than these: some seconds' worth.
_FEW_COLUMNS = 8
_EXACT_PREDICTIONS = 2**24
# Otherwise background rows are drawn to fill so many predictions, but never fewer than these.
_PREDICTIONS = 2**20
_FEWEST_DRAWS = 32
_FEW_ROWS = 100  # fewer are given the same effort each as these, and so take less time
_CANDIDATES = 1024  # background rows to draw from, which give its mean to 3% of its spread
_MIXED_NUMBERS = 2**23  # in the rows that are predicted at once
_PRINTED_COLUMNS = 20


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Each column's part in each row's uplift: `base + values.sum(axis=1)` is the prediction."""

    names: tuple[str, ...]  # of the columns, as the user has them
    base: float  # the mean prediction over the background
    values: np.ndarray  # (rows, columns)
    is_exact: bool  # or else the background, and among many columns the coalitions, were sampled
    x: np.ndarray  # the encoded rows
    encoding: Encoding

    def order(self) -> np.ndarray:
        """The columns' positions, by falling mean absolute value."""
        return np.argsort(-np.abs(self.values).mean(axis=0), kind="stable")

    def table(self) -> dict[str, list[Any]]:
        """A row per column, largest first, as columns for a pandas or Polars `DataFrame`."""
        values = self.values[:, self.order()]
        return {
            "column": [self.names[i] for i in self.order()],
            "mean_absolute": np.abs(values).mean(axis=0).tolist(),
            "lowest": values.min(axis=0).tolist(),
            "highest": values.max(axis=0).tolist(),
        }

    def _summary(self) -> str:
        kind = "Exact" if self.is_exact else "Sampled"
        base = number(self.base)
        return f"{kind} Shapley values of {len(self.values):,} row(s), about a base of {base}."

    def __repr__(self) -> str:
        return f"{aligned(self.table(), _PRINTED_COLUMNS)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return html_table(self.table(), self._summary())


class _Coalitions(NamedTuple):
    """The Shapley values are `v(members) @ weights`."""

    members: np.ndarray  # (coalitions, columns): whether each column is the row's own
    weights: np.ndarray  # (coalitions, columns)


class _Game(NamedTuple):
    model: Model
    column: np.ndarray  # the user's column of each encoded feature

    def values(
        self, rows: np.ndarray, others: np.ndarray, coalitions: _Coalitions, progress: bool
    ) -> np.ndarray:
        """The mean over the other rows, as rows by columns by treatments."""
        is_own = coalitions.members[:, self.column]
        pairs = max(_MIXED_NUMBERS // is_own.size, 1)
        other_step = min(pairs, len(others))
        step = pairs // other_step
        worth = np.zeros((len(rows), len(is_own), len(self.model.encoding.treatments)))
        blocks = [*itertools.product(range(0, len(rows), step), range(0, len(others), other_step))]
        for i, j in progress_bar(progress, "explain", iterable=blocks):
            own = rows[i : i + step, None, None]
            mixed = np.where(is_own, own, others[j : j + other_step, None])
            uplift = np.asarray(predict_rows(self.model, mixed.reshape(-1, len(self.column))))
            worth[i : i + step] += uplift.reshape(*mixed.shape[:3], -1).sum(axis=1, dtype=float)
        return coalitions.weights.T @ worth / len(others)


def explain(model: Model, x: RowsLike, *, background: Any = None, progress: bool = True) -> Any:
    """Shapley values of the predicted uplift, as an `Explanation`, or a dict of one per treatment.

    A column's value is how far it moves a row's prediction from the mean over the `background`
    rows, which are x itself by default. A category counts as one column. The values explain the
    model: they have no interval, and do not say what changing a column would cause.

    They are exact up to 8 columns, unless there are so many rows that the background is sampled.
    Beyond that, orders of the columns are sampled too. They always add up, and repeat exactly.

    Args:
        model: a fitted `Model`.
        x: rows by features: an array, or a frame with the model's columns.
        background: the rows whose mean prediction is the base.
        progress: whether a long run shows a progress bar.

    Returns:
        An `Explanation`, with values as rows by columns. With several treatments, a dict of those.

    >>> model = ju.fit_minimax(data, ju.LinearBasis())
    >>> why = ju.explain(model, draw.x_test[:50])
    >>> np.allclose(why.base + why.values.sum(axis=1), ju.predict(model, why.x), atol=1e-5)
    True
    """
    host_only("explain", model, x, background)
    check_model(model)
    rows = _encoded(model, x, "x")
    others = rows if background is None else _encoded(model, background, "background")
    if background is None and len(rows) == 1:
        warn("One row is its own mean, so its values are all 0. Pass other rows as background=.")
    sources = model.encoding.sources()[: len(model.encoding.names)]
    names = tuple(dict.fromkeys(sources))
    column = np.array([names.index(source) for source in sources], int)

    predicted = np.asarray(predict_rows(model, others), float)
    per_row = len(others) * 2 ** min(len(names), _FEW_COLUMNS)
    is_cheap = len(rows) * per_row <= _PREDICTIONS // 2
    is_affordable = max(len(rows), _FEW_ROWS) * per_row <= _EXACT_PREDICTIONS
    is_exact = len(names) <= _FEW_COLUMNS and (is_cheap or is_affordable)
    game = _Game(model, column)
    if is_exact:
        base = predicted.mean(axis=0)
        values = game.values(rows, others, _all_coalitions(len(names)), progress)
    else:
        base, values = _sampled(game, rows, others, predicted, background is None, progress)
    explanations = [
        Explanation(names, float(base[j]), values[:, :, j], is_exact, rows, model.encoding)
        for j in range(len(base))
    ]
    return by_treatment(model.encoding.treatments, explanations)


def _encoded(model: Model, x: RowsLike, name: str) -> np.ndarray:
    checks.refuse_lazy(x)
    rows = np.asarray(encoded_rows(model, x))
    if not rows.size:
        raise ValueError(f"{name} has no rows or no columns, so there is nothing to explain.")
    return np.asarray(checks.on_device(rows))


def _evenly(order: np.ndarray, most: int) -> np.ndarray:
    """A systematic sample."""
    count = min(most, len(order))
    return order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]


def _draws(rows: int, columns: int) -> int:
    coalitions = 2**columns if columns <= _FEW_COLUMNS else 2 * columns
    return int(np.clip(_PREDICTIONS // (rows * coalitions), _FEWEST_DRAWS, _CANDIDATES))


def _herded(x: np.ndarray, count: int) -> np.ndarray:
    """The positions of rows whose means and variances match those of all (Welling, 2009).

    That leaves a third of a systematic sample's error in the values. If all the rows can be
    afforded, each is taken equally often.
    """
    if count >= len(x):
        return np.tile(np.arange(len(x)), -(-count // len(x)))

    def standardised(values: np.ndarray) -> np.ndarray:
        return ratio(values - values.mean(axis=0), values.std(axis=0))

    z = standardised(x.astype(float))
    features = np.hstack([z, standardised(np.round(z**2, 9))])
    distance = np.sum(features**2, axis=1)
    chosen = []  # of their sum from 0, with each next row
    for _ in range(count):
        chosen.append(distance.argmin())
        distance += 2 * features @ features[chosen[-1]]
        distance[chosen[-1]] = np.inf
    return np.array(chosen)


def _coalitions(columns: int) -> Iterator[_Coalitions]:
    """For each background row in turn: every coalition, or those along a random order."""
    if columns <= _FEW_COLUMNS:
        yield from itertools.repeat(_all_coalitions(columns))
    rng = np.random.default_rng(0)
    while True:
        yield _along(rng.permutation(columns))


def _all_coalitions(columns: int) -> _Coalitions:
    members = np.array([*itertools.product([False, True], repeat=columns)])
    others = members.sum(axis=1, keepdims=True) - members
    weights = 1 / (columns * special.comb(columns - 1, others))
    return _Coalitions(members, np.where(members, weights, -weights))


def _along(place: np.ndarray) -> _Coalitions:
    """Columns join in one order and then in its reverse, which is exact for any pair's product."""
    size = np.arange(len(place) + 1)[:, None]
    gains = (1.0 * (place + 1 == size) - (place == size)) / 2
    return _Coalitions(np.vstack([place < size, place >= size]), np.vstack([gains, -gains]))


def _sampled(
    game: _Game,
    rows: np.ndarray,
    background: np.ndarray,
    predicted: np.ndarray,
    is_own_background: bool,
    progress: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The base and the values, against a few of the background's rows, which are `predicted`.

    The background's own values average 0. As a control variate, that takes the error of those few
    out of every main effect. For that mean, each draw needs to meet only its share of the rows.
    """
    columns = game.column.max() + 1
    kept = _evenly(np.argsort(predicted.sum(axis=1), kind="stable"), _CANDIDATES)
    count = _draws(max(len(rows), _FEW_ROWS), columns)
    drawn = kept[_herded(np.hstack([background[kept], predicted[kept]]), count)]
    controls = background[np.random.default_rng(0).permutation(kept)]
    shares = _coupling(len(drawn), len(kept)) * (not is_own_background)

    values = np.zeros((len(rows), columns, predicted.shape[1]))
    centre = np.zeros(values.shape[1:])
    with progress_bar(progress, "explain", total=len(drawn)) as bar:
        for draw, share, coalitions in zip(drawn, shares, _coalitions(columns), strict=False):
            explained = np.concatenate([rows, controls[share > 0]])
            found = game.values(explained, background[[draw]], coalitions, progress=False)
            values += found[: len(rows)] / len(drawn)
            centre += np.tensordot(share[share > 0], found[len(rows) :], 1)
            bar.update()
    if is_own_background:
        centre = values.mean(axis=0)
    return predicted[drawn].mean(axis=0) + centre.sum(axis=0), values - centre


def _coupling(first: int, second: int) -> np.ndarray:
    """Weights on few pairs, under which the members of either side count equally."""
    a, b = np.linspace(0, 1, first + 1)[:, None], np.linspace(0, 1, second + 1)[None]
    return np.maximum(np.minimum(a[1:], b[:, 1:]) - np.maximum(a[:-1], b[:, :-1]), 0)
