"""What the numbers in a table stand for: the columns, the populations and the treatments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.labels import Label, label_key, label_of, name_key


@dataclasses.dataclass(frozen=True)
class Stratum:
    """A column within whose levels the populations are compared.

    Its role is "nested" if each population lies in one level, and "crossed" if each has a rate of
    its own in every level. It is "additive" if there are too few rows for that, and "redundant" if
    another stratum's level tells this one's. A panel has one stratum, whose role is "period" and
    whose levels are in the order of time.
    """

    name: Label
    levels: tuple[Label, ...] = dataclasses.field(default=(), repr=False)
    role: str = ""
    has_rare_levels: bool = dataclasses.field(default=False, repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a table's columns and labels become numbers. It travels with data, moments and models.

    Pass `data.encoding` as `encoding=` for a holdout, a later batch or the other party's table.
    """

    names: tuple[str, ...]  # of the encoded features
    populations: tuple[Label, ...]  # the labels of populations 0, 1, ...
    treated: str | None = None  # the treated label, if it had to be named
    named: bool = False  # whether a frame's columns are matched by name
    _: dataclasses.KW_ONLY
    treatments: tuple[Label, ...] = ("t",)  # their names
    kind: str = "flags"  # or "arms", which exclude one another, or "doses"
    untreated: str | None = None  # the untreated label, where the labels are the user's own
    control_names: tuple[str, ...] = ()  # of the encoded controls
    shared_names: tuple[str, ...] | None = None  # those that the treatment side has, if not all
    strata: tuple[Stratum, ...] = ()
    region: Label | None = None  # in a panel, the column of the populations
    tested: Label | None = None  # and any that marks the cells of the test
    omits_small_groups: bool = False  # whether `fit_rates` has left out populations or levels

    @property
    def is_panel(self) -> bool:
        return any(self.has_role("period"))

    def effective_strata(self) -> list[Stratum]:
        """Those for which the tables have codes."""
        return [stratum for stratum in self.strata if stratum.role != "redundant"]

    def has_role(self, *roles: str) -> list[bool]:
        return [stratum.role in roles for stratum in self.effective_strata()]

    def categories(self) -> list[list[int]]:
        """The flags of each categorical column, as positions among the features and controls."""
        return []

    def rare_features(self) -> list[int]:
        """The positions of those that too few rows have. No model uses them."""
        return []

    def pooled(self, x: RowsLike) -> Any:
        """Encoded features, with the rare ones at 0."""
        rare = self.rare_features()
        if not rare:
            return x
        return x * ~np.isin(np.arange(len(self.names)), rare)[None]

    def anonymous(self) -> "Encoding":
        """As it is saved. A stratum with rare levels lists none, and learns them anew."""
        strata = (
            dataclasses.replace(stratum, levels=(), has_rare_levels=False)
            if stratum.has_rare_levels
            else stratum
            for stratum in self.strata
        )
        return dataclasses.replace(self, strata=tuple(strata))

    def by_name(self) -> bool:
        """Whether a frame's columns are matched by their names."""
        return self.named

    def features(self, x: RowsLike) -> Array:
        """The matrix that bases and networks see."""
        return checks.on_device(self.matrix(x, "x"))

    def matrix(self, x: RowsLike, name: str) -> Any:
        checks.refuse_lazy(x)
        if self.named and (present := column_names(x)) is not None:
            require_columns(self.names, present, name)
            x = np.column_stack([np.asarray(x[column]) for column in self.names])
        array = checks.matrix(x, name)
        if array.shape[1] != len(self.names):
            raise ValueError(
                f"{name} has {array.shape[1]} column(s), but {len(self.names)} are needed. "
                "A single row has shape (1, columns)."
            )
        return array

    def layout(self) -> Any:
        """Whatever must be equal for a feature to mean the same thing in two encodings."""
        return self.names

    def sources(self) -> tuple[str, ...]:
        """For each encoded feature and control, the name of the column that it comes from."""
        return self.names + self.control_names

    def origins(self) -> tuple[float, ...]:
        """What has been subtracted from each encoded feature."""
        return (0.0,) * len(self.names)

    def levels(self) -> dict[int, str]:
        """The level that each flag of a categorical feature stands for, by the flag's position."""
        return {}

    def label_at(self, position: int, value: float) -> Label:
        """An encoded feature's value as the user would write it."""
        return label_of(value + self.origins()[position] if self.origins()[position] else value)

    def shared_columns(self) -> list[int]:
        """Where the treatment side's columns stand among the features and then the controls."""
        position = {name: i for i, name in enumerate(self.names + self.control_names)}
        if self.shared_names is None:
            return list(range(len(self.names + self.control_names)))
        return [position[name] for name in self.shared_names]

    def argument_of(self, position: int) -> str:
        """The argument of `from_frames` that lists an encoded feature or control, for a message."""
        if position >= len(self.names):
            return "controls="
        return "features=" if position in self.shared_columns() else "extra_features="

    def columns_of(self, feature: Any) -> list[int]:
        """The encoded features of a column, which is given by its name or by its position."""
        if isinstance(feature, int | np.integer) and 0 <= feature < len(self.names):
            return [int(feature)]
        sources = self.sources()[: len(self.names)]
        for names in (sources, self.names):
            columns = [i for i, name in enumerate(names) if name == feature]
            if columns:
                return columns
        listed = checks.show(dict.fromkeys(sources), 30)
        raise ValueError(f"There is no feature {feature!r} among {listed}.")


def column_names(x: RowsLike) -> tuple[str, ...] | None:
    """The names of a data frame's columns, if it has any."""
    names = getattr(x, "column_names", None) or getattr(x, "columns", None)
    return tuple(names) if names is not None and all(isinstance(n, str) for n in names) else None


def require_columns(needed: Any, present: Any, table: str, remedy: str = "") -> None:
    missing = [name for name in needed if name not in present]
    if missing:
        near = [name for name in present if name_key(name) in map(name_key, missing)]
        raise ValueError(
            f"{table} lacks the column(s) {checks.show(missing)}; "
            f"it has {checks.show(present, 30)}."
            + f" Rename {checks.show(near)}, if that is what you mean." * bool(near)
            + remedy
        )


def check_agree(first: Encoding, second: Encoding, *, labels: bool = False) -> None:
    """Refuse to combine things whose columns differ, or with `labels` whose populations do."""
    if first.layout() != second.layout():
        raise ValueError(
            f"The encodings differ: columns {checks.show(first.names)} against "
            f"{checks.show(second.names)}, or their levels or fill values. "
            "Build the later data with encoding= set to the first one's."
        )
    if labels and not _same_labels(first.populations, second.populations):
        raise ValueError(
            f"The encodings differ: populations {checks.show(first.populations)} against "
            f"{checks.show(second.populations)}."
        )


def _same_labels(first: Sequence[Label], second: Sequence[Label]) -> bool:
    return first == second or [*map(label_key, first)] == [*map(label_key, second)]
