import pytest

from jaxuplift.reading.large import sampling


@pytest.fixture
def sample_rows(monkeypatch):
    """Set the size of the sample, so that a short table goes the way of a long one."""
    return lambda rows: monkeypatch.setattr(sampling, "SAMPLE_ROWS", rows)
