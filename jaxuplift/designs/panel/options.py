"""What only the user knows of a panel's rows."""

import dataclasses

from jaxuplift.data.tables import SeparateLabels


@dataclasses.dataclass(frozen=True)
class PanelOptions:
    rows: str = "counted"  # or "fixed", for a sample or a roster, whose size is no outcome
    absent: int | str | None = None  # what a cell with no row is: 0, "missing", or not known


def panel_of(data: SeparateLabels) -> PanelOptions:
    assert isinstance(data.design, PanelOptions)
    return data.design
