"""The two tables, as one pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values

TABLES = ("outcomes", "treatments")


class Table(NamedTuple):
    """The rows of one table. Every field that is present has one entry per row."""

    x: Values
    label: Values  # y; or t, which is rows by treatments if there are several
    population: Values  # a position in the encoding's populations
    weight: Values
    cluster: Values | None = None
    density_ratio: Values | None = None  # p(x) / p_k(x), from `reweight`
    mean: Values | None = None  # E[label | x], out of fold
    # The paper's case of two populations and one treatment has two more.
    share: Values | None = None  # P(population 0 | x), out of fold
    gap: Values | None = None  # π_0(x) - π_1(x)

    @property
    def mass(self) -> Values:
        return self.weight if self.density_ratio is None else self.weight * self.density_ratio

    @property
    def sign(self) -> Values:
        """s: +1 for population 0 and -1 for population 1."""
        return (1 - 2 * self.population).astype(self.x.dtype)

    @property
    def residualized(self) -> bool:
        return self.mean is not None and self.share is not None

    def residuals(self) -> tuple[Values, Values, Values]:
        """The label and s, each less its mean given x, and v(x), the variance of s given x."""
        assert self.mean is not None
        assert self.share is not None
        centre = 2 * self.share - 1
        return self.label - self.mean, self.sign - centre, 1 - centre**2

    def lever(self) -> Values:
        """s̃·δ: how far the population moves the chance of treatment, so ỹ per unit of uplift."""
        assert self.gap is not None
        return self.residuals()[1] * self.gap / 2


class RowRates(NamedTuple):
    """The rates π(x, k) at each row's x, as they would be if x told nothing about k."""

    own: Values  # (rows, treatments): of the row's own population
    centre: Values  # (rows, treatments): their mean over the populations
    variance: Values  # (rows, treatments, treatments): their covariance over the populations
    with_overall: Values  # the same of the populations' overall rates with them

    def apart(self) -> Values:
        return self.own - self.centre


