"""Values in a report that cannot be what they claim."""

from jaxuplift.reading.reports.cells import Cells


def refuse_impossible(report: Cells, doses: bool) -> None:
    size = report.people
    impossible = (report.values < 0) | ((report.values > size[:, None]) & (not doses))
    if (bad := impossible.any(axis=1) & (report.noise == 0) & report.shown).any():
        row = bad.argmax()
        count = report.values[row, impossible[row].argmax()]
        raise ValueError(
            f"The cell {report.first_of(bad)} has a count of {count:g} out of {size[row]:g} "
            f"({bad.sum()} such cell(s)). If the counts are noised, declare noise= in cells. "
            "If they count impressions, pass dose=True to from_frames."
        )
