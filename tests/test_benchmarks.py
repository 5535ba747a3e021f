"""The committed benchmark covers the public calls, and two results can be compared."""

import inspect
import json

import pytest

import jaxuplift as ju
from benchmarks import comparison
from tests.helpers import ROOT

COMMITTED = ROOT / "benchmarks" / "results" / "cpu.json"


@pytest.fixture
def committed():
    return json.loads(COMMITTED.read_text("utf-8"))


def test_the_committed_result_names_its_setting_and_times_every_public_function(committed):
    assert all(committed["setting"][name] for name in ("commit", "device", "threads", "blas"))
    assert committed["setting"]["cache"] == "off"
    functions = {name for name in ju.__all__ if inspect.isfunction(getattr(ju, name))}
    for table in "Every call, 4,000 rows", "Every call, 500,000 rows":
        assert {row["call"].split(",")[0] for row in committed[table]} == functions


def test_a_comparison_shows_the_settings_that_differ_and_the_ratio_of_each_figure():
    first = {"setting": {"commit": "a", "threads": 2}, "Calls": [{"call": "fit", "ms": 8.0}]}
    second = {
        "setting": {"commit": "b", "threads": 2},
        "Calls": [{"call": "lift", "ms": 1.0}, {"call": "fit", "ms": 2.0}],
    }
    tables = comparison.compared(first, second)
    assert tables["Settings that differ"] == [{"setting": "commit", "first": "a", "second": "b"}]
    ratios = {row["row"]: row["second / first"] for row in tables["Calls"]}
    assert ratios == {"fit": 0.25, "lift": None}


def test_the_command_compares_two_files_and_loses_no_figure(committed, capsys):
    comparison.main([str(COMMITTED)] * 2)
    tables = [rows for title, rows in committed.items() if title != "setting"]
    figures = sum(isinstance(v, float) for rows in tables for row in rows for v in row.values())
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len(rows) == figures + 2 * len(tables)  # each table has a heading and a rule