class Annex(NamedTuple):
    """What only some tables have. Every field that is present has one entry per row."""

    controls: Values | None = None
    cell: Values | None = None  # an outcome row's cell in the report, or -1 for no treatment data
    noise: Values | None = None  # in a table of cells, the variance of each label
    known: RowRates | None = None  # from `with_nuisances`
    lever: Values | None = None  # (rows, treatments), from `residualize` beyond the paper's case
    contrast: Values | None = None  # beside it, the lever whitened to the size of a sign
    response: Values | None = None  # (rows, contrasts, treatments): unbiased for E[contrast·t̃]
    strata: Values | None = None  # (rows, strata): positions among their levels
    unit: Values | None = None  # with strata and no cells: the row's among `units`, or -1
    # In a panel, whether an outcome row's cell is tested. On the treatment side it is the user's
    # mark, or if the encoding names none, whether there was any exposure.
    tested: Values | None = None
    # In a sample of a table that is not loaded: a word that decides the row's fold, and how many
    # of the table's rows it stands for.
    identity: Values | None = None
    copies: Values | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class SeparateLabels:
    """An outcome table and a treatment side. Build it with `separate_labels` or `from_frames`."""

    outcomes: Table | None
    treatments: Table | None  # rows, or the cells of a report
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    clusters: int = dataclasses.field(default=0, metadata={"static": True})
    annexes: tuple[Annex, Annex] = (Annex(), Annex())
    rates: Any = None  # the result of `fit_rates`, in place of the treatment table
    fitted: Any = None  # the nuisances, after `cross_fit`
    # Whether each population lies within one cluster, so that folds must cut through clusters.
    nested: bool = dataclasses.field(default=False, metadata={"static": True})
    # With strata, what has a rate of its own: a population and its nested and crossed levels.
    units: Values | None = None
    # The part of the outcomes' weight whose population or level the other side lacks.
    dropped: float = dataclasses.field(default=0.0, metadata={"static": True})
    # What only the user knows: see `from_frames`.
    assigned: str = dataclasses.field(default="populations", metadata={"static": True})
    rows: str = dataclasses.field(default="counted", metadata={"static": True})
    absent: int | str | None = dataclasses.field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        shapes = [f"{name} {np.shape(table.x)}" for name, table in self.tables().items()]
        shapes += ["fitted rates"] * (self.rates is not None)
        labels = checks.show(self.encoding.populations)[1:-1]
        return f"SeparateLabels({', '.join(shapes)}, populations ({labels}))"

    def tables(self) -> dict[str, Table]:
        """The tables that are present, by name."""
        return {name: getattr(self, name) for name in TABLES if getattr(self, name) is not None}

    def annex(self, name: str) -> Annex:
        return self.annexes[TABLES.index(name)]

    def map(self, change: Callable[[str, Table], Table]) -> "SeparateLabels":
        changed: dict[str, Any] = {name: change(name, t) for name, t in self.tables().items()}
        return dataclasses.replace(self, **changed, fitted=None)

    def map_annexes(self, change: Callable[[str, Annex], Annex]) -> "SeparateLabels":
        first, second = (
            change(n, self.annex(n)) if n in self.tables() else Annex() for n in TABLES
        )
        return dataclasses.replace(self, annexes=(first, second), fitted=None)

    def both(self) -> tuple[Table, Table]:
        if self.outcomes is None or self.treatments is None:
            raise ValueError("This needs both tables, but the data hold only one.")
        return self.outcomes, self.treatments

    def outcome_table(self) -> Table:
        """The outcomes, of data that also have a treatment side: rows, cells or fitted rates."""
        return self.both()[0] if self.rates is None or self.outcomes is None else self.outcomes

    @property
    def has_cells(self) -> bool:
        return self.annex("treatments").noise is not None

    @property
    def is_papers_case(self) -> bool:
        """Two populations, one treatment, and rows with only the same features in both tables."""
        encoding = self.encoding
        plain = encoding.shared_names is None and not encoding.control_names
        plain = plain and self.rates is None and not self.has_cells and not encoding.strata
        return plain and (len(encoding.populations), len(encoding.treatments)) == (2, 1)


def with_assignment(data: SeparateLabels, assigned: Any) -> SeparateLabels:
    if not isinstance(assigned, str) or assigned not in ("populations", "rows"):
        raise ValueError(f'assigned= takes "populations" or "rows", not {assigned!r:.80}.')
    if assigned == "rows" and data.encoding.is_panel:
        raise ValueError('A panel compares whole regions, so it cannot have assigned="rows".')
    return dataclasses.replace(data, assigned=assigned)


def check_data(data: Any) -> None:
    if isinstance(getattr(data, "sample", None), SeparateLabels):
        raise checks.needs_memory()
    if not isinstance(data, SeparateLabels):
        raise ValueError(f"Expected data from separate_labels, not {type(data).__name__}.")


def check_complete(data: SeparateLabels, fewest: int = 1) -> None:
    """Refuse data that cannot be fitted on their own, as a batch or a subset may be."""
    check_data(data)
    labels = data.encoding.populations
    for name, table in data.tables().items():
        if is_traced((table.weight, table.population)):
            continue
        counted = np.asarray(table.population)[np.asarray(table.weight) > 0]
        sizes = np.bincount(counted, minlength=len(labels))
        needed = 1 if name == "treatments" and data.has_cells else fewest
        # Among many populations some may be small, or absent from a holdout.
        if len(labels) > 2 and np.count_nonzero(sizes) > 1 and sizes.sum() >= 2 * needed:
            continue
        if sizes.min() < needed:
            raise ValueError(
                f"The sample of population {labels[sizes.argmin()]!r} in {name} is empty or too "
                f"small: it has {sizes.min()} row(s) of positive weight, and needs {needed}."
            )
