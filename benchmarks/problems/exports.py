"""What platforms do to a report before they hand it over."""

import numpy as np
import pandas as pd

EXPORTS = ("clean", "unlisted", "unknown", "suppressed")
_SUPPRESSED, _UNPLACED = 0.1, 0.25  # of the cells, and of the people who were treated


def exported(rng, table, names, export, side):
    """The report as it comes, and the arguments that `cells` needs for it."""
    if export == "unlisted":
        nobody = ~table[names].any(axis=1)
        # A file is fitted without the outcomes, so it cannot know of an absent row.
        if "file" not in side and rng.random() < 0.5:
            return table[~nobody].reset_index(drop=True), {"unlisted": 0}
        return table.assign(**table[names].replace(0, np.nan)), {"unlisted": 0}
    if export == "suppressed":  # the smallest audiences
        small = table.people.rank(method="first") <= _SUPPRESSED * len(table)
        return table.assign(**table[names].mask(small, axis=0)), {}
    if export == "unknown":
        return _by_device(rng, table, names, side != "exact rates"), {"bands": "device"}
    return table, {}


def _by_device(rng, table, names, counts):
    """Each cell in two bands, and a row for the treated whose band is not known."""
    phone = table.assign(device="phone", people=table.people // 3)
    rest = table.assign(device="desktop", people=table.people - phone.people)
    if not counts:
        return pd.concat([phone, rest], ignore_index=True)
    unknown = table.assign(device="Unknown", people=np.nan)
    for name in names:
        unknown[name] = rng.binomial(table[name].astype(int), _UNPLACED)
        phone[name] = (table[name] - unknown[name]) * phone.people // table.people
        rest[name] = table[name] - unknown[name] - phone[name]
    return pd.concat([phone, rest, unknown], ignore_index=True)
