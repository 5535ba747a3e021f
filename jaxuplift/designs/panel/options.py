"""What only the user knows of a panel."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxuplift.data.labels import Label
from jaxuplift.data.tables import SeparateLabels


class RegionColumn(NamedTuple):
    """A column with one label for each region, such as its pair or its arm of the test."""

    name: Label
    labels: tuple[Label, ...]
    codes: tuple[int, ...]  # each region's position among the labels, or -1 for none


@dataclasses.dataclass(frozen=True)
class PanelOptions:
    rows: str = "counted"  # or "fixed", for a sample or a roster, whose size is no outcome
    absent: int | str | None = None  # what a cell with no row is: 0, "missing", or not known
    strata: RegionColumn | None = dataclasses.field(default=None, repr=False)  # which share shocks
    periods: int | None = None  # how many of the first periods are read, if not all
    outcome: Label = dataclasses.field(default="outcome", compare=False)  # its name, for a readout
    columns: tuple[RegionColumn, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def is_in_time(self, periods: int) -> np.ndarray:
        """Whether each of the encoding's periods is read."""
        return np.arange(periods) < (self.periods or periods)


def panel_of(data: SeparateLabels) -> PanelOptions:
    assert isinstance(data.design, PanelOptions)
    return data.design
