"""Simulated separate-label problems with a known uplift, in six suites.

`SCENARIOS` have two populations and one flag. `STUDIES` have many populations, several treatments,
doses or cells. `ROUGH` have outcomes like real revenue, `STRATA` have judges and lotteries,
`PANELS` have regions by weeks, and `DOSES` have diminishing returns. `Market` is one in which to
try a geo test. The draws take a NumPy seed, not a JAX key, so that they are the same under every
version of JAX.

>>> from jaxuplift.scenarios import SCENARIOS, STUDIES
>>> SCENARIOS["linear"].draw(seed=0).outcomes.x.shape
(10000, 5)
>>> STUDIES["arms"].draw(seed=0).treatments.label.shape
(20000, 2)
"""

from jaxuplift.scenarios.doses import DOSES
from jaxuplift.scenarios.market import Market
from jaxuplift.scenarios.pairs import (
    SCENARIOS,
    WIDE_GAP,
    Covariates,
    Draw,
    Field,
    Rows,
    Scenario,
    constant,
    customers,
    drifting,
    expit,
    normal,
)
from jaxuplift.scenarios.panels import PANELS
from jaxuplift.scenarios.rough import ROUGH, Rough
from jaxuplift.scenarios.strata import STRATA
from jaxuplift.scenarios.studies import STUDIES, Study, StudyDraw, count_cells

__all__ = [
    "DOSES",
    "PANELS",
    "ROUGH",
    "SCENARIOS",
    "STRATA",
    "STUDIES",
    "WIDE_GAP",
    "Covariates",
    "Draw",
    "Field",
    "Market",
    "Rough",
    "Rows",
    "Scenario",
    "Study",
    "StudyDraw",
    "constant",
    "count_cells",
    "customers",
    "drifting",
    "expit",
    "normal",
]
