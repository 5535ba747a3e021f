"""The benchmark that patches the library's own names, and so breaks when one of them moves."""

import json

import pytest

from benchmarks.suites import ingredients
from jaxuplift.scenarios import SCENARIOS


@pytest.mark.slow
def test_segments_need_the_rules(monkeypatch, tmp_path):
    suites = {"suite": {"segments": SCENARIOS["segments"]}, "rough": {}}
    monkeypatch.setattr(ingredients, "SUITES", suites)
    ingredients.main(["--seeds", "1", "--json", str(tmp_path / "found.json")])
    found = json.loads((tmp_path / "found.json").read_text())["RMSE over that of the whole"]
    assert {row["without"]: row["worst"] for row in found}["rules"] > 1.3
