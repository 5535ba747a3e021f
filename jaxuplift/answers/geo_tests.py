"""A geo test as it is planned: its regions, and what it will be able to detect."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from jaxuplift.answers.effects.readout import Readout
from jaxuplift.data import checks
from jaxuplift.data.labels import Label
from jaxuplift.data.printing import number

_NAMED_REGIONS = 30  # in the printout


@dataclasses.dataclass(frozen=True, repr=False)
class GeoTest:
    """The result of `design`. Of several candidates, it is the one that detects the smallest lift.

    Attributes:
        tested: the labels of the regions to test. All others are controls.
        periods: the length of the test.
        share: the tested regions' part in the outcome.
        std_error: that of the relative lift, as a fraction.
        significant: the smallest measured lift whose interval will leave out 0.
        detectable: the smallest real lift that is found with the wanted `power`.
        budget: the spend that gives that lift at the return `per_unit`, if one was given, and if
            the regions sell as in their latest periods.
        correlation: of the tested regions' sum with the controls', over the history.
        size: the tested regions' mean outcome, over that of all regions. Far from 1, the result may
            not carry over to the others.
        tiers: each tested region's level of spend, for its size.
        spend: each tested region's part of the budget.
        candidates: a `GeoTest` for each size and length that was asked for.
    """

    tested: list[Label]
    periods: int
    share: float
    std_error: float
    significant: float
    detectable: float
    power: float
    budget: float | None
    correlation: float
    size: float
    tiers: dict[Label, float]
    spend: dict[Label, float] | None
    candidates: tuple["GeoTest", ...] = ()

    def power_at(self, lift: Any) -> np.ndarray:
        """The chance that the interval leaves out 0, if this is the real relative lift."""
        ends = np.multiply.outer([1, -1], lift) - self.significant
        return special.ndtr(ends / self.std_error).sum(axis=0)

    def table(self) -> dict[str, list[Any]]:
        """A row for each candidate, as columns for a pandas or Polars `DataFrame`."""
        tests = self.candidates or (self,)
        names = ["periods", "share", "std_error", "detectable", "budget", "correlation", "size"]
        columns = {name: [getattr(test, name) for test in tests] for name in [*names, "tested"]}
        if self.budget is None:
            del columns["budget"]
        return {"regions": [len(test.tested) for test in tests]} | columns

    def _readout(self) -> Readout:
        formats: dict[str, Any] = {
            "share": "{:.0%}".format,
            "budget": number,
            "correlation": "{:.3f}".format,
        }
        formats |= dict.fromkeys(["std_error", "detectable"], lambda v: f"{number(100 * v, 2)}%")
        formats["size"] = "{:.2f}".format
        columns = {
            name.replace("_", " "): [*map(formats.get(name, str), values)]
            for name, values in self.table().items()
            if name != "tested"
        }
        heading = (
            f"Test {len(self.tested):,} region(s) for {self.periods:,} period(s). A lift of "
            f"{number(100 * self.detectable, 2)}% is then found {self.power:.0%} of the time."
        )
        named = ", ".join(map(str, self.tested[:_NAMED_REGIONS]))
        more = ", and more in .tested" if len(self.tested) > _NAMED_REGIONS else ""
        notes = [f"The regions are {named}{more}."]
        if len(levels := sorted({*self.tiers.values()})) > 1:
            notes.append(f"Their tiers of spend, in .tiers, are {checks.show(levels, 20)[1:-1]}.")
        notes.append(
            "The correlation is with the control regions. The size is that of a tested region, "
            "over the mean region's."
        )
        return Readout([heading], columns, notes)

    def __repr__(self) -> str:
        return self._readout().text()

    def _repr_html_(self) -> str:
        return self._readout().html()
